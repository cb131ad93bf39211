//! Mixture of experts (MoE). Tokens are routed and sorted on the GPU, and one grouped GEMM runs all
//! experts that share a format.

use ops::{LinearInput, Moe, MoeWorkspace, ScoringFunc, error};

use crate::Cuda;
use crate::gemm::{GemmInput, TokenTiles};
use crate::linear::{GemmPass, Linear};
use crate::memory::{Tensor, address_of};
use crate::params::{
    self, Address, EpilogueParams, ExpertTile, GemmParams, MoeParams, NormParams,
    PrepareInputParams, ROW_THREADS, SKINNY_M,
};
use crate::queue::Section;

pub const MAX_EXPERTS: usize = 4096;
/// The most (token, expert) pairs that are sorted at once.
const MAX_ASSIGNMENTS: usize = 16384;
/// Five arrays with an entry per assignment, and then the tiles.
pub const ROUTING_BYTES: usize = 5 * 4 * MAX_ASSIGNMENTS
    + size_of::<ExpertTile>() * (MAX_EXPERTS + MAX_ASSIGNMENTS / SKINNY_M as usize);
/// Gate and up need a pass each if their formats differ.
const MAX_EXPERT_PASSES: usize = 2;

impl Cuda {
    pub(crate) fn fused_moe(
        &mut self,
        moe: &Moe<Self>,
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Tensor>,
        out: &mut Tensor,
    ) {
        let rows = expert_input.x.rows;
        let hidden_size = expert_input.x.columns;
        let num_experts = moe.experts.len();
        let intermediate_size = moe.experts[0].intermediate_size;
        let out = out.reshape(rows, hidden_size, false);
        let max_assignments = self.max_assignments(&workspace, hidden_size, intermediate_size);
        if num_experts > MAX_EXPERTS || moe.top_k > max_assignments {
            self.queue.fail(error!(
                "too-many-experts",
                "a GPU runs at most 64 of {MAX_EXPERTS} experts; use --device cpu"
            ));
            return;
        }
        let MoeWorkspace {
            intermediate,
            expert_outputs,
        } = workspace;
        let ups: Vec<_> = moe.experts.iter().map(|expert| &expert.up).collect();
        let downs: Vec<_> = moe.experts.iter().map(|expert| &expert.down).collect();
        let max_tokens = max_assignments / moe.top_k;
        for first in (0..rows).step_by(max_tokens) {
            let tokens = max_tokens.min(rows - first);
            let assignments = tokens * moe.top_k;
            let chunk = |input: &LinearInput<Self>, rows| GemmInput {
                view: input.x.view().skip_rows(first),
                rows,
                norm: NormParams::new(input.norm),
            };
            self.run_linear(
                chunk(&router_input, tokens),
                &moe.router,
                None,
                num_experts,
                intermediate,
            );
            let routing = MoeParams {
                logits: intermediate.view(),
                expert_outputs: expert_outputs.reshape(assignments, hidden_size, true),
                out: out.skip_rows(first),
                columns: hidden_size as u32,
                ..self.routing_params(moe, tokens)
            };
            self.queue
                .launch(self.kernels.moe_topk, [tokens, 1, 1], routing);
            self.queue
                .launch(self.kernels.moe_align_block_size, [1; 3], routing);

            let activations = intermediate.reshape(assignments, intermediate_size, true);
            let input = chunk(&expert_input, assignments);
            let epilogue = ups[0].epilogue_params(activations, intermediate_size);
            self.grouped_gemm(
                input,
                Some(routing.sorted_token_ids),
                &ups,
                epilogue,
                &routing,
            );
            self.all_gather(activations, assignments, |rank| {
                rank.shard_outputs(intermediate_size)
            });

            let input = GemmInput {
                view: activations,
                rows: assignments,
                norm: NormParams::default(),
            };
            let epilogue = downs[0].epilogue_params(routing.expert_outputs, hidden_size);
            self.grouped_gemm(input, None, &downs, epilogue, &routing);
            let grid = [tokens, hidden_size.div_ceil(ROW_THREADS as usize), 1];
            self.queue.launch(self.kernels.moe_sum, grid, routing);
        }
        self.all_gather(out, rows, |rank| rank.shard_outputs(hidden_size));
    }

    /// How many assignments fit in the workspace and the scratch at once, as bf16 rows.
    fn max_assignments(
        &self,
        workspace: &MoeWorkspace<Tensor>,
        hidden_size: usize,
        intermediate_size: usize,
    ) -> usize {
        let capacity = |tensor: &Tensor, columns: usize| {
            tensor.region.bytes / (2 * columns.next_multiple_of(8))
        };
        let prepared_row_bytes = 2 * hidden_size.max(intermediate_size).next_multiple_of(128);
        MAX_ASSIGNMENTS
            .min(capacity(workspace.intermediate, intermediate_size))
            .min(capacity(workspace.expert_outputs, hidden_size))
            .min(self.scratch.shared.bytes / prepared_row_bytes)
    }

