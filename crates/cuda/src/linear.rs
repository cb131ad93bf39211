//! Loads a linear layer, and groups its parts into as few GEMM launches as possible.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use ops::{Activation, Common, Device, Epilogue, Projection, Result};

use crate::ffi::driver::{Context, Pinned};
use crate::format::Format;
use crate::kernels::{self, Kernel, Program};
use crate::layout::Layout;
use crate::memory::Region;
use crate::params::{self, Address, EpilogueParams, ROW_THREADS, SKINNY_THREADS, TILE_N, View};
use crate::{Cuda, WeightSlot};

/// Enough for a fused QKV projection.
pub const MAX_PASS_PARTS: usize = 3;

pub struct Linear {
    /// Of its weights, which are in host memory if it is offloaded.
    pub(crate) address: Address,
    /// Its index in the `OffloadPrefetcher`, if it is offloaded.
    pub(crate) offload_index: Option<usize>,
    pub(crate) parts: Vec<Part>,
    pub(crate) passes: Vec<GemmPass>,
    pub(crate) inputs: usize,
    pub(crate) epilogue: Epilogue,
    pub(crate) gather_output: bool,
    _regions: Vec<Region>,
}

/// One weight of a fused layer.
pub struct Part {
    /// Of its header, from the layer's address.
    pub offset: u64,
    pub outputs: usize,
    /// Its first column in the output.
    pub column: usize,
    /// Whether it has no bias and no multiplier.
    pub is_plain: bool,
}

/// Parts that share a launch, because they have one format and read the same prepared inputs.
#[derive(Clone)]
pub struct GemmPass {
    pub parts: Range<usize>,
    pub format: Format,
    pub kernels: GemmKernels,
    /// An `EPILOGUE_*` constant.
    pub epilogue: u32,
    /// Whether its inputs are neither permuted nor scaled.
    pub has_plain_inputs: bool,
    pub first_input: usize,
}

#[derive(Clone, Copy)]
pub struct GemmKernels {
    pub skinny: Kernel,
    pub tiled: Kernel,
    pub simple: Kernel,
    pub reduce_and_epilogue: Kernel,
    pub embed: Kernel,
}

impl GemmPass {
    pub fn is_gated(&self) -> bool {
        self.epilogue == params::EPILOGUE_GATE
    }
}

impl Linear {
    /// Each pass fills in its own `kind`.
    pub(crate) fn epilogue_params(&self, out: View, columns: usize) -> EpilogueParams {
        let mut params = EpilogueParams {
            out,
            columns: columns as u32,
            ..EpilogueParams::default()
        };
        match self.epilogue {
            Epilogue::Activate(activation)
            | Epilogue::Gate(activation)
            | Epilogue::Scale(activation) => {
                params.activation = activation_code(activation);
                params.clamps_up = activation.clamps_up().into();
                (params.alpha, params.limit) = match activation {
                    Activation::SwigluOai { alpha, limit } => (alpha, limit),
                    Activation::SiluClamped { limit } | Activation::SwigluStep { limit } => {
                        (1.0, limit)
                    }
                    _ => (1.0, 0.0),
                };
            }
            Epilogue::SoftCap(cap) => params.limit = cap,
            Epilogue::Plain | Epilogue::Add => {}
        }
        params
    }
}

fn activation_code(activation: Activation) -> u32 {
    match activation {
        Activation::Identity | Activation::Softplus => {
            unreachable!("the plan refuses the GPU for {activation:?}")
        }
        Activation::Sigmoid => params::ACTIVATION_SIGMOID,
        Activation::SwigluOai { .. } => params::ACTIVATION_SWIGLU_OAI,
        Activation::SiluClamped { .. } => params::ACTIVATION_SILU_CLAMPED,
        Activation::SwigluStep { .. } => params::ACTIVATION_SWIGLU_STEP,
        Activation::Silu => params::ACTIVATION_SILU,
        Activation::Gelu => params::ACTIVATION_GELU,
        Activation::GeluTanh => params::ACTIVATION_GELU_TANH,
        Activation::Relu => params::ACTIVATION_RELU,
        Activation::ReluSquared => params::ACTIVATION_RELU_SQUARED,
    }
}

/// The epilogue of a pass that holds only the part at `index`.
fn single_part_epilogue(epilogue: Epilogue, index: usize) -> u32 {
    match epilogue {
        Epilogue::Plain => params::EPILOGUE_PLAIN,
        Epilogue::Add => params::EPILOGUE_ADD,
        Epilogue::Scale(_) => params::EPILOGUE_SCALE,
        Epilogue::SoftCap(_) => params::EPILOGUE_SOFT_CAP,
        Epilogue::Gate(_) if index > 0 => params::EPILOGUE_MULTIPLY,
        Epilogue::Gate(_) | Epilogue::Activate(_) => params::EPILOGUE_ACTIVATE,
    }
}

