//! Mixture of experts (MoE): tokens are sorted by expert, and experts share grouped GEMMs.

use std::ops::Range;

use ops::{Backend, LinearInput, Mlp, Moe, MoeWorkspace};

use super::Cpu;
use crate::gemm::{GemmGroup, GemmInput};
use crate::level::with_simd;
use crate::routing::RoutedTokens;
use crate::tensor::CpuTensor;
use crate::{rowwise, trace};

/// Neighbouring experts that share two grouped GEMMs.
struct ExpertBatch<'a> {
    /// The slots of their assignments, which are the workspace's rows.
    slots: Range<usize>,
    intermediate_size: usize,
    ups: Vec<GemmGroup<'a>>,
    downs: Vec<GemmGroup<'a>>,
}

impl Cpu {
    pub(super) fn fused_moe(
        &mut self,
        moe: &Moe<Self>,
        tokens: &[u32],
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        mut workspace: MoeWorkspace<CpuTensor>,
        out: &mut CpuTensor,
    ) {
        let mut routed = std::mem::take(&mut self.routed_tokens);
        let router_logits = &mut *workspace.intermediate;
        self.linear(
            router_input.x,
            router_input.norm,
            &moe.router,
            moe.experts.len(),
            router_logits,
        );
        routed.route(&mut self.workers, router_logits, tokens, moe);

        let hidden_size = expert_input.x.columns;
        out.reshape(expert_input.x.rows, hidden_size);
        let max_rows = |expert: &Mlp<Self>| {
            let intermediate_rows = workspace
                .intermediate
                .row_capacity(expert.intermediate_size);
            let output_rows = workspace.expert_outputs.row_capacity(hidden_size);
            expert.up.max_rows.min(intermediate_rows).min(output_rows)
        };
        let weights_input = moe.routing.weights_input;
        for batch in batch_experts(moe, &routed, max_rows) {
            let slots = batch.slots.clone();
            let input = GemmInput {
                tensor: expert_input.x,
                selected_rows: Some(&routed.sorted_rows[slots.clone()]),
                norm: expert_input.norm,
                row_scales: weights_input.then_some(&routed.sorted_weights[slots.clone()]),
            };
            self.run_experts(&batch, input, &mut workspace);
            self.add_experts(&routed, slots, weights_input, workspace.expert_outputs, out);
        }
        self.routed_tokens = routed;
    }

    fn run_experts(
        &mut self,
        batch: &ExpertBatch,
        input: GemmInput,
        workspace: &mut MoeWorkspace<CpuTensor>,
    ) {
        let MoeWorkspace {
            intermediate,
            expert_outputs,
        } = workspace;
        let hidden_size = input.tensor.columns;
        let width = batch.intermediate_size;
        self.grouped_linear(input, &batch.ups, None, width, intermediate);
        let down_input = GemmInput::all_rows(intermediate, None);
        self.grouped_linear(down_input, &batch.downs, None, hidden_size, expert_outputs);
    }

    /// Adds the weighted outputs of these slots to `out`, which the first batch clears. Each row
    /// adds its experts in the order of their indices, whatever the other rows chose.
    fn add_experts(
        &mut self,
        routed: &RoutedTokens,
        slots: Range<usize>,
        is_weighted: bool,
        expert_outputs: &CpuTensor,
        out: &mut CpuTensor,
    ) {
        let level = self.settings.level;
        self.for_each_row(out, 0, |row, values, _| {
            if slots.start == 0 {
                values.fill(0.0);
            }
            for assignment in routed.of_row(row) {
                let slot = assignment.slot as usize;
                if slots.contains(&slot) {
                    let output = expert_outputs.row(slot - slots.start);
                    let weight = if is_weighted { 1.0 } else { assignment.weight };
                    with_simd!(level, |_s| rowwise::add(values, output, weight));
                }
            }
        });
        trace::describe_rowwise(2 * slots.len() * out.columns);
    }
}

/// The experts that have tokens, in order, in batches that each fit `max_rows`.
fn batch_experts<'a>(
    moe: &'a Moe<Cpu>,
    routed: &RoutedTokens,
    max_rows: impl Fn(&Mlp<Cpu>) -> usize,
) -> Vec<ExpertBatch<'a>> {
    let mut batches: Vec<ExpertBatch> = Vec::new();
    for (expert, slots) in moe.experts.iter().zip(&routed.expert_slots) {
        if slots.is_empty() {
            continue;
        }
        match batches.last_mut() {
            Some(batch)
                if slots.end - batch.slots.start <= max_rows(expert)
                    && batch.can_group_with(expert) =>
            {
                batch.push(expert, slots.len())
            }
            _ => {
                let max_experts = moe.experts.len().min(routed.sorted_rows.len());
                let mut batch = ExpertBatch {
                    slots: slots.start..slots.start,
                    intermediate_size: expert.intermediate_size,
                    ups: Vec::with_capacity(max_experts),
                    downs: Vec::with_capacity(max_experts),
                };
                batch.push(expert, slots.len());
                batches.push(batch);
            }
        }
    }
    batches
}

impl<'a> ExpertBatch<'a> {
    fn can_group_with(&self, expert: &Mlp<Cpu>) -> bool {
        self.ups[0].linear.can_group_with(&expert.up)
            && self.downs[0].linear.can_group_with(&expert.down)
    }

    fn push(&mut self, expert: &'a Mlp<Cpu>, num_rows: usize) {
        let rows = self.slots.len()..self.slots.len() + num_rows;
        self.slots.end += num_rows;
        self.ups.push(GemmGroup {
            linear: &expert.up,
            rows: rows.clone(),
        });
        self.downs.push(GemmGroup {
            linear: &expert.down,
            rows,
        });
    }
}
