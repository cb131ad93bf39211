//! The cases for sampling and logprobs.

use std::collections::HashMap;

use ops::{
    Backend, Choice, Epilogue, Float, PENDING, Penalties, Result, SamplerOutput, Sampling,
    SamplingInputs, SamplingMetadata,
};

use super::harness::{Harness, dense_weight, random_values, whole_part};

const VOCAB_SIZE: usize = 1501;
const GREEDY: Sampling = Sampling {
    temperature: 0.0,
    min_p: 0.0,
    top_k: 0,
    top_p: 1.0,
};

fn draw(sampling: Sampling, uniform: f64, seen: &HashMap<u32, u32>) -> SamplingInputs<'_> {
    SamplingInputs {
        sampling,
        uniform,
        allowed: &[],
        mask: &[],
        banned: &[],
        bias: &[],
        penalties: Penalties::NONE,
        seen,
    }
}

/// Ids and ranks are split into two small digits, so that being off by one exceeds the tolerance.
fn flatten_output(output: Option<&SamplerOutput>) -> Vec<f32> {
    let digits = |number: u32| [(number % 40) as f32, (number / 40) as f32];
    let mut values = Vec::new();
    if let Some(output) = output {
        values.extend(digits(output.token));
        if let Some(logprobs) = &output.logprobs {
            for entry in [&logprobs.chosen].into_iter().chain(&logprobs.top) {
                values.extend(digits(entry.token));
                values.extend(digits(entry.rank));
                values.extend([entry.logprob; 2]);
            }
        }
    }
    // Keeps the result of a failed row from being empty.
    values.push(1.0);
    values
}

impl<B: Backend> Harness<'_, B> {
    fn sample(
        &mut self,
        logits: &[f32],
        rows: &[SamplingMetadata],
    ) -> Result<Vec<Option<SamplerOutput>>> {
        let mut logits = self.tensor_from(VOCAB_SIZE, logits)?;
        self.backend.sample(&mut logits, rows);
        self.backend.submit().and_then(|()| self.backend.collect())
    }

    pub fn greedy_sampling(&mut self) -> Result<()> {
        let row = Vec::from_iter(random_values(VOCAB_SIZE, 1).iter().map(|value| 9.0 * value));
        let mut order = Vec::from_iter(0..VOCAB_SIZE as u32);
        order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        let seen = HashMap::from([(order[0], 2), (order[1], 0)]);
        let mask = [0x0101_0000; VOCAB_SIZE.div_ceil(32)];
        let bias = [(order[700], 20.0)];
        let greedy = || draw(GREEDY, 0.0, &seen);
        let draws = [
            greedy(),
            SamplingInputs {
                mask: &mask,
                ..greedy()
            },
            SamplingInputs {
                allowed: &[3, 77, 1500],
                ..greedy()
            },
            SamplingInputs {
                banned: &order[..9],
                ..greedy()
            },
            SamplingInputs {
                bias: &bias,
                ..greedy()
            },
            SamplingInputs {
                penalties: Penalties {
                    repetition: 1.2,
                    ..Penalties::NONE
                },
                ..greedy()
            },
            SamplingInputs {
                penalties: Penalties {
                    frequency: 1.0,
                    ..Penalties::NONE
                },
                ..greedy()
            },
            draw(
                Sampling {
                    temperature: 2.0,
                    top_k: 1,
                    ..GREEDY
                },
                0.99,
                &seen,
            ),
            greedy(),
        ];
        let choices = [Choice::Given(1234)]
            .into_iter()
            .chain(draws.map(Choice::Sample));
        let rows: Vec<_> = choices
            .enumerate()
            .map(|(index, choice)| SamplingMetadata {
                choice,
                logprobs: [Some(5), Some(1), None, Some(0)][index % 4],
            })
            .collect();
        // The last row is all NaN.
        let outputs = self.sample(
            &[row.repeat(rows.len() - 1), vec![f32::NAN; VOCAB_SIZE]].concat(),
            &rows,
        )?;
        for output in &outputs {
            self.results.push(flatten_output(output.as_ref()));
        }
        self.embed_sampled(&outputs)
    }

    /// With async scheduling, the next step reads the sampled tokens on the GPU.
    fn embed_sampled(&mut self, outputs: &[Option<SamplerOutput>]) -> Result<()> {
        let known = outputs.iter().flatten().map(|output| output.token);
        let ids: Vec<u32> = if B::STEPS_IN_FLIGHT > 1 {
            (PENDING..).take(known.count()).collect()
        } else {
            known.collect()
        };
        let table = dense_weight(
            [VOCAB_SIZE, 8],
            random_values(8 * VOCAB_SIZE, 2)
                .into_iter()
                .map(|value| Float::Bf16.round(value))
                .collect(),
        );
        let table = self.linear([whole_part(table)], Epilogue::Plain)?;
        let mut out = self.backend.alloc_tensor(16, 8)?;
        self.backend.embed(&table, &ids, 1.0, &mut out);
        self.record(&out);
        Ok(())
    }

    /// Counts the samples of evenly spaced uniforms. Four tokens are likely, and all others
    /// together weigh about as much as one of them.
    pub fn random_sampling(&mut self) -> Result<()> {
        const DRAWS: usize = 16;
        let likely = [(1100, 8.0), (76, 7.7), (588, 7.4), (1500, 7.1)];
        let mut row = random_values(VOCAB_SIZE, 1);
        let seen = HashMap::new();
        for (token, logit) in likely {
            row[token] = logit;
        }
        let unfiltered = Sampling {
            temperature: 1.0,
            ..GREEDY
        };
        for sampling in [
            Sampling {
                temperature: 0.3,
                ..unfiltered
            },
            Sampling {
                top_k: 3,
                ..unfiltered
            },
            Sampling {
                top_p: 0.45,
                ..unfiltered
            },
            Sampling {
                min_p: 0.5,
                top_p: 0.9,
                ..unfiltered
            },
        ] {
            let metadata = |index| SamplingMetadata {
                choice: Choice::Sample(draw(sampling, (index as f64 + 0.5) / DRAWS as f64, &seen)),
                logprobs: None,
            };
            let outputs = self.sample(
                &row.repeat(DRAWS),
                &Vec::from_iter((0..DRAWS).map(metadata)),
            )?;
            let mut counts = vec![0.0; 5];
            let bucket = |output: &SamplerOutput| {
                likely
                    .iter()
                    .position(|&(token, _)| token == output.token as usize)
                    .unwrap_or(4)
            };
            for output in outputs.iter().flatten() {
                counts[bucket(output)] += 1.0;
            }
            self.results.push(counts);
        }
        Ok(())
    }
}