/// Where a layer's packed weights are written.
enum Storage {
    Gpu(Region),
    Host(Mutex<Pinned>),
}

impl Storage {
    fn write(&self, context: Context, offset: usize, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Gpu(region) => context.write(region.address + offset as u64, bytes),
            Self::Host(pinned) => {
                let mut pinned = pinned.lock().unwrap_or_else(PoisonError::into_inner);
                pinned.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            }
        }
    }
}

impl Cuda {
    fn gemm_kernels(&mut self, format: Format) -> Result<GemmKernels> {
        if let Some(&(_, kernels)) = self.formats.iter().find(|(known, _)| *known == format) {
            return Ok(kernels);
        }
        let cache = self.settings.kernel_cache.as_deref();
        let module = kernels::load(self.gpu, Program::Gemm(format), cache)?;
        let kernels = GemmKernels {
            skinny: module.kernel("gemm_skinny", SKINNY_THREADS, 0)?,
            tiled: module.kernel("gemm_tiled", TILE_N, format.tile_shared_bytes())?,
            simple: module.kernel("gemm_simple", SKINNY_THREADS, 0)?,
            reduce_and_epilogue: module.kernel("reduce_and_epilogue", ROW_THREADS, 0)?,
            embed: module.kernel("embed", ROW_THREADS, 0)?,
        };
        self.formats.push((format, kernels));
        Ok(kernels)
    }

    /// Loads into `slot`, or else into memory of its own.
    pub(crate) fn load_projection(
        &mut self,
        projection: Projection,
        slot: Option<&mut WeightSlot>,
    ) -> Result<Linear> {
        let context = self.gpu.context;
        let layouts: Vec<_> = projection
            .parts
            .iter()
            .map(|part| Layout::new(&part.weight.spec))
            .collect();
        let bytes: usize = layouts.iter().map(|layout| layout.bytes).sum();
        let storage = if let Some(slot) = slot {
            Storage::Gpu(slot.take(bytes)?)
        } else if self.offload.should_offload(bytes as u64) {
            Storage::Host(Mutex::new(context.alloc_pinned(bytes)?))
        } else {
            Storage::Gpu(self.memory.allocate(bytes)?)
        };
        let mut regions = Vec::new();
        let mut parts = Vec::new();
        let mut passes = Vec::<GemmPass>::new();
        let mut offset = 0;
        let mut previous = Arc::<Common>::default();
        for (index, (part, mut layout)) in projection.parts.iter().zip(layouts).enumerate() {
            let spec = &part.weight.spec;
            if let Some(bias) = &part.bias {
                let bias = self.load_vector(bias)?;
                layout.header.bias = bias.address;
                regions.push(bias);
            }
            layout.header.multiplier = part.scale;
            layout.header.column = part.column as u32;
            let write = |start, bytes: &[u8]| storage.write(context, offset + start, bytes);
            let common = layout.pack(&part.weight, self.settings.threads, &write)?;
            if let Some(pass) = passes.last_mut()
                && pass.format == layout.format
                && pass.first_input == part.first_input
                && pass.parts.len() < MAX_PASS_PARTS
                && previous.order == common.order
                && previous.input_scale == common.input_scale
            {
                pass.parts.end += 1;
                if let Epilogue::Gate(_) = projection.epilogue {
                    pass.epilogue = params::EPILOGUE_GATE;
                }
            } else {
                passes.push(GemmPass {
                    parts: index..index + 1,
                    format: layout.format,
                    kernels: self.gemm_kernels(layout.format)?,
                    epilogue: single_part_epilogue(projection.epilogue, index),
                    first_input: part.first_input,
                    has_plain_inputs: !spec.permuted && !spec.input_scaled,
                });
            }
            parts.push(Part {
                offset: offset as u64,
                outputs: spec.outputs,
                column: part.column,
                is_plain: part.bias.is_none() && part.scale == 1.0,
            });
            offset += layout.bytes;
            previous = common;
        }
        let address;
        let mut offload_index = None;
        match storage {
            Storage::Gpu(region) => {
                address = region.address;
                regions.push(region);
            }
            Storage::Host(pinned) => {
                let pinned = pinned.into_inner().unwrap_or_else(PoisonError::into_inner);
                address = pinned.address;
                offload_index = Some(self.queue.prefetcher.add(pinned));
            }
        }
        Ok(Linear {
            address,
            offload_index,
            parts,
            passes,
            inputs: projection.parts[0].weight.spec.inputs,
            epilogue: projection.epilogue,
            gather_output: projection.gather_output,
            _regions: regions,
        })
    }
}
