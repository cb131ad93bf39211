//! Small pieces of work, written once for any back end.

use std::collections::HashMap;
use std::sync::Arc;

use ops::{
    Backend, Batch, Choice, ColumnNorm, Draw, Epilogue, Float, GatedDeltaHeads, LengthRule, Norm,
    NormKind, PENDING, Part, Penalties, Projection, Result, Rope, SamplerOutput, Sampling,
    SamplingMetadata, Slice, Stored,
};

use crate::jobs::{TYPE_FP8, TYPE_I8};
use crate::layout::Format;

const VOCABULARY: usize = 1501;
const GREEDY: Sampling = Sampling {
    temperature: 0.0,
    min_p: 0.0,
    top_k: 0,
    top_p: 1.0,
};

#[derive(Clone, Copy)]
pub enum Case {
    Products {
        format: Format,
        rows: usize,
    },
    Attention {
        dim: usize,
        cache: Float,
        is_mla: bool,
    },
    GatedDeltaNet(GatedDeltaHeads),
    Rows,
    Picks,
    Draws,
    /// The same step several times, on other tokens.
    Steps,
    /// Several projections in turn, twice over.
    Chain,
}

impl Case {
    /// A few times what rounding to bf16 does, or to 8 bits if the activations are `narrow`.
    pub fn limit(self, is_narrow: bool) -> f32 {
        match self {
            Self::Products { format, .. } => match format.narrow_type().filter(|_| is_narrow) {
                Some(TYPE_FP8) => 0.4,
                Some(TYPE_I8) => 0.15,
                _ => 0.05,
            },
            Self::Attention { .. } | Self::GatedDeltaNet(_) | Self::Steps | Self::Chain => 0.05,
            Self::Rows | Self::Picks => 0.001,
            // Back ends lay tokens out in different orders, which can move one draw.
            Self::Draws => 0.2,
        }
    }

    pub fn run<B: Backend>(self, backend: &mut B, is_reference: bool) -> Result<Vec<Vec<f32>>> {
        let mut bench = Bench {
            backend,
            results: Vec::new(),
            seed: 100,
        };
        match self {
            Self::Products { format, rows } => bench.products(format, rows, is_reference),
            Self::Attention { dim, cache, is_mla } => bench.attention(dim, cache, is_mla),
            Self::GatedDeltaNet(heads) => bench.delta(heads),
            Self::Rows => bench.rows(),
            Self::Picks => bench.picks(),
            Self::Draws => bench.draws(),
            Self::Steps => bench.steps(),
            Self::Chain => bench.chain(),
        }?;
        Ok(bench.results)
    }
}

/// Between -1 and 1.
pub fn values(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| 2.0 * random.f32() - 1.0).collect()
}

pub fn stored(shape: [usize; 2], values: Vec<f32>) -> Stored {
    Stored::dense(shape, Float::F32, move |rows| {
        Ok(values[rows.start * shape[1]..rows.end * shape[1]].into())
    })
}

pub fn rope(pairs: usize) -> Rope {
    let frequencies = (0..pairs)
        .map(|pair| 100f32.powf(-(pair as f32) / pairs as f32))
        .collect();
    Rope {
        frequencies,
        axes: Vec::new(),
        magnitude: 1.1,
        rule: LengthRule::Fixed,
    }
}

fn draw(sampling: Sampling, uniform: f64, seen: &HashMap<u32, u32>) -> Draw<'_> {
    Draw {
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

pub struct Bench<'a, B> {
    pub backend: &'a mut B,
    results: Vec<Vec<f32>>,
    seed: u64,
}

