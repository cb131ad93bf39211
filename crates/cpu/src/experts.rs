//! Routing for mixtures of experts.

use ops::{Experts, Scoring};

use crate::Cpu;
use crate::memory::Tensor;

/// The rows sent to one expert, with their weights.
#[derive(Default)]
pub struct Assigned {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

/// Sends each row to its active experts.
pub fn route(logits: &Tensor, experts: &Experts<Cpu>, assigned: &mut Vec<Assigned>) {
    assigned.resize_with(logits.columns, Assigned::default);
    for expert in assigned.iter_mut() {
        expert.rows.clear();
        expert.weights.clear();
    }
    for row in 0..logits.rows {
        let (weights, merits) = score(logits.row(row), &experts.scoring);
        let chosen = best(&merits, experts.active);
        let mass = match (experts.normalize, &experts.scoring) {
            (true, _) => chosen.iter().map(|&expert| weights[expert]).sum::<f32>() + 1e-20,
            (false, Scoring::Softmax) => weights.iter().sum(),
            (false, Scoring::Sigmoid { .. }) => 1.0,
        };
        for expert in chosen {
            let gain = experts.gains.as_ref().map_or(1.0, |gains| gains[expert]);
            assigned[expert].rows.push(row as u32);
            assigned[expert].weights.push(weights[expert] / mass * gain);
        }
    }
}

/// Each expert's weight, and what it is chosen by.
fn score(logits: &[f32], scoring: &Scoring<Cpu>) -> (Vec<f32>, Vec<f32>) {
    let Scoring::Sigmoid { bias, groups, kept } = scoring else {
        let peak = logits.iter().copied().fold(f32::MIN, f32::max);
        return (logits.iter().map(|logit| (logit - peak).exp()).collect(), logits.into());
    };
    let weights: Vec<f32> = logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
    let mut merits: Vec<f32> = weights.iter().zip(bias).map(|(weight, bias)| weight + bias).collect();
    let two_best = |group: &[f32]| best(group, 2).into_iter().map(|expert| group[expert]).sum();
    let kept = best(&merits.chunks(logits.len() / groups).map(two_best).collect::<Vec<f32>>(), *kept);
    for (_, group) in merits.chunks_mut(logits.len() / groups).enumerate().filter(|(index, _)| !kept.contains(index)) {
        group.fill(f32::MIN);
    }
    (weights, merits)
}

/// The places of the largest values, from the largest. Ties go to the lowest.
fn best(values: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_unstable_by(|&a, &b| values[b].total_cmp(&values[a]).then(a.cmp(&b)));
    order.truncate(count);
    order
}
