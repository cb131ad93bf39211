//! MoE routing: top-k, DeepSeek's grouped top-k (arXiv:2412.19437), and hash routing.

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ops::{ExpertGroups, Moe, ScoringFunc};

use crate::disjoint::Disjoint;
use crate::scalar::{sigmoid, softplus};
use crate::simd::LANES;
use crate::tensor::CpuTensor;
use crate::workers::Workers;
use crate::{Cpu, rowwise, trace};

/// One of a row's experts.
#[derive(Clone, Copy)]
pub struct Assignment {
    expert: u32,
    pub weight: f32,
    /// Its place once all assignments are sorted by expert, and then by row.
    pub slot: u32,
}

impl Assignment {
    /// Pads a row whose hash table names an expert twice. Its slot is no expert's.
    const NONE: Self = Self {
        expert: u32::MAX,
        weight: 0.0,
        slot: u32::MAX,
    };
}

/// A step's assignments, by row and by expert.
#[derive(Default)]
pub struct RoutedTokens {
    top_k: usize,
    /// `top_k` for each row, in the order of their experts.
    assignments: Vec<Assignment>,
    /// Each expert's slots.
    pub expert_slots: Vec<Range<usize>>,
    /// Each slot's row, and its weight.
    pub sorted_rows: Vec<u32>,
    pub sorted_weights: Vec<f32>,
}

impl RoutedTokens {
    pub fn route(
        &mut self,
        workers: &mut Workers,
        router_logits: &CpuTensor,
        tokens: &[u32],
        moe: &Moe<Cpu>,
    ) {
        let rows = router_logits.rows;
        let num_experts = router_logits.columns;
        self.top_k = moe.top_k;
        self.assignments.resize(rows * moe.top_k, Assignment::NONE);
        let assignments = Disjoint::new(&mut self.assignments);
        let scratch_lines = (4 * num_experts + moe.top_k).div_ceil(LANES);
        workers.for_each_row(rows, scratch_lines, |row, scratch| {
            // SAFETY: each row is given to one task.
            let out = unsafe { assignments.slice(row * moe.top_k, moe.top_k) };
            let logits = router_logits.row(row);
            let (weights, scratch) = cast_slice_mut(scratch).split_at_mut(num_experts);
            let (expert_ids, scratch) = scratch.split_at_mut(moe.top_k);
            let expert_ids: &mut [u32] = cast_slice_mut(expert_ids);
            score(moe.routing.scoring_func, logits, weights);
            if let Some(table) = &moe.routing.hash_table {
                let ids = &table[tokens[row] as usize * moe.top_k..];
                for (expert, &id) in expert_ids.iter_mut().zip(ids) {
                    *expert = id as u32;
                }
            } else {
                choose_experts(moe, logits, weights, scratch, expert_ids);
            }
            assign(moe, weights, expert_ids, out);
        });
        trace::describe_rowwise(rows * num_experts);
        self.sort_by_expert(num_experts);
    }

    pub fn of_row(&self, row: usize) -> &[Assignment] {
        &self.assignments[row * self.top_k..][..self.top_k]
    }

    /// A counting sort.
    fn sort_by_expert(&mut self, num_experts: usize) {
        self.expert_slots.clear();
        self.expert_slots.resize(num_experts, 0..0);
        for assignment in &self.assignments {
            if let Some(slots) = self.expert_slots.get_mut(assignment.expert as usize) {
                slots.end += 1;
            }
        }
        let mut num_slots = 0;
        for slots in &mut self.expert_slots {
            let count = slots.end;
            *slots = num_slots..num_slots;
            num_slots += count;
        }
        self.sorted_rows.resize(num_slots, 0);
        self.sorted_weights.resize(num_slots, 0.0);
        for (row, assignments) in self.assignments.chunks_mut(self.top_k).enumerate() {
            for assignment in assignments {
                if let Some(slots) = self.expert_slots.get_mut(assignment.expert as usize) {
                    assignment.slot = slots.end as u32;
                    self.sorted_rows[slots.end] = row as u32;
                    self.sorted_weights[slots.end] = assignment.weight;
                    slots.end += 1;
                }
            }
        }
    }
}

