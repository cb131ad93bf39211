//! The layers of a transformer on a device, for a decoder, an encoder or a tower.

use std::ops::Range;

use ops::{Backend, Batch, Device, Epilogue, Result, Role};

use crate::adapted::{AdapterSpace, Adapting};
use crate::blocks::{Blocks, Mixing};
use crate::layers::{Layer, PerLayerInputs, Scratch};
use crate::loader::Loader;

pub struct Stack<D: Device> {
    blocks: Blocks,
    positions: Option<D::Linear>,
    pub per_layer: Option<PerLayerInputs<D>>,
    layers: Vec<Layer<D>>,
    pub scratch: Scratch<D>,
    angles: Vec<D::Tensor>,
    adapter_space: Option<AdapterSpace<D>>,
}

impl<D: Device> Stack<D> {
    pub fn load(load: &mut Loader<D>, per_layer: Option<PerLayerInputs<D>>) -> Result<Self> {
        let blocks = load.blocks;
        let rows = load.rows;
        let table = |count| {
            load.linear(
                &load.named(blocks.names.positions),
                [count, blocks.hidden],
                Role::Exact,
                Epilogue::Plain,
            )
        };
        Ok(Self {
            positions: blocks.positions.map(table).transpose()?,
            per_layer,
            layers: (0..blocks.layers.len())
                .map(|index| Layer::load(load, index))
                .collect::<Result<_>>()?,
            scratch: Scratch::new(load.device, blocks, rows)?,
            angles: blocks
                .ropes
                .iter()
                .map(|rope| load.device.alloc_tensor(rows, 2 * rope.frequencies.len()))
                .collect::<Result<_>>()?,
            adapter_space: AdapterSpace::new(load.device, rows, load.adapter_widths)?,
            blocks: blocks.clone(),
        })
    }
}

impl<B: Backend> Stack<B> {
    /// Adds each row's learned position, if the model has those.
    pub fn add_positions(&mut self, backend: &mut B, positions: impl Iterator<Item = u32>) {
        if let Some(table) = &self.positions {
            backend.embed(
                table,
                &positions.collect::<Vec<_>>(),
                1.0,
                &mut self.scratch.update,
            );
            backend.add(&mut self.scratch.x, &self.scratch.update, None);
        }
    }

    pub fn set_angles(&mut self, backend: &mut B, batch: &Batch) {
        for (rope, angles) in self.blocks.ropes.iter().zip(&mut self.angles) {
            backend.rope_cos_sin(rope, batch, angles);
        }
    }

    /// A layer as far as caching its keys and values.
    pub fn remember(&mut self, backend: &mut B, batch: &Batch, cache: &mut B::Cache, index: usize) {
        let mut run = Adapting::new(backend, self.adapter_space.as_mut(), batch);
        self.layers[index].remember(
            &mut run,
            &mut self.scratch,
            batch,
            self.angles.get(self.blocks.layers[index].rope),
            cache,
        );
    }

    /// The rest of the layer. It leaves only the `wanted` rows, after which only the step's `kept`
    /// rows are left.
    pub fn finish(
        &mut self,
        backend: &mut B,
        batch: &Batch,
        cache: &B::Cache,
        index: usize,
        [wanted, kept]: [Option<&[u32]>; 2],
    ) {
        let mut run = Adapting::new(backend, self.adapter_space.as_mut(), batch);
        self.layers[index].mix(&mut run, &mut self.scratch, batch, cache, wanted);
        self.layers[index].feed(&mut run, &mut self.scratch, self.per_layer.as_ref(), kept);
    }

    /// Given `wanted` rows, in rising order, only those come out. The others stop once all that
    /// they leave in the cache is there.
    pub fn run(
        &mut self,
        backend: &mut B,
        batch: &Batch,
        cache: &mut B::Cache,
        layers: Range<usize>,
        wanted: Option<&[u32]>,
    ) {
        let wanted = wanted.filter(|rows| rows.len() < batch.row_count());
        let keeps = |&index: &usize| {
            wanted.is_none() || !matches!(self.blocks.layers[index].mixing, Mixing::Shared(_))
        };
        let end = layers
            .clone()
            .rfind(keeps)
            .map_or(layers.start, |last| last + 1);
        self.set_angles(backend, batch);
        for index in layers.start..end {
            self.remember(backend, batch, cache, index);
            self.finish(
                backend,
                batch,
                cache,
                index,
                [wanted.filter(|_| index + 1 == end); 2],
            );
        }
        if let Some(batch) = wanted
            .filter(|rows| end < layers.end && !rows.is_empty())
            .map(|rows| batch.narrowed(rows))
        {
            self.set_angles(backend, &batch);
            for index in end..layers.end {
                self.remember(backend, &batch, cache, index);
                self.finish(backend, &batch, cache, index, [None, wanted]);
            }
        }
    }
}
