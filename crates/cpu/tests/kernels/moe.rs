//! A latent MoE, whose router reads another input than its experts do.

use std::ops::Range;

use ops::{
    Activation, Backend, Device, Epilogue, ExpertGroups, Float, LinearInput, Mlp, Moe,
    MoeWorkspace, NormKind, Routing, ScoringFunc, Stored, WeightSpec,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use crate::gemm::load;
use crate::{
    assert_close, cases, cpu, dot, download, random_norm, random_values, reference_norm, sigmoid,
    softmax, softplus, tensor, top_k, widen,
};

const NUM_EXPERTS: usize = 9;
const N_GROUP: usize = 3;
const TOPK_GROUP: usize = 2;
const VOCAB_SIZE: usize = 11;

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    hidden_size: usize,
    latent_size: usize,
    intermediate_size: usize,
    top_k: usize,
    scoring_func: ScoringFunc,
    has_correction_bias: bool,
    /// With groups, how many experts give each its score.
    scored_experts: Option<usize>,
    is_hashed: bool,
    weights_input: bool,
    norm_topk_prob: bool,
    seed: u64,
}

prop_compose! {
    fn case()(
        rows in 1..40usize,
        hidden_size in 8..90usize,
        latent_size in 1..50usize,
        intermediate_size in 1..70usize,
        top_k in 1..5usize,
        scoring_func in select(vec![
            ScoringFunc::Softmax, ScoringFunc::Sigmoid, ScoringFunc::SqrtSoftplus,
        ]),
        has_correction_bias: bool,
        scored_experts in select(vec![None, None, Some(1), Some(2)]),
        is_hashed in prop::bool::weighted(0.2),
        weights_input in prop::bool::weighted(0.3),
        norm_topk_prob: bool,
        seed: u64,
    ) -> Case {
        Case {
            rows, hidden_size, latent_size, intermediate_size, top_k, scoring_func,
            has_correction_bias, scored_experts, is_hashed, norm_topk_prob, seed,
            // No family has both.
            weights_input: weights_input && !is_hashed,
        }
    }
}

fn matvec(weight: &Stored, x: &[f64]) -> Vec<f64> {
    let values = widen(&weight.values().unwrap());
    values.chunks(x.len()).map(|row| dot(row, x)).collect()
}

fn token(row: usize) -> usize {
    row * 7 % VOCAB_SIZE
}

impl Case {
    fn weight(&self, outputs: usize, inputs: usize, index: usize) -> Stored {
        let spec = WeightSpec::dense(outputs, inputs, Float::F32);
        Stored::random("test", spec, self.seed ^ index as u64)
    }

    fn router(&self) -> Stored {
        self.weight(NUM_EXPERTS, self.hidden_size, 100)
    }

    fn up(&self, expert: usize) -> Stored {
        self.weight(self.intermediate_size, self.latent_size, 200 + expert)
    }

    fn down(&self, expert: usize) -> Stored {
        self.weight(self.latent_size, self.intermediate_size, 300 + expert)
    }

    fn hidden_states(&self, rows: Range<usize>) -> Vec<f32> {
        random_values(rows.end * self.hidden_size, self.seed ^ 1)
            .split_off(rows.start * self.hidden_size)
    }

    fn latents(&self, rows: Range<usize>) -> Vec<f32> {
        random_values(rows.end * self.latent_size, self.seed ^ 2)
            .split_off(rows.start * self.latent_size)
    }

    fn correction_bias(&self) -> Vec<f32> {
        random_values(NUM_EXPERTS, self.seed ^ 3)
            .iter()
            .map(|bias| bias / 10.0)
            .collect()
    }

    /// Some tokens name an expert twice.
    fn hash_table(&self) -> Vec<f32> {
        let mut random = fastrand::Rng::with_seed(self.seed ^ 5);
        (0..VOCAB_SIZE * self.top_k)
            .map(|_| random.usize(..NUM_EXPERTS) as f32)
            .collect()
    }

    fn expert_scales(&self) -> Vec<f32> {
        random_values(NUM_EXPERTS, self.seed ^ 4)
            .iter()
            .map(|scale| scale + 3.0)
            .collect()
    }

