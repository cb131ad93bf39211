//! The layers of a transformer on a device, for a decoder or a tower.

use ops::{Attention, Backend, Batch, Combine, Device, Experts, Norm, Result, Role};

use crate::adapted::{Adapted, AdapterSpace, Adapting};
use crate::blocks::Blocks;
use crate::loader::Loader;

pub struct Stack<D: Device> {
    blocks: Blocks,
    positions: Option<D::Linear>,
    layers: Vec<Layer<D>>,
    /// The residual stream.
    pub x: D::Tensor,
    /// The wide results: queries, keys and values, and then the inside of the MLP.
    wide: D::Tensor,
    mixed: D::Tensor,
    /// As wide as `x`, and free between layers.
    pub update: D::Tensor,
    angles: Vec<D::Tensor>,
    adapter_space: Option<AdapterSpace<D>>,
}

pub struct Layer<D: Device> {
    pub attention_norm: Norm<D>,
    pub qkv: Adapted<D>,
    attention: Attention<D>,
    pub attention_out: Residual<D>,
    pub mlp_norm: Norm<D>,
    pub feed_forward: FeedForward<D>,
}

pub enum FeedForward<D: Device> {
    Dense { up: Adapted<D>, down: Residual<D> },
    Routed(Experts<D>),
}

/// A projection whose result is added to the residual stream. Where no norm lies between, it does the adding itself.
pub struct Residual<D: Device> {
    pub linear: Adapted<D>,
    norm: Option<Norm<D>>,
}

impl<D: Device> Stack<D> {
    pub fn load(load: &mut Loader<D>) -> Result<Self> {
        let (blocks, rows) = (load.blocks, load.rows);
        let Blocks { hidden, heads, ref names, .. } = *blocks;
        let table = |count| load.linear(&load.named(names.positions), [count, hidden], Role::Exact, Combine::Plain);
        let inner = blocks.layers.iter().map(|layer| layer.inner.max(layer.experts.map_or(0, |routing| routing.count)));
        Ok(Self {
            positions: blocks.positions.map(table).transpose()?,
            layers: (0..blocks.layers.len()).map(|index| Layer::load(load, index)).collect::<Result<_>>()?,
            x: load.device.tensor(rows, hidden)?,
            wide: load.device.tensor(rows, inner.fold(heads.value_column(heads.kv), usize::max))?,
            mixed: load.device.tensor(rows, hidden.max(heads.query * heads.dim))?,
            update: load.device.tensor(rows, hidden)?,
            angles: blocks.ropes.iter().map(|_| load.device.tensor(rows, heads.dim)).collect::<Result<_>>()?,
            adapter_space: AdapterSpace::new(load.device, rows, load.adapter_widths)?,
            blocks: blocks.clone(),
        })
    }
}

impl<D: Device> Layer<D> {
    pub fn load(load: &mut Loader<D>, index: usize) -> Result<Self> {
        let Blocks { hidden, heads, biases, ref names, ref layers, .. } = *load.blocks;
        let (shape, layer) = (layers[index], load.named(&format!("{}.{}", names.layers, load.first_layer + index)));
        let named = |name: &str| format!("{layer}.{name}");
        let (attention, mlp) = (named(names.attention), named(names.mlp));
        let residual = |load: &mut Loader<D>, module: String, inputs, needs_bias, place: usize| -> Result<_> {
            let norm = names.output_norms.map(|norms| load.norm(&named(norms[place]), hidden)).transpose()?;
            let weight = load.find(&module, [hidden, inputs], Role::Projection, needs_bias)?;
            let projection = load.shared(&[weight], if norm.is_some() { Combine::Plain } else { Combine::Add });
            Ok(Residual { linear: load.adapted(projection, hidden)?, norm })
        };
        Ok(Self {
            attention_norm: load.norm(&named(names.attention_norm), hidden)?,
            qkv: load.qkv(&attention, index)?,
            attention: load.attention(&attention, index)?,
            attention_out: residual(
                load,
                format!("{attention}.{}", names.attention_out),
                heads.query * heads.dim,
                biases[1],
                0,
            )?,
            mlp_norm: load.norm(&named(names.mlp_norm), hidden)?,
            feed_forward: match shape.experts {
                Some(routing) => FeedForward::Routed(load.experts(&layer, shape.inner, routing)?),
                None => FeedForward::Dense {
                    up: load.up(&mlp, shape.inner, names.up).and_then(|up| load.adapted(up, shape.inner))?,
                    down: residual(load, format!("{mlp}.{}", names.down), shape.inner, biases[2], 1)?,
                },
            },
        })
    }
}

