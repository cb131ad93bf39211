//! The cases for mixtures of experts.

use std::ops::Range;

use ops::{
    Activation, Backend, Epilogue, ExpertGroups, Float, LinearInput, Mlp, Moe, MoeWorkspace,
    NormKind, Result, Routing, ScoringFunc, Stored,
};

use super::gemm::Weights;
use super::harness::{Harness, dense_weight, random_values, whole_part};

const NUM_EXPERTS: usize = 4;

/// Each row's first values are the router's logits. They are far enough apart that rounding cannot
/// change the top-k.
fn router_inputs(rows: usize, width: usize) -> Vec<f32> {
    let mut inputs = random_values(rows * width, 3);
    for (row, values) in inputs.chunks_mut(width).enumerate() {
        for rank in 0..NUM_EXPERTS {
            values[(rank + row / 2) % NUM_EXPERTS] = rank as f32 * 0.75 - 1.0;
        }
    }
    inputs
}

impl<B: Backend> Harness<'_, B> {
    fn identity_router(&mut self, width: usize) -> Result<B::Linear> {
        let identity = move |rows: Range<usize>| {
            Ok(rows
                .flat_map(|row| (0..width).map(move |column| f32::from(column == row)))
                .collect())
        };
        let weight = Stored::dense([NUM_EXPERTS, width], Float::F32, identity);
        self.linear([whole_part(weight)], Epilogue::Plain)
    }

    /// A latent MoE, as in Nemotron-H: the router reads a wider tensor than the experts, which have
    /// ReLU² and no gate. It runs with each kind of routing.
    pub fn latent_moe(&mut self) -> Result<()> {
        let rows = 7;
        let hidden_size = 75;
        let latent_size = 43;
        let intermediate_size = 56;
        // Exact in bf16, so that both back ends have the same weights.
        let part = |outputs: usize, inputs: usize, seed| {
            let values = random_values(outputs * inputs, seed)
                .into_iter()
                .map(|value| Float::Bf16.round(value));
            whole_part(dense_weight([outputs, inputs], values.collect()))
        };
        let mut experts = Vec::new();
        for seed in 0..NUM_EXPERTS as u64 {
            let up = part(intermediate_size, latent_size, 10 + seed);
            let down = part(latent_size, intermediate_size, 20 + seed);
            experts.push(Mlp {
                up: self.linear([up], Epilogue::Activate(Activation::ReluSquared))?,
                down: self.linear([down], Epilogue::Plain)?,
                intermediate_size,
            });
        }
        let mut moe = Moe {
            router: self.identity_router(hidden_size)?,
            routing: Routing::new(ScoringFunc::Softmax),
            experts,
            top_k: 2,
            norm_topk_prob: true,
            expert_scales: None,
        };
        let hidden = self.tensor_from(hidden_size, &router_inputs(rows, hidden_size))?;
        let latent = self.random(rows, latent_size)?;
        let mut intermediate = self.backend.alloc_tensor(rows, intermediate_size)?;
        let mut expert_outputs = self.backend.alloc_tensor(rows, latent_size)?;
        let mut out = self.backend.alloc_tensor(rows, latent_size)?;
        let input = |x| LinearInput { x, norm: None };
        let bias = dense_weight([NUM_EXPERTS, 1], vec![0.0, 0.0, 0.25, 0.0]);
        let biased_softmax = Routing {
            correction_bias: Some(self.backend.load_vector(&bias)?),
            ..Routing::new(ScoringFunc::Softmax)
        };
        let by_best_expert = Routing {
            groups: Some(ExpertGroups {
                n_group: 2,
                topk_group: 1,
                scored_experts: 1,
            }),
            ..Routing::new(ScoringFunc::Sigmoid)
        };
        for (routing, norm_topk_prob) in [
            (biased_softmax, false),
            (by_best_expert, false),
            (Routing::new(ScoringFunc::SqrtSoftplus), true),
        ] {
            moe.routing = routing;
            moe.norm_topk_prob = norm_topk_prob;
            let workspace = MoeWorkspace {
                intermediate: &mut intermediate,
                expert_outputs: &mut expert_outputs,
            };
            self.backend.moe(
                &moe,
                &[],
                input(&hidden),
                input(&latent),
                workspace,
                &mut out,
            );
            self.record(&out);
        }
        Ok(())
    }

    /// Gated experts in the format of `weights`, with softmax and then with sigmoid scoring.
    pub fn moe(
        &mut self,
        weights: &mut Weights,
        rows: usize,
        width: usize,
        out: &mut B::Tensor,
    ) -> Result<()> {
        let router = self.identity_router(width)?;
        let experts = (0..NUM_EXPERTS)
            .map(|index| weights.mlp(self, width, index == 1, Epilogue::Plain))
            .collect::<Result<_>>()?;
        let normalize = rows.is_multiple_of(2);
        let mut moe = Moe {
            router,
            routing: Routing::new(ScoringFunc::Softmax),
            experts,
            top_k: 2,
            norm_topk_prob: normalize,
            expert_scales: None,
        };
        let norm = self.norm(NormKind::Rms, width)?;
        let x = self.tensor_from(width, &router_inputs(rows, width))?;
        let mut intermediate = self
            .backend
            .alloc_tensor(rows, moe.experts[0].intermediate_size)?;
        let mut expert_outputs = self.backend.alloc_tensor(rows, width)?;
        let input = |norm| LinearInput {
            x: &x,
            norm: Some(norm),
        };
        let workspace = MoeWorkspace {
            intermediate: &mut intermediate,
            expert_outputs: &mut expert_outputs,
        };
        self.backend
            .moe(&moe, &[], input(&norm), input(&norm), workspace, out);
        self.record(out);
        let bias = self
            .backend
            .load_vector(&dense_weight([NUM_EXPERTS, 1], vec![0.0, 0.0, 0.3, 0.0]))?;
        let weight = self
            .backend
            .load_vector(&dense_weight([width, 1], vec![0.6; width]))?;
        moe.routing = Routing {
            correction_bias: Some(bias),
            groups: Some(ExpertGroups {
                n_group: 2,
                topk_group: 1,
                scored_experts: 2,
            }),
            ..Routing::new(ScoringFunc::Sigmoid)
        };
        moe.expert_scales = Some(self.vector(NUM_EXPERTS, 1.0)?);
        let router_norm = ops::Norm {
            kind: NormKind::Rms,
            epsilon: 1e-3,
            weight,
            bias: None,
        };
        let workspace = MoeWorkspace {
            intermediate: &mut intermediate,
            expert_outputs: &mut expert_outputs,
        };
        self.backend
            .moe(&moe, &[], input(&router_norm), input(&norm), workspace, out);
        self.record(out);
        Ok(())
    }
}
