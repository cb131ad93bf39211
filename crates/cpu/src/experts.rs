//! Routing for mixtures of experts.

use crate::memory::Tensor;

/// The rows sent to one expert, with their weights.
#[derive(Default)]
pub struct Assigned {
    pub rows: Vec<u32>,
    pub weights: Vec<f32>,
}

/// Sends each row to the `active` experts with the largest logits. Ties go to the lowest.
pub fn route(logits: &Tensor, active: usize, normalize: bool, assigned: &mut Vec<Assigned>) {
    assigned.resize_with(logits.columns, Assigned::default);
    for expert in assigned.iter_mut() {
        expert.rows.clear();
        expert.weights.clear();
    }
    let mut order: Vec<usize> = (0..logits.columns).collect();
    for row in 0..logits.rows {
        let logits = logits.row(row);
        order.sort_unstable_by(|&a, &b| logits[b].total_cmp(&logits[a]).then(a.cmp(&b)));
        let weight = |&expert: &usize| (logits[expert] - logits[order[0]]).exp();
        let mass: f32 = if normalize { &order[..active] } else { &order[..] }.iter().map(weight).sum();
        for expert in &order[..active] {
            assigned[*expert].rows.push(row as u32);
            assigned[*expert].weights.push(weight(expert) / mass);
        }
    }
}
