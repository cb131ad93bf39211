//! Loads a projection, and divides its parts among as few launches as can run them.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use ops::{Activation, Common, Device, Epilogue, Projection, Result};

use crate::Cuda;
use crate::jobs::{self, Address, FEW_THREADS, ROW_THREADS, TILE_LINES};
use crate::kernels::{self, Kernel, Program};
use crate::layout::{Format, Layout};
use crate::memory::Region;

pub struct Linear {
    /// Where its weights live, which may be in the host's memory.
    pub(crate) address: Address,
    /// Its number on the conveyor, if they are.
    pub(crate) offloaded: Option<usize>,
    pub(crate) parts: Vec<Part>,
    pub(crate) passes: Vec<Pass>,
    pub(crate) inputs: usize,
    pub(crate) combine: Epilogue,
    pub(crate) join: bool,
    _regions: Vec<Region>,
}

pub struct Part {
    /// Of its header, from the projection's address.
    pub offset: u64,
    pub outputs: usize,
    pub column: usize,
    pub has_bias: bool,
}

/// Parts with one format that read the same prepared inputs.
#[derive(Clone)]
pub struct Pass {
    pub parts: Range<usize>,
    pub format: Format,
    pub kernels: ProductKernels,
    pub combine: u32,
    /// Whether its inputs are neither reordered nor scaled.
    pub reads_plainly: bool,
    pub first_input: usize,
}

#[derive(Clone, Copy)]
pub struct ProductKernels {
    pub few: Kernel,
    pub tiles: Kernel,
    pub simple: Kernel,
    pub finish: Kernel,
    pub embed: Kernel,
}

impl Linear {
    /// Whether only a projection reads its result.
    pub(crate) fn is_inner(&self) -> bool {
        matches!(self.combine, Epilogue::Gate(_) | Epilogue::Activate(_))
    }

    pub(crate) fn ending(&self, out: jobs::View, columns: usize) -> jobs::Ending {
        let activation = match self.combine {
            Epilogue::Activate(own) | Epilogue::Gate(own) | Epilogue::Scale(own) => match own {
                Activation::Sigmoid => jobs::ACTIVATION_SIGMOID,
                Activation::SwigluOai { .. } => jobs::ACTIVATION_CLAMPED,
                Activation::Silu => jobs::ACTIVATION_SILU,
                Activation::Gelu => jobs::ACTIVATION_GELU,
                Activation::GeluTanh => jobs::ACTIVATION_GELU_TANH,
                Activation::Relu => jobs::ACTIVATION_RELU,
                Activation::ReluSquared => jobs::ACTIVATION_RELU_SQUARED,
            },
            _ => 0,
        };
        let (cap, slope) = match self.combine {
            Epilogue::SoftCap(cap) => (cap, 0.0),
            Epilogue::Gate(Activation::SwigluOai { alpha, limit }) => (limit, alpha),
            _ => (0.0, 0.0),
        };
        jobs::Ending {
            out,
            columns: columns as u32,
            activation,
            cap,
            slope,
            ..Default::default()
        }
    }
}

impl Cuda {
    fn product_kernels(&mut self, format: Format) -> Result<ProductKernels> {
        if let Some(&(_, kernels)) = self.formats.iter().find(|(own, _)| *own == format) {
            return Ok(kernels);
        }
        let kernel = kernels::load(
            self.gpu,
            Program::Project(format),
            self.settings.kernel_cache.as_deref(),
        )?;
        let kernels = ProductKernels {
            few: kernel("project_few", FEW_THREADS, 0)?,
            tiles: kernel("project_tiles", TILE_LINES, format.tile_shared_bytes())?,
            simple: kernel("project_simply", FEW_THREADS, 0)?,
            finish: kernel("finish", ROW_THREADS, 0)?,
            embed: kernel("embed", ROW_THREADS, 0)?,
        };
        self.formats.push((format, kernels));
        Ok(kernels)
    }

