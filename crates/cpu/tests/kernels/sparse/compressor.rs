//! Entries are read back through attention: a query of zeros weighs two keys alike, which are its
//! own token's zeros and the latest entry.

use std::sync::Arc;

use ops::{
    Attention, AttentionSpec, Backend, Compressor, Heads, KeyPooling, KvCacheDtype, KvSource,
    LayerCacheSpec, NormKind, RopeStyle, Selection,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level};

use super::{ATTENTION_LAYER, ENTRY_LAYER, WINDOW_LAYER, chunk_sizes, dims, entry_layer, rows};
use crate::sequence::{Sequence, window_layer};
use crate::{
    MAX_ROWS, assert_close, cases, cpu, dot, download, random_norm, random_values, reference_norm,
    reference_rope, rope, softmax, tensor, widen,
};

const ROTATED_PAIRS: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pooling {
    Mean,
    Softmax,
    Overlapping,
}

#[derive(Clone, Copy, Debug)]
struct Case {
    len: usize,
    dim: usize,
    run_len: usize,
    pooling: Pooling,
    has_norm: bool,
    rope_style: Option<RopeStyle>,
    seed: u64,
}

prop_compose! {
    fn case()(
        len in 100..200usize,
        dim in dims(),
        run_len in select(vec![1, 3, 4, 32, 48]),
        pooling in select(vec![Pooling::Mean, Pooling::Softmax, Pooling::Overlapping]),
        has_norm: bool,
        rope_style in select(vec![
            None, Some(RopeStyle::Neox), Some(RopeStyle::TrailingInterleaved),
        ]),
        seed: u64,
    ) -> Case {
        Case { len, dim, run_len, pooling, has_norm, rope_style, seed }
    }
}

impl Case {
    fn width(&self) -> usize {
        match self.pooling {
            Pooling::Mean => self.dim,
            Pooling::Softmax => 2 * self.dim,
            Pooling::Overlapping => 4 * self.dim,
        }
    }

    fn inputs(&self) -> Vec<f32> {
        random_values(self.len * self.width(), self.seed)
    }

    fn position_bias(&self) -> Vec<f32> {
        random_values(self.run_len * self.width() / 2, self.seed ^ 1)
    }

    fn compressor(&self) -> Compressor<Cpu> {
        Compressor {
            cache_layer: ENTRY_LAYER,
            pooling: Some(KeyPooling {
                window_layer: WINDOW_LAYER,
                position_bias: (self.pooling != Pooling::Mean).then(|| self.position_bias()),
                overlaps: self.pooling == Pooling::Overlapping,
            }),
            norm: self
                .has_norm
                .then(|| random_norm(NormKind::Rms, self.dim, self.seed ^ 2)),
            rope: self.rope_style.map(|_| Arc::new(rope(ROTATED_PAIRS))),
            rope_style: self.rope_style.unwrap_or_default(),
        }
    }

    fn run(&self, level: Level, threads: usize, chunk_size: usize) -> Vec<f32> {
        let Self { dim, run_len, .. } = *self;
        let heads = Heads {
            query: 1,
            kv: 1,
            dim,
        };
        let runs = if self.pooling == Pooling::Overlapping {
            2
        } else {
            1
        };
        let layers = [
            window_layer(self.width(), runs * run_len),
            entry_layer(dim, run_len),
            LayerCacheSpec::Attention(AttentionSpec {
                heads,
                window: Some(1),
                is_mla: true,
            }),
        ];
        let mut attention = Attention::new(ATTENTION_LAYER, heads, 1.0);
        attention.kv_source = KvSource::Mla;
        attention.compressed_layer = Some(ENTRY_LAYER);
        attention.options.selection = Some(Selection {
            groups: 1,
            len: 1,
            block_size: run_len,
        });
        let compressor = self.compressor();
        let inputs = self.inputs();
        let latest: Vec<f32> = (1..=self.len)
            .map(|end| (end / run_len) as f32 - 1.0)
            .collect();

        let cpu = &mut cpu(level, threads);
        let mut sequence = Sequence::new(cpu, &layers, KvCacheDtype::Bf16, self.len);
        let mut out = tensor(cpu, dim, &[]);
        let mut halves = Vec::new();
        for (positions, batch) in sequence.chunks(chunk_size) {
            let cache = &mut sequence.cache;
            let x = rows(cpu, &inputs, self.width(), &positions);
            let selection = rows(cpu, &latest, 1, &positions);
            let mut qkv = tensor(cpu, 2 * dim, &vec![0.0; positions.len() * 2 * dim]);
            cpu.compress(&compressor, &batch, &x, cache);
            cpu.rope_and_cache_kv(&attention, &batch, None, &mut qkv, cache);
            cpu.attention(&attention, &batch, &qkv, Some(&selection), cache, &mut out);
            halves.extend(download(cpu, &out));
        }
        let last_rows = halves.chunks(dim).skip(run_len - 1).step_by(run_len);
        last_rows.flatten().map(|half| 2.0 * half).collect()
    }

    /// One column of the entry whose run begins at `start`.
    fn pool(&self, inputs: &[f64], bias: &[f64], start: usize, column: usize) -> f64 {
        let Self { dim, run_len, .. } = *self;
        let run = |start: usize, column: usize| {
            (start..start + run_len).map(move |position| (position, column))
        };
        let overlaps = self.pooling == Pooling::Overlapping;
        let mut places = Vec::from_iter(run(start, if overlaps { dim + column } else { column }));
        if overlaps && start > 0 {
            places.extend(run(start - run_len, column));
        }
        let half = self.width() / 2;
        let mut values = Vec::new();
        let mut logits = Vec::new();
        for (position, column) in places {
            let row = &inputs[position * self.width()..];
            values.push(row[column]);
            logits.push(match self.pooling {
                Pooling::Mean => 0.0,
                _ => row[half + column] + bias[position % run_len * half + column],
            });
        }
        dot(&softmax(&logits), &values)
    }

    fn expected(&self) -> Vec<f64> {
        let inputs = widen(&self.inputs());
        let bias = widen(&self.position_bias());
        let norm = self.compressor().norm;
        let mut entries = Vec::new();
        for start in (0..=self.len - self.run_len).step_by(self.run_len) {
            let mut entry: Vec<f64> = (0..self.dim)
                .map(|column| self.pool(&inputs, &bias, start, column))
                .collect();
            if let Some(norm) = &norm {
                entry = reference_norm(norm, &entry);
            }
            if let Some(style) = self.rope_style {
                reference_rope(&mut entry, ROTATED_PAIRS, style, start as f64);
            }
            entries.extend(entry);
        }
        entries
    }
}

proptest! {
    #![proptest_config(cases(30))]

    #[test]
    fn entries_match_their_definition_and_chunks_change_no_bit(
        case in case(), chunk_size in chunk_sizes(), threads in 1..5usize,
    ) {
        let expected = case.expected();
        let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        for level in Level::available() {
            let whole = case.run(level, 1, MAX_ROWS);
            // An entry is rounded to float16, and then to bfloat16 as a key.
            assert_close(level, &whole, &expected, (1.0 / 2048.0 + 1.0 / 256.0) * largest);
            prop_assert!(case.run(level, threads, chunk_size) == whole, "{level:?}");
        }
    }
}
