//! MoE routing: softmax top-k, and DeepSeek-V3's grouped top-k (arXiv:2412.19437).

use ops::{Moe, Scoring};

use crate::Cpu;
use crate::tensor::CpuTensor;

/// The rows that are routed to one expert, in rising order, with their weights.
#[derive(Default)]
pub struct RoutedTokens {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

/// One token's routing.
struct TopK {
    /// For every expert, before any normalization.
    weights: Vec<f32>,
    expert_ids: Vec<usize>,
}

/// Fills `routed` with each expert's tokens.
pub fn route(router_logits: &CpuTensor, moe: &Moe<Cpu>, routed: &mut Vec<RoutedTokens>) {
    routed.resize_with(router_logits.columns, RoutedTokens::default);
    for tokens in routed.iter_mut() {
        tokens.rows.clear();
        tokens.weights.clear();
    }
    for row in 0..router_logits.rows {
        let logits = router_logits.row(row);
        let TopK {
            weights,
            expert_ids,
        } = match &moe.scoring {
            Scoring::Softmax => softmax_top_k(logits, moe.top_k),
            Scoring::Sigmoid {
                correction_bias,
                n_group,
                topk_group,
            } => grouped_top_k(logits, moe.top_k, correction_bias, *n_group, *topk_group),
        };
        let denominator = match moe.scoring {
            _ if moe.norm_topk_prob => {
                expert_ids.iter().map(|&id| weights[id]).sum::<f32>() + 1e-20
            }
            Scoring::Softmax => weights.iter().sum(),
            Scoring::Sigmoid { .. } => 1.0,
        };
        for id in expert_ids {
            let scale = moe.expert_scales.as_ref().map_or(1.0, |scales| scales[id]);
            routed[id].rows.push(row as u32);
            routed[id].weights.push(weights[id] / denominator * scale);
        }
    }
}

fn softmax_top_k(logits: &[f32], k: usize) -> TopK {
    let row_max = logits.iter().copied().fold(f32::MIN, f32::max);
    TopK {
        weights: logits.iter().map(|logit| (logit - row_max).exp()).collect(),
        expert_ids: top_k(logits, k),
    }
}

fn grouped_top_k(
    logits: &[f32],
    k: usize,
    correction_bias: &[f32],
    n_group: usize,
    topk_group: usize,
) -> TopK {
    let sigmoid = |logit: &f32| 1.0 / (1.0 + (-logit).exp());
    let weights: Vec<f32> = logits.iter().map(sigmoid).collect();
    let mut scores: Vec<f32> = weights
        .iter()
        .zip(correction_bias)
        .map(|(weight, bias)| weight + bias)
        .collect();
    let group_size = logits.len() / n_group;
    let top_two_sum = |group: &[f32]| top_k(group, 2).into_iter().map(|id| group[id]).sum();
    let group_scores: Vec<f32> = scores.chunks(group_size).map(top_two_sum).collect();
    let top_groups = top_k(&group_scores, topk_group);
    for (index, group) in scores.chunks_mut(group_size).enumerate() {
        if !top_groups.contains(&index) {
            group.fill(f32::MIN);
        }
    }
    TopK {
        weights,
        expert_ids: top_k(&scores, k),
    }
}

/// The indices of the `k` largest values, from the largest. Ties go to the lowest index.
fn top_k(values: &[f32], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    let descending = |&a: &usize, &b: &usize| values[b].total_cmp(&values[a]).then(a.cmp(&b));
    if k < order.len() {
        order.select_nth_unstable_by(k, descending);
        order.truncate(k);
    }
    order.sort_unstable_by(descending);
    order
}
