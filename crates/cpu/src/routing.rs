//! MoE routing: top-k, DeepSeek's grouped top-k (arXiv:2412.19437), and hash routing.

use ops::{ExpertGroups, Moe, ScoringFunc};

use crate::scalar::{sigmoid, softplus};
use crate::tensor::CpuTensor;
use crate::{Cpu, rowwise};

/// The rows that are routed to one expert, in rising order, with their weights.
#[derive(Default)]
pub struct RoutedTokens {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

/// Fills `routed` with each expert's tokens.
pub fn route(
    router_logits: &CpuTensor,
    tokens: &[u32],
    moe: &Moe<Cpu>,
    routed: &mut Vec<RoutedTokens>,
) {
    routed.resize_with(router_logits.columns, RoutedTokens::default);
    for tokens in routed.iter_mut() {
        tokens.rows.clear();
        tokens.weights.clear();
    }
    for row in 0..router_logits.rows {
        let logits = router_logits.row(row);
        let weights = score(moe.routing.scoring_func, logits);
        let expert_ids = match &moe.routing.hash_table {
            Some(table) => {
                let ids = &table[tokens[row] as usize * moe.top_k..][..moe.top_k];
                ids.iter().map(|&id| id as usize).collect()
            }
            None => choose_experts(moe, logits, &weights),
        };
        let mut denominator = 1.0;
        if moe.norm_topk_prob {
            denominator = expert_ids.iter().map(|&id| weights[id]).sum::<f32>() + 1e-20;
        }
        for id in expert_ids {
            let scale = moe.expert_scales.as_ref().map_or(1.0, |scales| scales[id]);
            routed[id].add(row as u32, weights[id] / denominator * scale);
        }
    }
}

impl RoutedTokens {
    fn add(&mut self, row: u32, weight: f32) {
        // A hash table may name an expert twice.
        if self.rows.last() == Some(&row) {
            self.weights[self.rows.len() - 1] += weight;
        } else {
            self.rows.push(row);
            self.weights.push(weight);
        }
    }
}

/// Every expert's weight.
fn score(scoring_func: ScoringFunc, logits: &[f32]) -> Vec<f32> {
    let logits = logits.iter().copied();
    match scoring_func {
        ScoringFunc::Softmax => {
            let row_max = logits.clone().fold(f32::MIN, f32::max);
            let mut weights: Vec<f32> = logits.map(|logit| (logit - row_max).exp()).collect();
            let row_sum: f32 = weights.iter().sum();
            for weight in &mut weights {
                *weight /= row_sum;
            }
            weights
        }
        ScoringFunc::Sigmoid => logits.map(sigmoid).collect(),
        ScoringFunc::SqrtSoftplus => logits.map(|logit| softplus(logit).sqrt()).collect(),
    }
}

fn choose_experts(moe: &Moe<Cpu>, logits: &[f32], weights: &[f32]) -> Vec<usize> {
    let routing = &moe.routing;
    if routing.correction_bias.is_none() && routing.groups.is_none() {
        // Weights that round to the same number still have logits that differ.
        return top_k(logits, moe.top_k);
    }
    let mut scores = weights.to_vec();
    if let Some(bias) = &routing.correction_bias {
        rowwise::add(&mut scores, bias, 1.0);
    }
    if let Some(groups) = routing.groups {
        mask_other_groups(&mut scores, groups);
    }
    top_k(&scores, moe.top_k)
}

fn mask_other_groups(scores: &mut [f32], groups: ExpertGroups) {
    let group_size = scores.len() / groups.n_group;
    let group_score = |group: &[f32]| {
        let best = top_k(group, groups.scored_experts);
        best.into_iter().map(|id| group[id]).sum()
    };
    let group_scores: Vec<f32> = scores.chunks(group_size).map(group_score).collect();
    let top_groups = top_k(&group_scores, groups.topk_group);
    for (index, group) in scores.chunks_mut(group_size).enumerate() {
        if !top_groups.contains(&index) {
            group.fill(f32::MIN);
        }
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
