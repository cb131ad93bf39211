//! Mixture of experts (MoE).

use crate::Device;

/// One expert.
pub struct Mlp<D: Device> {
    pub up: D::Linear,
    pub down: D::Linear,
    pub intermediate_size: usize,
}

pub struct Moe<D: Device> {
    pub router: D::Linear,
    pub scoring: Scoring<D>,
    pub experts: Vec<Mlp<D>>,
    pub top_k: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub norm_topk_prob: bool,
    /// What each expert's weight is multiplied by after that.
    pub expert_scales: Option<D::Vector>,
}

/// How a router's logits become weights. Ties go to the lowest expert.
pub enum Scoring<D: Device> {
    Softmax,
    /// DeepSeek-V3's grouped top-k. Experts are chosen by weight plus bias, within the `topk_group`
    /// groups whose two best experts add up to the most.
    Sigmoid {
        correction_bias: D::Vector,
        n_group: usize,
        topk_group: usize,
    },
}

pub struct MoeWorkspace<'a, T> {
    /// At least as wide as `intermediate_size`, and as the number of experts.
    pub intermediate: &'a mut T,
    /// At least as wide as the experts' input.
    pub expert_outputs: &'a mut T,
}