    pub(crate) fn load_linear(
        &mut self,
        Projection {
            parts: given,
            epilogue: combine,
            gather_output: join,
            ..
        }: Projection,
    ) -> Result<Linear> {
        let layouts: Vec<_> = given
            .iter()
            .map(|part| Layout::new(&part.weight.spec))
            .collect();
        let bytes = layouts.iter().map(|layout| layout.bytes).sum::<usize>();
        let context = self.gpu.context;
        let pinned = self
            .offload
            .takes(bytes as u64)
            .then(|| context.pin(bytes))
            .transpose()?;
        let mut regions = Vec::from_iter(
            pinned
                .is_none()
                .then(|| self.memory.take(bytes))
                .transpose()?,
        );
        let address = pinned
            .as_ref()
            .map_or_else(|| regions[0].address, |pinned| pinned.address);
        let pinned = pinned.map(Mutex::new);
        let mut parts = Vec::new();
        let mut passes = Vec::<Pass>::new();
        let mut offset = 0;
        let mut before = Arc::<Common>::default();
        for (index, (part, mut layout)) in given.iter().zip(layouts).enumerate() {
            let bias = part
                .bias
                .as_ref()
                .map(|bias| self.load_vector(bias))
                .transpose()?;
            layout.header.bias = bias.as_ref().map_or(0, |bias| bias.address);
            layout.header.column = part.column as u32;
            let common =
                layout.pack(
                    &part.weight,
                    self.settings.threads,
                    &|at, piece| match &pinned {
                        Some(pinned) => {
                            pinned
                                .lock()
                                .unwrap_or_else(PoisonError::into_inner)
                                .bytes()[offset + at..][..piece.len()]
                                .copy_from_slice(piece);
                            Ok(())
                        }
                        None => context.write(address + (offset + at) as u64, piece),
                    },
                )?;
            let is_alike = |pass: &&mut Pass| {
                (pass.format, pass.first_input) == (layout.format, part.first_input)
                    && pass.parts.len() < 3
                    && (&before.order, &before.input_scale) == (&common.order, &common.input_scale)
            };
            match passes.last_mut().filter(is_alike) {
                Some(pass) => {
                    pass.parts.end += 1;
                    pass.combine = if let Epilogue::Gate(_) = combine {
                        jobs::COMBINE_GATE
                    } else {
                        pass.combine
                    };
                }
                None => passes.push(Pass {
                    parts: index..index + 1,
                    format: layout.format,
                    kernels: self.product_kernels(layout.format)?,
                    combine: match combine {
                        Epilogue::Plain => jobs::COMBINE_PLAIN,
                        Epilogue::Add => jobs::COMBINE_ADD,
                        Epilogue::Scale(_) => jobs::COMBINE_SCALE,
                        Epilogue::SoftCap(_) => jobs::COMBINE_SOFT_CAP,
                        Epilogue::Gate(_) if index > 0 => jobs::COMBINE_MULTIPLY,
                        Epilogue::Gate(_) | Epilogue::Activate(_) => jobs::COMBINE_ACTIVATE,
                    },
                    first_input: part.first_input,
                    reads_plainly: !part.weight.spec.permuted && !part.weight.spec.input_scaled,
                }),
            }
            parts.push(Part {
                offset: offset as u64,
                outputs: part.weight.spec.outputs,
                column: part.column,
                has_bias: bias.is_some(),
            });
            regions.extend(bias);
            offset = offset + layout.bytes;
            before = common;
        }
        let offloaded = pinned.map(|pinned| {
            self.queue
                .conveyor
                .add(pinned.into_inner().unwrap_or_else(PoisonError::into_inner))
        });
        Ok(Linear {
            address,
            offloaded,
            parts,
            passes,
            inputs: given[0].weight.spec.inputs,
            combine,
            join,
            _regions: regions,
        })
    }
}
