//! A latent MoE, whose router reads another input than its experts do.

use std::ops::Range;

use ops::{
    Activation, Backend, Device, Epilogue, ExpertGroups, Float, LinearInput, Mlp, Moe,
    MoeWorkspace, NormKind, Routing, ScoringFunc, Stored, WeightSpec,
};
use proptest::prelude::*;
use tokenmill_cpu::Level;

use crate::gemm::load;
use crate::{
    assert_close, cases, cpu, dot, download, random_norm, random_values, reference_norm, sigmoid,
    tensor, widen,
};

const NUM_EXPERTS: usize = 9;
const N_GROUP: usize = 3;
const TOPK_GROUP: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Case {
    rows: usize,
    hidden_size: usize,
    latent_size: usize,
    intermediate_size: usize,
    top_k: usize,
    is_grouped: bool,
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
        is_grouped: bool,
        norm_topk_prob: bool,
        seed: u64,
    ) -> Case {
        Case {
            rows, hidden_size, latent_size, intermediate_size, top_k, is_grouped, norm_topk_prob,
            seed,
        }
    }
}

fn matvec(weight: &Stored, x: &[f64]) -> Vec<f64> {
    let values = widen(&weight.values().unwrap());
    values.chunks(x.len()).map(|row| dot(row, x)).collect()
}

fn top_k(scores: &[f64], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order.truncate(k);
    order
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
        let groups = ExpertGroups {
            n_group: N_GROUP,
            topk_group: TOPK_GROUP,
            scored_experts: 2,
        };
        let routing = Routing {
            scoring_func: if self.is_grouped {
                ScoringFunc::Sigmoid
            } else {
                ScoringFunc::Softmax
            },
            correction_bias: self.is_grouped.then(|| self.correction_bias()),
            groups: self.is_grouped.then_some(groups),
            hash_table: None,
            weights_input: false,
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
        cpu.moe(&moe, &[], router_input, expert_input, workspace, &mut out);
        download(cpu, &out)
    }

    /// Each expert's weight, and the experts that are chosen.
    fn route(&self, logits: &[f64]) -> (Vec<f64>, Vec<usize>) {
        if !self.is_grouped {
            let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
            let weights = logits.iter().map(|logit| logit.exp() / sum).collect();
            return (weights, top_k(logits, self.top_k));
        }
        let weights: Vec<f64> = logits.iter().copied().map(sigmoid).collect();
        let biases = widen(&self.correction_bias());
        let mut scores: Vec<f64> = weights
            .iter()
            .zip(biases)
            .map(|(weight, bias)| weight + bias)
            .collect();
        let group_scores: Vec<f64> = scores
            .chunks(NUM_EXPERTS / N_GROUP)
            .map(|group| top_k(group, 2).iter().map(|&expert| group[expert]).sum())
            .collect();
        let groups = top_k(&group_scores, TOPK_GROUP);
        for (index, group) in scores.chunks_mut(NUM_EXPERTS / N_GROUP).enumerate() {
            if !groups.contains(&index) {
                group.fill(f64::MIN);
            }
        }
        (weights, top_k(&scores, self.top_k))
    }

    fn expected_row(&self, row: usize) -> Vec<f64> {
        let norm = random_norm(NormKind::GemmaRms, self.hidden_size, self.seed);
        let normed = reference_norm(&norm, &widen(&self.hidden_states(row..row + 1)));
        let (weights, chosen) = self.route(&matvec(&self.router(), &normed));
        let sum = if self.norm_topk_prob {
            chosen.iter().map(|&expert| weights[expert]).sum()
        } else {
            1.0
        };
        let latent = widen(&self.latents(row..row + 1));
        let mut out = vec![0.0; self.latent_size];
        for expert in chosen {
            let weight = weights[expert] / sum * f64::from(self.expert_scales()[expert]);
            let up = matvec(&self.up(expert), &latent);
            let activated: Vec<f64> = up.iter().map(|x| x.max(0.0).powi(2)).collect();
            for (out, value) in out.iter_mut().zip(matvec(&self.down(expert), &activated)) {
                *out += weight * value;
            }
        }
        out
    }
}

proptest! {
    #![proptest_config(cases(24))]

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
