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
    pub routing: Routing<D::Vector>,
    pub experts: Vec<Mlp<D>>,
    pub top_k: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub norm_topk_prob: bool,
    /// What each expert's weight is multiplied by after that.
    pub expert_scales: Option<D::Vector>,
}

/// How a router's logits choose experts and become their weights. Ties go to the lowest expert.
#[derive(Clone, Debug)]
pub struct Routing<V> {
    pub scoring_func: ScoringFunc,
    /// Added to the weights in choosing experts, and only there.
    pub correction_bias: Option<V>,
    pub groups: Option<ExpertGroups>,
    /// Hash routing: each token id's `top_k` experts, in place of the best.
    pub hash_table: Option<V>,
    /// Whether a weight multiplies its expert's input, and not its output.
    pub weights_input: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoringFunc {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Grouped top-k: experts are chosen only from the `topk_group` best of `n_group` groups.
#[derive(Clone, Copy, Debug)]
pub struct ExpertGroups {
    pub n_group: usize,
    pub topk_group: usize,
    /// A group's score is the sum of this many of its best experts': 1 or 2.
    pub scored_experts: usize,
}

impl<V> Routing<V> {
    /// The plain top-k.
    pub fn new(scoring_func: ScoringFunc) -> Self {
        Self {
            scoring_func,
            correction_bias: None,
            groups: None,
            hash_table: None,
            weights_input: false,
        }
    }
}

pub struct MoeWorkspace<'a, T> {
    /// At least as wide as `intermediate_size`, and as the number of experts.
    pub intermediate: &'a mut T,
    /// At least as wide as the experts' input.
    pub expert_outputs: &'a mut T,
}
