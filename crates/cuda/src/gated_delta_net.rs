//! Gated DeltaNet (<https://arxiv.org/abs/2412.06464>), a linear-attention layer.

use ops::{Batch, Device, GatedDeltaNet};

use crate::Cuda;
use crate::kv_cache::Cache;
use crate::params::{GatedDeltaNetParams, NormParams, RecurrentSlice, View};
use crate::queue::Section;

impl Cuda {
    pub(crate) fn launch_gated_delta_net(
        &mut self,
        layer: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: View,
        cache: &Cache,
        out: View,
    ) {
        let local_heads = self.rank().shard(layer.heads.value);
        let cells = cache.spec.cells(layer.cache_layer);
        let end_cell = cells.first + local_heads.len();
        let blocks = cells.first / cells.per_block..end_cell.div_ceil(cells.per_block);
        let mut slices = Vec::new();
        let mut row = 0;
        for slice in &batch.slices {
            let initial_state = match &slice.states.before {
                Some(state) => self.queue.stage(Section::Indirect, &state[blocks.clone()]),
                None => 0,
            };
            let mut checkpoints = Vec::new();
            for (tokens, state) in &slice.states.after {
                checkpoints.push(*tokens as u32);
                checkpoints.extend_from_slice(&state[blocks.clone()]);
            }
            slices.push(RecurrentSlice {
                initial_state,
                checkpoints: self.queue.stage(Section::Indirect, &checkpoints),
                checkpoint_count: slice.states.after.len() as u32,
                row,
            });
            row += slice.len as u32;
        }
        let params = GatedDeltaNetParams {
            projected,
            out,
            norm: NormParams::new(Some(&layer.norm)),
            conv_weight: layer.conv_weight.address,
            decay_rate: layer.decay_rate.address,
            dt_bias: layer.dt_bias.address,
            slices: self.queue.stage(Section::Direct, &slices),
            cache: cache.region.address,
            block_bytes: cache.spec.block_bytes as u64,
            cell_stride: cells.stride as u64,
            first_cell: (cells.first % cells.per_block) as u32,
            cells_per_block: cells.per_block as u32,
            state_blocks: blocks.len() as u32,
            first_head: local_heads.start as u32,
            key_heads: layer.heads.key as u32,
            value_heads: layer.heads.value as u32,
        };
        let kernel = cache.gated_delta_kernel(layer.heads);
        self.queue
            .launch(kernel, [slices.len(), local_heads.len(), 1], params);
    }
}
