//! Layers with a recurrent state: Gated DeltaNet, Mamba, Mamba2 and causal convolutions.

use std::ops::Range;

use ops::{Activation, Batch, Device, GatedDeltaNet, Mamba, Mamba2, MambaInputs, Rank, StateSpec};

use crate::Cuda;
use crate::kernels::Program;
use crate::kv_cache::Cache;
use crate::memory::{Region, Tensor, address_of};
use crate::params::{
    CELL_CHANNELS, CONV_THREADS, Conv1dParams, GatedDeltaNetParams, MAMBA_THREADS, Mamba2Params,
    MambaParams, NormParams, RecurrentSlice, StateView,
};
use crate::queue::Section;

/// The tokens that one thread of a convolution takes, unless it reaches further back.
const CONV_CHUNK_TOKENS: usize = 32;

/// The kernel that runs a layer with some kind of state.
pub struct RecurrentKernel {
    pub program: Program,
    pub name: &'static str,
    pub threads: u32,
}

impl RecurrentKernel {
    pub fn of(spec: StateSpec) -> Self {
        let four_per_column = |columns: usize| 4 * columns.next_multiple_of(16) as u32;
        let conv1d = |kernel_size, dilation, is_gated| Self {
            program: Program::Conv1d {
                kernel_size,
                dilation,
                is_gated,
            },
            name: "causal_conv1d",
            threads: CONV_THREADS,
        };
        match spec {
            StateSpec::GatedDeltaNet(heads) => Self {
                program: Program::GatedDeltaNet {
                    key_dim: heads.key_dim,
                    value_dim: heads.value_dim,
                    conv_kernel_size: heads.conv_kernel_size,
                    decays_by_channel: heads.decays_by_channel,
                },
                name: "gated_delta_net",
                threads: four_per_column(heads.value_dim),
            },
            StateSpec::Mamba2(heads) => Self {
                program: Program::Mamba2 {
                    head_dim: heads.head_dim,
                    state_size: heads.state_size,
                    conv_kernel_size: heads.conv_kernel_size,
                },
                name: "mamba2",
                threads: four_per_column(heads.head_dim),
            },
            StateSpec::Mamba(shape) => Self {
                program: Program::Mamba {
                    state_size: shape.state_size,
                },
                name: "mamba",
                threads: MAMBA_THREADS,
            },
            StateSpec::ShortConv(shape) => conv1d(shape.conv_kernel_size, 1, true),
            StateSpec::CausalConv1d(shape) => conv1d(shape.kernel_size, shape.dilation, false),
        }
    }
}

/// What a short convolution and a plain causal one have in common.
pub struct Convolution<'a> {
    pub cache_layer: usize,
    pub channels: usize,
    /// How many positions back it reaches.
    pub history: usize,
    pub weight: &'a Region,
    pub bias: Option<&'a Region>,
}

/// A rank's channels, which are whole cells but for the last.
fn channel_shard(rank: Rank, channels: usize) -> Range<usize> {
    let size = CELL_CHANNELS as usize;
    let cells = rank.shard(channels.div_ceil(size));
    channels.min(cells.start * size)..channels.min(cells.end * size)
}

