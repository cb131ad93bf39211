//! Finds weights by name, takes this rank's rows of each, and hands them to the device.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use checkpoint::{Adapter, LowRank};
use ops::{
    Device, Epilogue, Float, Norm, NormKind, Part, Projection, Result, Role, Source, Stored,
};

use crate::adapted::{Adapted, Widths};
use crate::blocks::Blocks;

pub struct Loader<'a, D> {
    pub device: &'a mut D,
    pub source: &'a dyn Source,
    pub blocks: &'a Blocks,
    prefix: &'static str,
    /// The most that a projection is given at once.
    pub rows: usize,
    /// A tower's layers take turns at one layer of cache, and are not quantized below 8 bits on
    /// load.
    pub is_tower: bool,
    /// The number that the checkpoint gives the first of the layers.
    pub first_layer: usize,
    pub adapters: &'a [Arc<Adapter>],
    pub adapter_widths: Widths,
    /// The outputs of each module that an adapter may ask about, of which a rank loads only some.
    outputs: HashMap<Arc<str>, usize>,
}

/// A whole weight with its bias.
#[derive(Clone)]
pub struct Affine {
    pub weight: Stored,
    pub bias: Option<Stored>,
}

impl Affine {
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            weight: self.weight.rows(rows.clone()),
            bias: self.bias.as_ref().map(|bias| bias.rows(rows)),
        }
    }

    pub fn gather(&self, rows: impl Iterator<Item = usize> + Clone) -> Self {
        Self {
            weight: self.weight.gather(rows.clone()),
            bias: self.bias.as_ref().map(|bias| bias.gather(rows)),
        }
    }

    /// These rows, in their place in a result that begins at `first_column`.
    pub fn part(&self, rows: Range<usize>, first_column: usize) -> Part {
        let Self { weight, bias } = self.rows(rows.clone());
        Part {
            weight,
            bias,
            column: first_column + rows.start,
            first_input: 0,
        }
    }

    /// The rows of some heads, likewise.
    pub fn heads(&self, heads: &Range<usize>, dim: usize, first_column: usize) -> Part {
        self.part(heads.start * dim..heads.end * dim, first_column)
    }
}

/// A module within another. An empty name is the other itself.
pub fn within(module: &str, name: &str) -> String {
    if name.is_empty() {
        module.into()
    } else {
        format!("{module}.{name}")
    }
}

impl<'a, D: Device> Loader<'a, D> {
    pub fn new(device: &'a mut D, source: &'a dyn Source, blocks: &'a Blocks, rows: usize) -> Self {
        let prefixes = blocks.names.prefixes;
        let prefix = prefixes
            .iter()
            .find(|prefix| source.contains(&format!("{prefix}{}", blocks.names.layers)));
        Self {
            device,
            source,
            blocks,
            prefix: prefix.unwrap_or(&prefixes[0]),
            rows,
            is_tower: false,
            first_layer: 0,
            adapters: &[],
            adapter_widths: Widths::default(),
            outputs: HashMap::new(),
        }
    }