    fn run(&self, level: Level, threads: usize, rows: Range<usize>) -> Vec<f32> {
        let cpu = &mut cpu(level, threads);
        let mut experts = Vec::new();
        for expert in 0..NUM_EXPERTS {
            experts.push(Mlp {
                up: load(
                    cpu,
                    &[&self.up(expert)],
                    Epilogue::Activate(Activation::ReluSquared),
                ),
                down: load(cpu, &[&self.down(expert)], Epilogue::Plain),
                intermediate_size: self.intermediate_size,
            });
        }
        let routing = Routing {
            scoring_func: self.scoring_func,
            correction_bias: self.has_correction_bias.then(|| self.correction_bias()),
            groups: self.scored_experts.map(|scored_experts| ExpertGroups {
                n_group: N_GROUP,
                topk_group: TOPK_GROUP,
                scored_experts,
            }),
            hash_table: self.is_hashed.then(|| self.hash_table()),
            weights_input: self.weights_input,
        };
        let moe = Moe {
            router: load(cpu, &[&self.router()], Epilogue::Plain),
            routing,
            experts,
            top_k: self.top_k,
            norm_topk_prob: self.norm_topk_prob,
            expert_scales: Some(self.expert_scales()),
        };
        let norm = random_norm(NormKind::GemmaRms, self.hidden_size, self.seed);
        let hidden_states = tensor(cpu, self.hidden_size, &self.hidden_states(rows.clone()));
        let latents = tensor(cpu, self.latent_size, &self.latents(rows.clone()));
        // The smallest workspace, so that the experts take several grouped GEMMs.
        let workspace = MoeWorkspace {
            intermediate: &mut cpu
                .alloc_tensor(rows.len(), self.intermediate_size.max(NUM_EXPERTS))
                .unwrap(),
            expert_outputs: &mut cpu.alloc_tensor(rows.len(), self.latent_size).unwrap(),
        };
        let mut out = tensor(cpu, self.latent_size, &[]);
        let router_input = LinearInput {
            x: &hidden_states,
            norm: Some(&norm),
        };
        let expert_input = LinearInput {
            x: &latents,
            norm: None,
        };
        let tokens: Vec<u32> = rows.map(|row| token(row) as u32).collect();
        cpu.moe(
            &moe,
            &tokens,
            router_input,
            expert_input,
            workspace,
            &mut out,
        );
        download(cpu, &out)
    }

    fn weights(&self, logits: &[f64]) -> Vec<f64> {
        match self.scoring_func {
            ScoringFunc::Softmax => softmax(logits),
            ScoringFunc::Sigmoid => logits.iter().copied().map(sigmoid).collect(),
            ScoringFunc::SqrtSoftplus => logits.iter().map(|&x| softplus(x).sqrt()).collect(),
        }
    }

    fn choose(&self, row: usize, weights: &[f64]) -> Vec<usize> {
        if self.is_hashed {
            let ids = &self.hash_table()[token(row) * self.top_k..][..self.top_k];
            return ids.iter().map(|&id| id as usize).collect();
        }
        let mut scores = weights.to_vec();
        if self.has_correction_bias {
            for (score, bias) in scores.iter_mut().zip(self.correction_bias()) {
                *score += f64::from(bias);
            }
        }
        if let Some(count) = self.scored_experts {
            let group_scores: Vec<f64> = scores
                .chunks(NUM_EXPERTS / N_GROUP)
                .map(|group| top_k(group, count).iter().map(|&id| group[id]).sum())
                .collect();
            let groups = top_k(&group_scores, TOPK_GROUP);
            for (index, group) in scores.chunks_mut(NUM_EXPERTS / N_GROUP).enumerate() {
                if !groups.contains(&index) {
                    group.fill(f64::MIN);
                }
            }
        }
        top_k(&scores, self.top_k)
    }

    fn expected_row(&self, row: usize) -> Vec<f64> {
        let norm = random_norm(NormKind::GemmaRms, self.hidden_size, self.seed);
        let normed = reference_norm(&norm, &widen(&self.hidden_states(row..row + 1)));
        let weights = self.weights(&matvec(&self.router(), &normed));
        let chosen = self.choose(row, &weights);
        let sum = if self.norm_topk_prob {
            chosen.iter().map(|&expert| weights[expert]).sum()
        } else {
            1.0
        };
        let latent = widen(&self.latents(row..row + 1));
        let mut out = vec![0.0; self.latent_size];
        for expert in chosen {
            let weight = weights[expert] / sum * f64::from(self.expert_scales()[expert]);
            let (before, after) = if self.weights_input {
                (weight, 1.0)
            } else {
                (1.0, weight)
            };
            let input: Vec<f64> = latent.iter().map(|x| before * x).collect();
            let up = matvec(&self.up(expert), &input);
            let activated: Vec<f64> = up.iter().map(|x| x.max(0.0).powi(2)).collect();
            for (out, value) in out.iter_mut().zip(matvec(&self.down(expert), &activated)) {
                *out += after * value;
            }
        }
        out
    }
}

proptest! {
    #![proptest_config(cases(48))]

    #[test]
    fn moe_matches_its_definition_and_batches_change_no_bit(case in case()) {
        let expected: Vec<f64> = (0..case.rows).flat_map(|row| case.expected_row(row)).collect();
        for level in Level::available() {
            let together = case.run(level, 2, 0..case.rows);
            assert_close(level, &together, &expected, 1e-5);
            let alone = case.run(level, 1, case.rows - 1..case.rows);
            prop_assert!(together.ends_with(&alone), "{level:?}");
        }
    }
}