impl Cuda {
    /// Stages each slice's states. Gives the grid with a block for each slice and local cell too.
    fn stage_states(
        &mut self,
        layer: usize,
        batch: &Batch,
        cache: &Cache,
    ) -> (StateView, [usize; 3]) {
        let cells = cache.spec.cells(layer);
        let local_heads = self.rank().shard(cells.spec.cells());
        let grid = [batch.slices.len(), local_heads.len(), 1];
        // A rank with no head may have no room for cells at all.
        let per_block = cells.per_block.max(1);
        let blocks = cells.first / per_block..(cells.first + local_heads.len()).div_ceil(per_block);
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
                tokens: slice.len as u32,
                padding: 0,
            });
            row += slice.len as u32;
        }
        let states = StateView {
            slices: self.queue.stage(Section::Direct, &slices),
            base: cache.region.address + cells.offset as u64,
            block_bytes: cache.spec.block_bytes as u64,
            cell_stride: cells.stride as u64,
            first_cell: (cells.first % per_block) as u32,
            cells_per_block: per_block as u32,
            state_blocks: blocks.len() as u32,
            first_head: local_heads.start as u32,
        };
        (states, grid)
    }

    pub(crate) fn run_gated_delta_net(
        &mut self,
        layer: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let heads = layer.heads;
        let (states, grid) = self.stage_states(layer.cache_layer, batch, cache);
        let params = GatedDeltaNetParams {
            projected: projected.view(),
            out: out.reshape(projected.rows, heads.value * heads.value_dim, true),
            states,
            norm: NormParams::new(Some(&layer.norm)),
            conv_weight: layer.conv_weight.address,
            decay_rate: layer.decay_rate.address,
            dt_bias: layer.dt_bias.address,
            key_heads: heads.key as u32,
            value_heads: heads.value as u32,
            has_sigmoid_gate: (layer.gates.output == Activation::Sigmoid).into(),
            max_beta: layer.gates.max_beta,
            has_lower_bound: layer.gates.lower_bound.is_some().into(),
            lower_bound: layer.gates.lower_bound.unwrap_or(0.0),
        };
        self.queue
            .launch(cache.recurrent_kernel(layer.cache_layer), grid, params);
        self.all_gather_heads(out, heads.value);
    }

    pub(crate) fn run_mamba2(
        &mut self,
        layer: &Mamba2<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let heads = layer.heads;
        let (states, grid) = self.stage_states(layer.cache_layer, batch, cache);
        let params = Mamba2Params {
            projected: projected.view(),
            out: out.reshape(projected.rows, heads.num_heads * heads.head_dim, false),
            states,
            conv_weight: layer.conv_weight.address,
            conv_bias: address_of(layer.conv_bias.as_ref()),
            decay_rate: layer.decay_rate.address,
            dt_bias: layer.dt_bias.address,
            skip: layer.skip.address,
            num_heads: heads.num_heads as u32,
            n_groups: heads.n_groups as u32,
            min_dt: *layer.dt_limit.start(),
            max_dt: *layer.dt_limit.end(),
            is_gated: layer.is_gated.into(),
        };
        self.queue
            .launch(cache.recurrent_kernel(layer.cache_layer), grid, params);
        self.all_gather_heads(out, heads.num_heads);
    }

    pub(crate) fn run_mamba(
        &mut self,
        layer: &Mamba<Self>,
        batch: &Batch,
        MambaInputs { x, dt, bc }: MambaInputs<Tensor>,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let channels = layer.shape.channels;
        let (states, grid) = self.stage_states(layer.cache_layer, batch, cache);
        let params = MambaParams {
            x: x.view(),
            dt: dt.view(),
            bc: bc
                .view()
                .skip_columns(bc.columns - 2 * layer.shape.state_size),
            out: out.reshape(x.rows, channels, false),
            states,
            decay_rate: layer.decay_rate.address,
            skip: layer.skip.address,
            channels: channels as u32,
            padding: 0,
        };
        self.queue
            .launch(cache.recurrent_kernel(layer.cache_layer), grid, params);
        self.all_gather(params.out, x.rows, |rank| channel_shard(rank, channels));
    }

    pub(crate) fn run_conv1d(
        &mut self,
        conv: &Convolution,
        batch: &Batch,
        x: &Tensor,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let local = channel_shard(self.rank(), conv.channels);
        let chunk_tokens = CONV_CHUNK_TOKENS.max(conv.history);
        let longest = batch.slices.iter().map(|slice| slice.len).max();
        let params = Conv1dParams {
            x: x.view(),
            out: out.reshape(x.rows, conv.channels, false),
            states: self.stage_states(conv.cache_layer, batch, cache).0,
            weight: conv.weight.address,
            bias: address_of(conv.bias),
            channels: conv.channels as u32,
            end_channel: local.end as u32,
            chunk_tokens: chunk_tokens as u32,
            padding: 0,
        };
        let grid = [
            batch.slices.len(),
            local.len().div_ceil(CONV_THREADS as usize),
            longest.unwrap_or(0).div_ceil(chunk_tokens),
        ];
        self.queue
            .launch(cache.recurrent_kernel(conv.cache_layer), grid, params);
        self.all_gather(params.out, x.rows, |rank| {
            channel_shard(rank, conv.channels)
        });
    }
}