    /// All but the tensors.
    fn routing_params(&self, moe: &Moe<Self>, tokens: usize) -> MoeParams {
        let num_experts = moe.experts.len();
        let assignments = tokens * moe.top_k;
        // Load is uneven, so tiles are sized for twice the mean.
        let tile_rows = self.tokens_per_tile(2 * assignments / num_experts);
        let array =
            |index: usize| self.scratch.routing.address + (4 * MAX_ASSIGNMENTS * index) as u64;
        let mut params = MoeParams {
            topk_ids: array(0),
            topk_weights: array(1),
            slots: array(2),
            sorted_token_ids: array(3),
            sorted_expert_ids: array(4),
            tiles: array(5),
            tokens: tokens as u32,
            num_experts: num_experts as u32,
            top_k: moe.top_k as u32,
            tile_rows: tile_rows as u32,
            max_tiles: assignments.min(num_experts + assignments / tile_rows) as u32,
            renormalize: moe.norm_topk_prob.into(),
            scoring_func: match moe.routing.scoring_func {
                ScoringFunc::Softmax => params::SCORING_SOFTMAX,
                ScoringFunc::Sigmoid => params::SCORING_SIGMOID,
                ScoringFunc::SqrtSoftplus => params::SCORING_SQRT_SOFTPLUS,
            },
            correction_bias: address_of(moe.routing.correction_bias.as_ref()),
            expert_scales: address_of(moe.expert_scales.as_ref()),
            n_group: 1,
            topk_group: 1,
            ..MoeParams::default()
        };
        if let Some(groups) = moe.routing.groups {
            params.n_group = groups.n_group as u32;
            params.topk_group = groups.topk_group as u32;
            params.scored_experts = groups.scored_experts as u32;
        }
        params
    }

    /// Multiplies each slot by its expert's weight. A slot reads the input row that `source_rows`
    /// gives it, or else its own.
    ///
    /// Offloaded experts are read directly from host memory, since a step needs few of them.
    fn grouped_gemm(
        &mut self,
        input: GemmInput,
        source_rows: Option<Address>,
        experts: &[&Linear],
        epilogue: EpilogueParams,
        routing: &MoeParams,
    ) {
        let tiles = TokenTiles {
            count: routing.max_tiles as usize,
            tokens_per_tile: routing.tile_rows as usize,
        };
        for index in 0..MAX_EXPERT_PASSES {
            let mut pending: Vec<_> = experts
                .iter()
                .map(|expert| expert.passes.get(index))
                .collect();
            while let Some(pass) = pending.iter().find_map(|pass| *pass) {
                let headers = take_matching_passes(pass, &mut pending, experts);
                let expert_weights = self.queue.stage(Section::Direct, &headers);
                let stride = pass.format.padded(experts[0].inputs) as u32;
                let mut inputs = input.view.values;
                if source_rows.is_some() || !input.is_ready_for(pass, experts[0].inputs) {
                    inputs = self.scratch.shared.address;
                    let params = PrepareInputParams {
                        from: input.view,
                        norm: input.norm,
                        rows: source_rows.unwrap_or(0),
                        expert_ids: routing.sorted_expert_ids,
                        expert_weights,
                        to: inputs,
                        stride,
                        dtype: pass.format.input_type(),
                        ..PrepareInputParams::default()
                    };
                    self.queue
                        .launch(self.kernels.prepare_input, [input.rows, 1, 1], params);
                }
                let gemm = GemmParams {
                    epilogue: EpilogueParams {
                        kind: pass.epilogue,
                        ..epilogue
                    },
                    expert_tiles: routing.tiles,
                    expert_weights,
                    inputs,
                    stride,
                    part_count: 1,
                    splits: 1,
                    ..GemmParams::default()
                };
                self.launch_gemm(pass, gemm, experts[0].parts[0].outputs, tiles);
            }
        }
    }
}

/// Removes from `pending` the passes that can share a launch with `pass`. Returns two header
/// addresses per expert: those of its pass's first and last part, or nulls to skip the expert.
fn take_matching_passes(
    pass: &GemmPass,
    pending: &mut [Option<&GemmPass>],
    experts: &[&Linear],
) -> Vec<[Address; 2]> {
    let mut headers = Vec::new();
    for (candidate, expert) in pending.iter_mut().zip(experts) {
        let matching = candidate.take_if(|other| {
            other.format == pass.format
                && other.epilogue == pass.epilogue
                && other.has_plain_inputs == pass.has_plain_inputs
        });
        let header = |part: usize| expert.address + expert.parts[part].offset;
        headers.push(match matching {
            Some(pass) => [header(pass.parts.start), header(pass.parts.end - 1)],
            None => [0; 2],
        });
    }
    headers
}