    /// With the prefix that this checkpoint uses.
    pub fn named(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn find(
        &mut self,
        module: &str,
        [outputs, inputs]: [usize; 2],
        role: Role,
        needs_bias: bool,
    ) -> Result<Affine> {
        let is_layer = matches!(role, Role::Projection | Role::Sensitive { .. });
        let role = match is_layer {
            true if self.blocks.names.transposed => Role::Transposed,
            true if self.is_tower => Role::Sensitive { is_small: true },
            _ => role,
        };
        let weight = self
            .source
            .matrix(module, outputs, inputs, role)?
            .named(module);
        let bias = format!("{module}.bias");
        if !self.adapters.is_empty() {
            self.outputs.insert(module.into(), outputs);
        }
        let read = || {
            self.source
                .vector(&bias, outputs)
                .map(|stored| stored.named(&bias))
        };
        Ok(Affine {
            weight,
            bias: (needs_bias || self.source.contains(&bias))
                .then(read)
                .transpose()?,
        })
    }

    /// Each rank computes its share of the outputs, and then all have the whole.
    pub fn shared(&self, weights: &[Affine], combine: Epilogue) -> Projection {
        let rows = self
            .device
            .rank()
            .shard_outputs(weights[0].weight.spec.outputs);
        let parts = weights
            .iter()
            .map(|weight| weight.part(rows.clone(), 0))
            .collect();
        Projection {
            parts,
            epilogue: combine,
            gather_output: true,
            max_rows: self.rows,
        }
    }

    /// A rank computes only what it needs itself, so nothing is exchanged.
    pub fn own(&self, parts: Vec<Part>) -> Projection {
        Projection {
            parts,
            epilogue: Epilogue::Plain,
            gather_output: false,
            max_rows: self.rows,
        }
    }

    pub fn linear(
        &mut self,
        module: &str,
        shape: [usize; 2],
        role: Role,
        combine: Epilogue,
    ) -> Result<D::Linear> {
        let weight = self.find(module, shape, role, false)?;
        self.device.load_linear(self.shared(&[weight], combine))
    }

    /// Loads a projection whose whole result has `columns` columns, with what each adapter adds to
    /// it.
    pub fn adapted(&mut self, projection: Projection, columns: usize) -> Result<Adapted<D>> {
        let for_part = |adapter: &Adapter,
                        Part {
                            weight: Stored { origin, spec, .. },
                            ..
                        }: &Part| {
            let found = adapter.find(
                &origin.name[self.prefix.len()..],
                self.outputs[&origin.name],
                spec.inputs,
            )?;
            let gathered = |up: Stored| {
                origin
                    .gathered
                    .iter()
                    .fold(up, |up, rows| up.gather(rows.iter().copied()))
            };
            let rows = origin.first_row..origin.first_row + spec.outputs;
            Ok(found.map(|LowRank { down, up }| LowRank {
                down,
                up: gathered(up).rows(rows),
            }))
        };
        let adapters = self.adapters.iter().map(|adapter| {
            projection
                .parts
                .iter()
                .map(|part| for_part(adapter, part))
                .collect()
        });
        let adapters = adapters.collect::<Result<_>>()?;
        Adapted::load(
            self.device,
            projection,
            columns,
            adapters,
            &mut self.adapter_widths,
        )
    }

    /// One weight that ranks share, with its adapters.
    pub fn adapted_whole(&mut self, weight: Affine, combine: Epilogue) -> Result<Adapted<D>> {
        let columns = weight.weight.spec.outputs;
        self.adapted(self.shared(&[weight], combine), columns)
    }

    pub fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector> {
        self.device
            .load_vector(&self.source.vector(name, len)?.named(name))
    }

    /// A vector whose values are made from the stored ones.
    pub fn changed_vector(
        &mut self,
        name: &str,
        len: usize,
        change: impl Fn(Vec<f32>) -> Vec<f32> + Send + Sync + 'static,
    ) -> Result<D::Vector> {
        self.device
            .load_vector(&self.source.vector(name, len)?.named(name).changed(change))
    }

    pub fn constant(&mut self, len: usize, value: f32) -> Result<D::Vector> {
        self.device
            .load_vector(&Stored::dense([len, 1], Float::F32, move |rows| {
                Ok(vec![value; rows.len()])
            }))
    }

    pub fn norm(&mut self, module: &str, len: usize) -> Result<Norm<D>> {
        let kind = self.blocks.norm;
        let weight = self.vector(&format!("{module}.weight"), len)?;
        let bias = (kind == NormKind::Layer)
            .then(|| self.vector(&format!("{module}.bias"), len))
            .transpose()?;
        Ok(Norm {
            kind,
            epsilon: self.blocks.epsilon,
            weight,
            bias,
        })
    }

    pub fn rms_norm(&self, weight: D::Vector) -> Norm<D> {
        Norm {
            kind: NormKind::Rms,
            epsilon: self.blocks.epsilon,
            weight,
            bias: None,
        }
    }

    /// An RMS norm whose stored weight is multiplied by `factor`.
    pub fn scaled_norm(&mut self, name: &str, len: usize, factor: f32) -> Result<Norm<D>> {
        let weight = self.changed_vector(name, len, move |values| {
            values.iter().map(|value| value * factor).collect()
        })?;
        Ok(self.rms_norm(weight))
    }

    pub fn final_norm(&mut self) -> Result<Norm<D>> {
        self.norm(
            &self.named(self.blocks.names.final_norm),
            self.blocks.hidden,
        )
    }

    /// A layer's place in the cache. Where no step reads what another has kept, all layers take
    /// turns at one.
    pub fn cache_layer(&self, index: usize) -> usize {
        if self.is_tower || self.blocks.encoder.is_some() {
            0
        } else {
            index
        }
    }
}