impl<B: Backend> Bench<'_, B> {
    /// It also waits for the GPU, so that what the work used may be dropped.
    pub fn keep(&mut self, tensor: &B::Tensor) {
        let mut values = Vec::new();
        self.backend.download(tensor, &mut values);
        self.results.push(values);
    }

    pub fn filled(&mut self, columns: usize, values: &[f32]) -> Result<B::Tensor> {
        let mut tensor = self.backend.alloc_tensor(values.len() / columns, columns)?;
        self.backend.upload(values, columns, &mut tensor);
        Ok(tensor)
    }

    pub fn random(&mut self, rows: usize, columns: usize) -> Result<B::Tensor> {
        self.seed += 1;
        self.filled(columns, &values(rows * columns, self.seed))
    }

    pub fn vector(&mut self, len: usize, middle: f32) -> Result<B::Vector> {
        self.seed += 1;
        self.backend.load_vector(&stored(
            [len, 1],
            values(len, self.seed)
                .iter()
                .map(|value| middle + value / 3.0)
                .collect(),
        ))
    }

    pub fn norm(&mut self, kind: NormKind, len: usize) -> Result<Norm<B>> {
        let bias = (kind == NormKind::Layer)
            .then(|| self.vector(len, 0.0))
            .transpose()?;
        Ok(Norm {
            kind,
            epsilon: 1e-3,
            weight: self.vector(len, f32::from(kind != NormKind::GemmaRms))?,
            bias,
        })
    }

    fn sample(
        &mut self,
        logits: &[f32],
        picks: &[SamplingMetadata],
    ) -> Result<Vec<Option<SamplerOutput>>> {
        let mut logits = self.filled(VOCABULARY, logits)?;
        self.backend.sample(&mut logits, picks);
        self.backend.submit().and_then(|()| self.backend.collect())
    }

    fn rows(&mut self) -> Result<()> {
        let mut x = self.random(6, 301)?;
        let update = self.random(6, 301)?;
        let mut out = self.backend.alloc_tensor(6, 903)?;
        let layer = self.norm(NormKind::Layer, 301)?;
        let gemma = self.norm(NormKind::GemmaRms, 301)?;
        self.backend.add(&mut x, &update, Some(&gemma));
        self.backend.select_rows(&x, &[4, 0, 4], &mut out);
        self.backend
            .scatter_rows(&update, &[(5, 1), (2, 3)], &mut out);
        self.keep(&out);
        let factor = self.vector(1, 2.0)?;
        self.backend
            .select_columns(&x, Some(&[5, 1, 1]), 3..100, &mut out);
        let narrow = self.norm(NormKind::Layer, 41)?;
        let norms = [5..46, 51..92].map(|columns| ColumnNorm {
            columns,
            norm: &narrow,
        });
        self.backend.norm_columns(&mut out, &norms);
        self.keep(&out);
        self.backend.select_columns(&x, None, 17..290, &mut out);
        self.backend.scale(&mut out, &factor);
        self.keep(&out);
        self.backend.norm(&x, &layer, 3, &mut out);
        self.keep(&out);
        let slice = |start, rope_length| Slice {
            rope_length,
            ..Slice::causal(start, 2, Arc::default())
        };
        let mut batch = Batch {
            slices: vec![slice(7, 0), slice(300, 400)],
            ..Batch::default()
        };
        for rule in [
            LengthRule::Dynamic {
                original: 8,
                factor: 2.0,
            },
            LengthRule::Switch {
                original: 64,
                long: values(70, 1),
            },
        ] {
            self.backend
                .rope_cos_sin(&Rope { rule, ..rope(70) }, &batch, &mut out);
            self.keep(&out);
        }
        batch.mrope_positions = (0..4).map(|row| [row, 9 * row, 50 - row]).collect();
        self.backend.rope_cos_sin(
            &Rope {
                axes: vec![0, 1, 1, 2, 2],
                ..rope(6)
            },
            &batch,
            &mut out,
        );
        self.keep(&out);
        Ok(())
    }

    fn picks(&mut self) -> Result<()> {
        let row = Vec::from_iter(values(VOCABULARY, 1).iter().map(|value| 9.0 * value));
        let mut order = Vec::from_iter(0..VOCABULARY as u32);
        order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
        let seen = HashMap::from([(order[0], 2), (order[1], 0)]);
        let mask = [0x0101_0000; VOCABULARY.div_ceil(32)];
        let bias = [(order[700], 20.0)];
        let greedy = || draw(GREEDY, 0.0, &seen);
        let draws = [
            greedy(),
            Draw {
                mask: &mask,
                ..greedy()
            },
            Draw {
                allowed: &[3, 77, 1500],
                ..greedy()
            },
            Draw {
                banned: &order[..9],
                ..greedy()
            },
            Draw {
                bias: &bias,
                ..greedy()
            },
            Draw {
                penalties: Penalties {
                    repetition: 1.2,
                    ..Penalties::NONE
                },
                ..greedy()
            },
            Draw {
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
            .chain(draws.map(Choice::Draw));
        let picks: Vec<_> = choices
            .enumerate()
            .map(|(at, choice)| SamplingMetadata {
                choice,
                logprobs: [Some(5), Some(1), None, Some(0)][at % 4],
            })
            .collect();
        // The last row holds no numbers.
        let picked = self.sample(
            &[row.repeat(picks.len() - 1), vec![f32::NAN; VOCABULARY]].concat(),
            &picks,
        )?;
        for picked in &picked {
            let logprobs = picked
                .iter()
                .flat_map(|picked| &picked.logprobs)
                .flat_map(|logprobs| [&logprobs.chosen].into_iter().chain(&logprobs.top));
            let exact = |number: u32| [(number % 40) as f32, (number / 40) as f32];
            let entries = logprobs
                .flat_map(|entry| [exact(entry.token), exact(entry.rank), [entry.logprob; 2]]);
            self.results.push(
                picked
                    .iter()
                    .map(|picked| exact(picked.token))
                    .chain(entries)
                    .flatten()
                    .chain([1.0])
                    .collect(),
            );
        }
        let known = picked.iter().flatten().map(|picked| picked.token);
        let ids: Vec<u32> = if B::STEPS_IN_FLIGHT > 1 {
            (PENDING..).take(known.count()).collect()
        } else {
            known.collect()
        };
        let table = stored(
            [VOCABULARY, 8],
            values(8 * VOCABULARY, 2)
                .into_iter()
                .map(|value| Float::Bf16.round(value))
                .collect(),
        );
        let table = self.linear(
            [Part {
                weight: table,
                bias: None,
                column: 0,
                first_input: 0,
            }],
            Epilogue::Plain,
        )?;
        let mut out = self.backend.alloc_tensor(16, 8)?;
        self.backend.embed(&table, &ids, 1.0, &mut out);
        self.keep(&out);
        Ok(())
    }

    /// Counts evenly spaced draws. Four tokens stand out from the rest, which together weigh about
    /// as much as one.
    fn draws(&mut self) -> Result<()> {
        const DRAWS: usize = 16;
        let favourites = [(1100, 8.0), (76, 7.7), (588, 7.4), (1500, 7.1)];
        let mut row = values(VOCABULARY, 1);
        let seen = HashMap::new();
        favourites
            .iter()
            .for_each(|&(token, logit)| row[token] = logit);
        let warm = Sampling {
            temperature: 1.0,
            ..GREEDY
        };
        for sampling in [
            Sampling {
                temperature: 0.3,
                ..warm
            },
            Sampling { top_k: 3, ..warm },
            Sampling {
                top_p: 0.45,
                ..warm
            },
            Sampling {
                min_p: 0.5,
                top_p: 0.9,
                ..warm
            },
        ] {
            let pick = |at| SamplingMetadata {
                choice: Choice::Draw(draw(sampling, (at as f64 + 0.5) / DRAWS as f64, &seen)),
                logprobs: None,
            };
            let picked = self.sample(&row.repeat(DRAWS), &Vec::from_iter((0..DRAWS).map(pick)))?;
            let mut counts = vec![0.0; 5];
            let place = |picked: &SamplerOutput| {
                favourites
                    .iter()
                    .position(|&(token, _)| token == picked.token as usize)
                    .unwrap_or(4)
            };
            picked
                .iter()
                .flatten()
                .for_each(|picked| counts[place(picked)] += 1.0);
            self.results.push(counts);
        }
        Ok(())
    }

    fn chain(&mut self) -> Result<()> {
        let width = 128;
        let rows = 3;
        let mut links = Vec::new();
        for seed in 0..5 {
            let parts = vec![Part {
                weight: stored([width; 2], values(width * width, seed)),
                bias: None,
                column: 0,
                first_input: 0,
            }];
            links.push(self.backend.load_linear(Projection {
                parts,
                epilogue: Epilogue::Plain,
                gather_output: false,
                max_rows: rows,
            })?);
        }
        let x = self.random(rows, width)?;
        let mut outs = Vec::new();
        for _ in 0..2 * links.len() {
            outs.push(self.backend.alloc_tensor(rows, width)?);
        }
        // Nothing is awaited in between, so that copies overlap products as they do in a step.
        links
            .iter()
            .cycle()
            .zip(&mut outs)
            .for_each(|(link, out)| self.backend.linear(&x, None, link, width, out));
        outs.iter().for_each(|out| self.keep(out));
        Ok(())
    }

    fn steps(&mut self) -> Result<()> {
        let tokens = 80;
        let width = 64;
        let rows = 24;
        let own = self.backend.rank().shard_outputs(tokens);
        let weight = stored([tokens, width], values(tokens * width, 1));
        let parts = vec![Part {
            weight: weight.rows(own.clone()),
            bias: None,
            column: own.start,
            first_input: 0,
        }];
        let table = self.backend.load_linear(Projection {
            parts,
            epilogue: Epilogue::Plain,
            gather_output: true,
            max_rows: rows,
        })?;
        let mut x = self.backend.alloc_tensor(rows, width)?;
        let mut out = self.backend.alloc_tensor(rows, tokens)?;
        for step in 0..5 {
            self.backend.embed(
                &table,
                &Vec::from_iter((0..rows as u32).map(|row| 3 * row + step)),
                1.0,
                &mut x,
            );
            self.backend.linear(&x, None, &table, tokens, &mut out);
            self.keep(&out);
        }
        Ok(())
    }
}