/// Gives the chosen experts their final weights.
fn assign(moe: &Moe<Cpu>, weights: &[f32], expert_ids: &mut [u32], out: &mut [Assignment]) {
    let mut denominator = 1.0;
    if moe.norm_topk_prob {
        let chosen = expert_ids.iter().map(|&id| weights[id as usize]);
        denominator = chosen.sum::<f32>() + 1e-20;
    }
    expert_ids.sort_unstable();
    out.fill(Assignment::NONE);
    for (repeats, out) in expert_ids.chunk_by(|a, b| a == b).zip(out) {
        let id = repeats[0] as usize;
        let scale = moe.expert_scales.as_ref().map_or(1.0, |scales| scales[id]);
        out.expert = repeats[0];
        out.weight = weights[id] / denominator * scale * repeats.len() as f32;
    }
}

/// Every expert's weight.
fn score(scoring_func: ScoringFunc, logits: &[f32], weights: &mut [f32]) {
    let pairs = weights.iter_mut().zip(logits);
    match scoring_func {
        ScoringFunc::Softmax => {
            let row_max = logits.iter().copied().fold(f32::MIN, f32::max);
            pairs.for_each(|(weight, logit)| *weight = (logit - row_max).exp());
            let row_sum: f32 = weights.iter().sum();
            for weight in weights {
                *weight /= row_sum;
            }
        }
        ScoringFunc::Sigmoid => pairs.for_each(|(weight, &logit)| *weight = sigmoid(logit)),
        ScoringFunc::SqrtSoftplus => {
            pairs.for_each(|(weight, &logit)| *weight = softplus(logit).sqrt())
        }
    }
}

/// `scratch` has three values for each expert.
fn choose_experts(
    moe: &Moe<Cpu>,
    logits: &[f32],
    weights: &[f32],
    scratch: &mut [f32],
    expert_ids: &mut [u32],
) {
    let routing = &moe.routing;
    if routing.correction_bias.is_none() && routing.groups.is_none() {
        // Weights that round to the same number still have logits that differ.
        return top_k(logits, expert_ids);
    }
    let (scores, scratch) = scratch.split_at_mut(weights.len());
    scores.copy_from_slice(weights);
    if let Some(bias) = &routing.correction_bias {
        rowwise::add(scores, bias, 1.0);
    }
    if let Some(groups) = routing.groups {
        mask_other_groups(scores, groups, scratch);
    }
    top_k(scores, expert_ids);
}

fn mask_other_groups(scores: &mut [f32], groups: ExpertGroups, scratch: &mut [f32]) {
    let group_size = scores.len() / groups.n_group;
    let (group_scores, ids) = scratch.split_at_mut(scores.len().div_ceil(group_size));
    let ids: &mut [u32] = cast_slice_mut(ids);
    for (group, group_score) in scores.chunks(group_size).zip(&mut *group_scores) {
        let best = &mut ids[..groups.scored_experts.min(group.len())];
        top_k(group, best);
        *group_score = best.iter().map(|&id| group[id as usize]).sum();
    }
    let top_groups = &mut ids[..groups.topk_group.min(group_scores.len())];
    top_k(group_scores, top_groups);
    for (group, index) in scores.chunks_mut(group_size).zip(0..) {
        if !top_groups.contains(&index) {
            group.fill(f32::MIN);
        }
    }
}

/// Fills `best` with the indices of the largest values, from the largest. Ties go to the lowest
/// index.
fn top_k(values: &[f32], best: &mut [u32]) {
    for (index, value) in values.iter().enumerate() {
        // An insertion sort, whose first comparison rejects most values.
        let mut place = index.min(best.len());
        while place > 0 && value.total_cmp(&values[best[place - 1] as usize]).is_gt() {
            if place < best.len() {
                best[place] = best[place - 1];
            }
            place -= 1;
        }
        if place < best.len() {
            best[place] = index as u32;
        }
    }
}