impl<B: Backend> Stack<B> {
    /// Adds each row's learned position, if the model has those.
    pub fn add_positions(&mut self, backend: &mut B, positions: impl Iterator<Item = u32>) {
        if let Some(table) = &self.positions {
            backend.embed(table, &positions.collect::<Vec<_>>(), 1.0, &mut self.update);
            backend.add(&mut self.x, &self.update, None);
        }
    }

    pub fn set_angles(&mut self, backend: &mut B, batch: &Batch) {
        for (rope, angles) in self.blocks.ropes.iter().zip(&mut self.angles) {
            backend.angles(rope, batch, angles);
        }
    }

    /// A layer as far as caching its keys and values.
    pub fn remember(&mut self, backend: &mut B, batch: &Batch, cache: &mut B::Cache, index: usize) {
        let (layer, heads, angles) =
            (&self.layers[index], self.blocks.heads, self.angles.get(self.blocks.layers[index].rope));
        let mut adapting = Adapting { backend, space: self.adapter_space.as_mut(), adapters: adapters(batch) };
        adapting.project(
            &self.x,
            Some(&layer.attention_norm),
            &layer.qkv,
            heads.value_column(heads.kv),
            &mut self.wide,
        );
        backend.remember(&layer.attention, batch, angles, &mut self.wide, cache);
    }

    /// The rest of the layer. Given `wanted` rows, in rising order, only those come out.
    pub fn finish(&mut self, backend: &mut B, batch: &Batch, cache: &B::Cache, index: usize, wanted: Option<&[u32]>) {
        let Self { blocks, layers, x, wide, mixed, update, adapter_space, .. } = self;
        let (layer, hidden) = (&layers[index], blocks.hidden);
        backend.attend(&layer.attention, batch, wide, cache, mixed);
        let (mut attended, mut adapters) = (&*mixed, adapters(batch));
        if let Some(rows) = wanted.filter(|rows| rows.len() < batch.row_count()) {
            backend.select(mixed, rows, wide);
            backend.select(x, rows, update);
            std::mem::swap(x, update);
            attended = wide;
            adapters = rows.iter().filter_map(|&row| adapters.get(row as usize).copied()).collect();
        }
        let mut adapting = Adapting { backend, space: adapter_space.as_mut(), adapters };
        layer.attention_out.add(&mut adapting, attended, hidden, x, update);
        match &layer.feed_forward {
            FeedForward::Dense { up, down } => {
                adapting.project(x, Some(&layer.mlp_norm), up, blocks.layers[index].inner, wide);
                down.add(&mut adapting, wide, hidden, x, update);
            }
            FeedForward::Routed(experts) => {
                backend.experts(x, &layer.mlp_norm, experts, [wide, mixed], update);
                backend.add(x, update, None);
            }
        }
    }
}

/// Each row's adapter, or nothing if no row has one.
fn adapters(batch: &Batch) -> Vec<Option<usize>> {
    let has_any = batch.slices.iter().any(|slice| slice.adapter.is_some());
    if has_any { batch.rows().map(|(slice, _)| slice.adapter).collect() } else { Vec::new() }
}

impl<B: Backend> Residual<B> {
    fn add(
        &self,
        adapting: &mut Adapting<B>,
        from: &B::Tensor,
        hidden: usize,
        x: &mut B::Tensor,
        spare: &mut B::Tensor,
    ) {
        match &self.norm {
            None => adapting.project(from, None, &self.linear, hidden, x),
            Some(norm) => {
                adapting.project(from, None, &self.linear, hidden, spare);
                adapting.backend.add(x, spare, Some(norm));
            }
        }
    }
}
