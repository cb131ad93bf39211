use std::sync::Arc;

use ops::{
    Attention, AttentionSpec, BLOCK_TOKENS, Backend, Batch, CacheSpec, Device, Float, Heads,
    KvSource, LayerCacheSpec, Slice,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::Level;

use crate::{MAX_ROWS, cases, cpu, random_values, tensor};

const KV_SCALES: [f32; 2] = [0.5, 2.0];

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: Heads,
    len: usize,
    window: Option<usize>,
    soft_cap: Option<f32>,
    float: Float,
    seed: u64,
    is_encoder: bool,
    is_mla: bool,
    has_sinks: bool,
}

fn case() -> impl Strategy<Value = Case> {
    let heads = (
        1..3usize,
        select(vec![1, 2, 3, 7]),
        select(vec![6, 16, 40, 64, 80]),
    );
    let window = select(vec![None, None, Some(1), Some(31), Some(64), Some(270)]);
    let len = prop_oneof![2 => 1..100usize, 1 => 250..800usize];
    (
        heads,
        len,
        window,
        select(vec![None, Some(2.0)]),
        select(vec![Float::Bf16, Float::E4m3]),
        any::<u64>(),
    )
        .prop_map(
            |((kv, group, dim), len, window, soft_cap, float, seed)| Case {
                heads: Heads {
                    query: kv * group,
                    kv,
                    dim,
                },
                len,
                window,
                soft_cap,
                float,
                seed,
                is_encoder: window.is_none() && seed % 2 == 0,
                is_mla: seed % 3 == 0,
                has_sinks: seed % 5 < 2,
            },
        )
}

impl Case {
    fn width(&self) -> usize {
        self.heads.value_column(self.heads.kv)
    }

    fn scale(&self) -> f32 {
        5.0 / (self.heads.dim as f32).sqrt()
    }

    /// Multiples of 1/8, which the cache holds exactly.
    fn qkv(&self) -> Vec<f32> {
        random_values(self.len * self.width(), self.seed)
            .iter()
            .map(|value| (value * 8.0).round() / 8.0)
            .collect()
    }

    fn run(&self, level: Level, threads: usize, chunk: usize) -> Vec<f32> {
        let cpu = &mut cpu(level, threads);
        let blocks = self.len.div_ceil(BLOCK_TOKENS);
        let columns = self.heads.query * self.heads.dim;
        let kept = LayerCacheSpec::Attention(AttentionSpec {
            heads: self.heads,
            window: self.window,
            is_mla: self.is_mla,
        });
        let cache = &mut cpu
            .alloc_cache(&CacheSpec::whole(&[kept; 2], self.float), blocks)
            .unwrap();
        let attention = Attention {
            kv_source: if self.is_mla {
                KvSource::Mla
            } else {
                KvSource::Own
            },
            kv_scales: (!self.is_mla).then(|| ops::KvScales {
                k_scale: vec![KV_SCALES[0]],
                v_scale: vec![KV_SCALES[1]],
            }),
            sinks: self
                .has_sinks
                .then(|| (0..self.heads.query).map(|head| head as f32).collect()),
            soft_cap: self.soft_cap,
            ..Attention::new(1, self.heads, self.scale())
        };
        let mut table: Vec<u32> = (0..blocks as u32).collect();
        fastrand::Rng::with_seed(self.seed).shuffle(&mut table);
        let mut qkv = tensor(cpu, self.width(), &[]);
        let mut out = tensor(cpu, columns, &[]);
        let mut attend = |start: usize, values: &[f32], sees| {
            let len = values.len() / self.width();
            let mut table = table.clone();
            table[..self.window.map_or(0, |window| {
                (start + 1).saturating_sub(window) / BLOCK_TOKENS
            })]
                .fill(u32::MAX);
            let batch = Batch {
                slices: vec![Slice {
                    bidirectional_len: sees,
                    ..Slice::causal(start, len, Arc::new(vec![table]))
                }],
                ..Batch::default()
            };
            qkv.fill(self.width(), values);
            cpu.rope_and_cache_kv(&attention, &batch, None, &mut qkv, cache);
            cpu.attention(&attention, &batch, &qkv, cache, &mut out);
            (0..len)
                .flat_map(|row| out.row(row).to_vec())
                .collect::<Vec<_>>()
        };
        // What an earlier request left in the blocks must not matter, even if it was not a number.
        for start in (0..blocks * BLOCK_TOKENS).step_by(BLOCK_TOKENS) {
            attend(
                start,
                &vec![
                    if chunk.is_multiple_of(2) {
                        f32::NAN
                    } else {
                        3e38
                    };
                    BLOCK_TOKENS * self.width()
                ],
                None,
            );
        }
        let mut pass = |sees| {
            let qkv = self.qkv();
            qkv.chunks(chunk * self.width())
                .enumerate()
                .flat_map(|(index, values)| attend(index * chunk, values, sees))
                .collect()
        };
        // An encoder needs every key in the cache first.
        let causal = pass(None);
        if self.is_encoder {
            pass(Some(self.len))
        } else {
            causal
        }
    }

    fn expected(&self) -> Vec<f64> {
        let qkv = self.qkv();
        let Heads { query, dim, .. } = self.heads;
        let mut out = Vec::new();
        let at = |position: usize, column: usize| {
            qkv[position * self.width() + column..][..dim]
                .iter()
                .map(|&value| f64::from(value))
        };
        for (position, head) in
            (0..self.len).flat_map(|position| (0..query).map(move |head| (position, head)))
        {
            let kv = head / self.heads.queries_per_kv();
            let seen = self
                .window
                .map_or(0, |window| (position + 1).saturating_sub(window))
                ..if self.is_encoder {
                    self.len
                } else {
                    position + 1
                };
            let mut sums = vec![0.0; dim];
            let mut mass = if self.has_sinks {
                (head as f64).exp()
            } else {
                0.0
            };
            let values = if self.is_mla {
                self.heads.key_column(kv)
            } else {
                self.heads.value_column(kv)
            };
            for other in seen {
                let score = at(position, head * dim)
                    .zip(at(other, self.heads.key_column(kv)))
                    .map(|(q, k)| q * k)
                    .sum::<f64>()
                    * f64::from(self.scale());
                let weight = self
                    .soft_cap
                    .map(f64::from)
                    .map_or(score, |cap| cap * (score / cap).tanh())
                    .exp();
                sums.iter_mut()
                    .zip(at(other, values))
                    .for_each(|(sum, value)| *sum += weight * value);
                mass += weight;
            }
            out.extend(sums.iter().map(|sum| sum / mass));
        }
        out
    }
}

proptest! {
    #![proptest_config(cases(60))]

    #[test]
    fn attention_matches_its_definition_and_chunks_change_no_bit(case in case(), chunk in select(vec![1, 2, 7, 33]), threads in 1..5usize) {
        let expected = case.expected();
        for level in Level::available() {
            let whole = case.run(level, 1, MAX_ROWS);
            // The bf16 level rounds the softmax's weights to 8 bits.
            let limit = if level == Level::Avx512Bf16 { 1.0 / 256.0 } else { 1e-4 };
            for (&got, expected) in whole.iter().zip(&expected) {
                prop_assert!((f64::from(got) - expected).abs() < limit, "{level:?}: {got}, expected {expected}");
            }
            prop_assert!(case.run(level, threads, chunk) == whole, "{level:?}");
        }
    }
}
