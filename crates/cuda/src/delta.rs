//! Recurrent layers.

use ops::{Batch, Cells, Device, GatedDeltaNet, State};

use crate::attention::Cache;
use crate::jobs::{Passage, Recur, View};
use crate::queue::Section;
use crate::{Cuda, backend};

impl Cuda {
    pub(crate) fn advance(
        &mut self,
        delta: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: View,
        cache: &Cache,
        out: View,
    ) {
        let own = self.rank().shard(delta.heads.value);
        let Cells {
            first,
            per_block,
            stride,
            ..
        } = cache.spec.cells(delta.cache_layer);
        let blocks = first / per_block..(first + own.len()).div_ceil(per_block);
        let mut passages = Vec::new();
        let mut row = 0;
        for slice in &batch.slices {
            let stop = |(count, state): &(usize, State)| {
                [&[*count as u32], &state[blocks.clone()]].concat()
            };
            let before = slice.states.before.as_ref().map_or(0, |state| {
                self.queue.put(Section::Loose, &state[blocks.clone()])
            });
            let stops = self.queue.put(
                Section::Loose,
                &Vec::from_iter(slice.states.after.iter().flat_map(stop)),
            );
            passages.push(Passage {
                before,
                stops,
                stop_count: slice.states.after.len() as u32,
                row,
            });
            row += slice.len as u32;
        }
        let job = Recur {
            projected,
            out,
            norm: backend::norm(Some(&delta.norm)),
            convolution: delta.conv_weight.address,
            rates: delta.decay_rate.address,
            biases: delta.dt_bias.address,
            passages: self.queue.put(Section::Steady, &passages),
            cache: cache.region.address,
            block_bytes: cache.spec.block_bytes as u64,
            cell_stride: stride as u64,
            first_cell: (first % per_block) as u32,
            cells_per_block: per_block as u32,
            state_blocks: blocks.len() as u32,
            first_head: own.start as u32,
            key_heads: delta.heads.key as u32,
            value_heads: delta.heads.value as u32,
        };
        let &(_, kernel) = cache
            .recur
            .iter()
            .find(|(heads, _)| *heads == delta.heads)
            .expect("each kind of state has its kernel");
        self.queue
            .launch(kernel, [passages.len(), own.len(), 1], job);
    }
}
