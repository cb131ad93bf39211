//! Mixture of experts (MoE): tokens are sorted by expert, and experts share grouped GEMMs.

use std::ops::Range;

use ops::{Backend, LinearInput, Mlp, Moe, MoeWorkspace};

use super::Cpu;
use crate::gemm::{GemmGroup, GemmInput};
use crate::routing::{RoutedTokens, route};
use crate::rowwise;
use crate::tensor::CpuTensor;

/// One expert's part of a grouped GEMM.
struct ExpertGroup<'a> {
    expert: &'a Mlp<Cpu>,
    tokens: &'a RoutedTokens,
    /// Its rows in the workspace.
    rows: Range<usize>,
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
        let mut routed_tokens = std::mem::take(&mut self.routed_tokens);
        let router_logits = &mut *workspace.intermediate;
        self.linear(
            router_input.x,
            router_input.norm,
            &moe.router,
            moe.experts.len(),
            router_logits,
        );
        route(router_logits, tokens, moe, &mut routed_tokens);

        let hidden_size = expert_input.x.columns;
        out.reshape(expert_input.x.rows, hidden_size);
        self.for_each_row(out, 0, |_, values, _| values.fill(0.0));
        let max_rows = |expert: &Mlp<Self>| {
            let intermediate_rows = workspace
                .intermediate
                .row_capacity(expert.intermediate_size);
            let output_rows = workspace.expert_outputs.row_capacity(hidden_size);
            expert.up.max_rows.min(intermediate_rows).min(output_rows)
        };
        for groups in batch_experts(moe, &routed_tokens, max_rows) {
            let weights_input = moe.routing.weights_input;
            self.add_experts(&groups, weights_input, &expert_input, &mut workspace, out);
        }
        self.routed_tokens = routed_tokens;
    }

    /// Runs some experts as two grouped GEMMs, and adds their weighted outputs to `out`.
    fn add_experts(
        &mut self,
        groups: &[ExpertGroup],
        weights_input: bool,
        input: &LinearInput<Self>,
        workspace: &mut MoeWorkspace<CpuTensor>,
        out: &mut CpuTensor,
    ) {
        let MoeWorkspace {
            intermediate,
            expert_outputs,
        } = workspace;
        let mut sorted_rows = Vec::new();
        let mut sorted_weights = Vec::new();
        let mut ups = Vec::with_capacity(groups.len());
        let mut downs = Vec::with_capacity(groups.len());
        for ExpertGroup {
            expert,
            tokens,
            rows,
        } in groups
        {
            sorted_rows.extend(&tokens.rows);
            sorted_weights.extend(&tokens.weights);
            ups.push(GemmGroup {
                linear: &expert.up,
                rows: rows.clone(),
            });
            downs.push(GemmGroup {
                linear: &expert.down,
                rows: rows.clone(),
            });
        }
        let up_input = GemmInput {
            tensor: input.x,
            selected_rows: Some(&sorted_rows),
            norm: input.norm,
            row_scales: weights_input.then_some(&sorted_weights),
        };
        let intermediate_size = groups[0].expert.intermediate_size;
        self.grouped_linear(up_input, &ups, None, intermediate_size, intermediate);
        let down_input = GemmInput::all_rows(intermediate, None);
        self.grouped_linear(down_input, &downs, None, input.x.columns, expert_outputs);
        // Each row adds its experts in the order of their indices, whatever the other rows chose.
        self.for_each_row(out, 0, |row, values, _| {
            for group in groups {
                if let Ok(index) = group.tokens.rows.binary_search(&(row as u32)) {
                    let output = expert_outputs.row(group.rows.start + index);
                    let weight = if weights_input {
                        1.0
                    } else {
                        group.tokens.weights[index]
                    };
                    rowwise::add(values, output, weight);
                }
            }
        });
    }
}

/// The experts that have tokens, in order, in batches that each fit `max_rows` and can share a
/// grouped GEMM.
fn batch_experts<'a>(
    moe: &'a Moe<Cpu>,
    routed_tokens: &'a [RoutedTokens],
    max_rows: impl Fn(&Mlp<Cpu>) -> usize,
) -> Vec<Vec<ExpertGroup<'a>>> {
    let mut batches: Vec<Vec<ExpertGroup>> = Vec::new();
    for (expert, tokens) in moe.experts.iter().zip(routed_tokens) {
        let count = tokens.rows.len();
        if count == 0 {
            continue;
        }
        let group_at = |start: usize| ExpertGroup {
            expert,
            tokens,
            rows: start..start + count,
        };
        if let Some(batch) = batches.last_mut()
            && let Some(last) = batch.last()
            && last.rows.end + count <= max_rows(expert)
            && last.expert.up.can_group_with(&expert.up)
            && last.expert.down.can_group_with(&expert.down)
        {
            batch.push(group_at(last.rows.end));
        } else {
            batches.push(vec![group_at(0)]);
        }
    }
    batches
}
