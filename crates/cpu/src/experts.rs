//! Routing for mixtures of experts.

use std::ops::Range;

use ops::{Mlp, Moe, Scoring};

use crate::Cpu;
use crate::memory::Tensor;

/// The rows sent to one expert, with their weights.
#[derive(Default)]
pub struct Assigned {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

/// An expert's place in a grouped product.
pub struct Share<'a> {
    pub expert: &'a Mlp<Cpu>,
    pub assigned: &'a Assigned,
    pub rows: Range<usize>,
}

/// The experts that have rows, in order, with as many in each grouped product as there is `room`
/// for, in rows.
pub fn waves<'a>(
    experts: &'a Moe<Cpu>,
    assigned: &'a [Assigned],
    room: impl Fn(&Mlp<Cpu>) -> usize,
) -> Vec<Vec<Share<'a>>> {
    let mut waves: Vec<Vec<Share>> = Vec::new();
    for (expert, assigned) in experts
        .experts
        .iter()
        .zip(assigned)
        .filter(|(_, assigned)| !assigned.rows.is_empty())
    {
        let count = assigned.rows.len();
        let last = waves.last().and_then(|wave| wave.last());
        let has_room = |last: &&Share| last.rows.end + count <= room(expert);
        let is_like = |last: &&Share| {
            last.expert.up.is_like(&expert.up) && last.expert.down.is_like(&expert.down)
        };
        let start = last
            .filter(has_room)
            .filter(is_like)
            .map_or(0, |last| last.rows.end);
        let share = Share {
            expert,
            assigned,
            rows: start..start + count,
        };
        match waves.last_mut() {
            Some(wave) if start > 0 => wave.push(share),
            _ => waves.push(vec![share]),
        }
    }
    waves
}

/// Sends each row to its active experts.
pub fn route(logits: &Tensor, experts: &Moe<Cpu>, assigned: &mut Vec<Assigned>) {
    assigned.resize_with(logits.columns, Assigned::default);
    for expert in assigned.iter_mut() {
        expert.rows.clear();
        expert.weights.clear();
    }
    for row in 0..logits.rows {
        let (weights, merits) = score(logits.row(row), &experts.scoring);
        let chosen = best(&merits, experts.top_k);
        let mass = match (experts.norm_topk_prob, &experts.scoring) {
            (true, _) => chosen.iter().map(|&expert| weights[expert]).sum::<f32>() + 1e-20,
            (false, Scoring::Softmax) => weights.iter().sum(),
            (false, Scoring::Sigmoid { .. }) => 1.0,
        };
        for expert in chosen {
            let gain = experts
                .expert_scales
                .as_ref()
                .map_or(1.0, |gains| gains[expert]);
            assigned[expert].rows.push(row as u32);
            assigned[expert].weights.push(weights[expert] / mass * gain);
        }
    }
}

/// Each expert's weight, and what it is chosen by.
fn score(logits: &[f32], scoring: &Scoring<Cpu>) -> (Vec<f32>, Vec<f32>) {
    let Scoring::Sigmoid {
        correction_bias: bias,
        n_group: groups,
        topk_group: kept,
    } = scoring
    else {
        let peak = logits.iter().copied().fold(f32::MIN, f32::max);
        return (
            logits.iter().map(|logit| (logit - peak).exp()).collect(),
            logits.into(),
        );
    };
    let weights: Vec<f32> = logits
        .iter()
        .map(|logit| 1.0 / (1.0 + (-logit).exp()))
        .collect();
    let mut merits: Vec<f32> = weights
        .iter()
        .zip(bias)
        .map(|(weight, bias)| weight + bias)
        .collect();
    let two_best = |group: &[f32]| best(group, 2).into_iter().map(|expert| group[expert]).sum();
    let kept = best(
        &merits
            .chunks(logits.len() / groups)
            .map(two_best)
            .collect::<Vec<f32>>(),
        *kept,
    );
    for (_, group) in merits
        .chunks_mut(logits.len() / groups)
        .enumerate()
        .filter(|(index, _)| !kept.contains(index))
    {
        group.fill(f32::MIN);
    }
    (weights, merits)
}

/// The places of the largest values, from the largest. Ties go to the lowest.
fn best(values: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    let descending = |&a: &usize, &b: &usize| values[b].total_cmp(&values[a]).then(a.cmp(&b));
    if count < order.len() {
        order.select_nth_unstable_by(count, descending);
        order.truncate(count);
    }
    order.sort_unstable_by(descending);
    order
}
