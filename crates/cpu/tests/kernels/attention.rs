//! Paged attention, with sliding windows, chunks, ALiBi, sinks, MLA and each type of cache.

use std::sync::Arc;

use ops::{
    Attention, AttentionSpec, BLOCK_TOKENS, Backend, Batch, CacheSpec, Device, Heads, KvCacheDtype,
    KvScales, KvSource, LayerCacheSpec, MAX_HEAD_DIM, Slice,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level};

use crate::{
    MAX_ROWS, assert_close, cases, cpu, dot, download, exact_values, random_values, tensor, widen,
};

pub fn kv_cache_dtypes() -> impl Strategy<Value = KvCacheDtype> {
    use KvCacheDtype::{Auto, Bf16, Fp8, Int8};
    select(vec![Auto, Bf16, Fp8, Int8])
}

/// MLA's caches hold only floats.
pub fn for_mla(dtype: KvCacheDtype) -> KvCacheDtype {
    match dtype {
        KvCacheDtype::Fp8 => dtype,
        _ => KvCacheDtype::Bf16,
    }
}

/// For a cache with scales, positions differ in size, so that a misplaced scale shows.
pub fn qkv_values(len: usize, heads: Heads, dtype: KvCacheDtype, seed: u64) -> Vec<f32> {
    let width = heads.value_column(heads.kv);
    let mut values = exact_values(len * width, seed);
    if matches!(dtype, KvCacheDtype::Auto | KvCacheDtype::Int8) {
        let mut random = fastrand::Rng::with_seed(seed);
        for row in values.chunks_mut(width) {
            for head in row[heads.key_column(0)..].chunks_mut(heads.dim) {
                let factor = 0.5f32.powi(random.i32(0..3));
                head.iter_mut().for_each(|value| *value *= factor);
            }
        }
    }
    values
}

/// Caches of floats hold the tests' values exactly, and those of integers round them.
pub fn tolerance(level: Level, dtype: KvCacheDtype) -> f64 {
    match (dtype, level) {
        (KvCacheDtype::Int8, _) => 1.0 / 32.0,
        // This level rounds the softmax's weights to 8 bits.
        (_, Level::Avx512Bf16) => 1.0 / 256.0,
        // 256 equal weights become integers of about 1024.
        (KvCacheDtype::Auto, _) => 1.0 / 1024.0,
        _ => 1e-4,
    }
}

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: Heads,
    len: usize,
    window: Option<usize>,
    soft_cap: Option<f32>,
    dtype: KvCacheDtype,
    seed: u64,
    is_encoder: bool,
    is_mla: bool,
    has_sinks: bool,
    has_alibi: bool,
    /// Whether `window` is the size of chunked attention's chunks.
    is_chunked: bool,
    v_head_dim: usize,
}

prop_compose! {
    fn case()(
        kv in 1..3usize,
        group in select(vec![1, 2, 3, 7]),
        dim in select(vec![6, 16, 40, 64, 80, 96]),
        len in prop_oneof![2 => 1..100usize, 1 => 250..800usize],
        window in select(vec![None, None, Some(1), Some(31), Some(64), Some(270)]),
        soft_cap in select(vec![None, Some(2.0)]),
        dtype in kv_cache_dtypes(),
        seed: u64,
    ) -> Case {
        let is_encoder = window.is_none() && seed.is_multiple_of(2);
        let is_mla = seed.is_multiple_of(3);
        Case {
            heads: Heads { query: kv * group, kv, dim },
            len,
            window,
            soft_cap,
            dtype: if is_mla { for_mla(dtype) } else { dtype },
            seed,
            is_encoder,
            is_mla,
            has_sinks: seed % 5 < 2,
            has_alibi: !is_encoder && seed % 7 < 3,
            is_chunked: seed % 11 < 4,
            v_head_dim: if seed % 13 < 4 { dim / 2 } else { dim },
        }
    }
}

impl Case {
    fn width(&self) -> usize {
        self.heads.value_column(self.heads.kv)
    }

    fn scale(&self) -> f32 {
        5.0 / (self.heads.dim as f32).sqrt()
    }

    fn qkv(&self) -> Vec<f32> {
        qkv_values(self.len, self.heads, self.dtype, self.seed)
    }

    fn first_visible(&self, position: usize) -> usize {
        match self.window {
            None => 0,
            Some(size) if self.is_chunked => position / size * size,
            Some(size) => (position + 1).saturating_sub(size),
        }
    }

    fn alibi_slope(&self, head: usize) -> Option<f32> {
        self.has_alibi.then(|| 0.5f32.powi(head as i32 + 1))
    }

    fn attention(&self) -> Attention<Cpu> {
        let mut attention = Attention::new(1, self.heads, self.scale());
        attention.soft_cap = self.soft_cap;
        attention.alibi_slopes = (0..self.heads.query)
            .map(|head| self.alibi_slope(head))
            .collect();
        attention.options.chunk_size = self.window.filter(|_| self.is_chunked);
        attention.options.v_head_dim = Some(self.v_head_dim);
        if self.is_mla {
            attention.kv_source = KvSource::Mla;
        } else {
            attention.kv_scales = Some(KvScales {
                k_scale: vec![0.5],
                v_scale: vec![2.0],
            });
        }
        if self.has_sinks {
            attention.sinks = Some((0..self.heads.query).map(|head| head as f32).collect());
        }
        attention
    }

    fn run(&self, inputs: &[f32], level: Level, threads: usize, chunk_size: usize) -> Vec<f32> {
        let cpu = &mut cpu(level, threads);
        let blocks = self.len.div_ceil(BLOCK_TOKENS);
        let layer = LayerCacheSpec::Attention(AttentionSpec {
            heads: self.heads,
            window: self.window,
            is_mla: self.is_mla,
        });
        let cache = &mut cpu
            .alloc_cache(&CacheSpec::whole(&[layer; 2], self.dtype), blocks)
            .unwrap();
        let attention = self.attention();
        let mut table: Vec<u32> = (0..blocks as u32).collect();
        fastrand::Rng::with_seed(self.seed).shuffle(&mut table);
        let mut qkv = tensor(cpu, self.width(), &[]);
        let mut out = tensor(cpu, self.heads.query * self.heads.dim, &[]);
        let mut attend = |start: usize, values: &[f32], bidirectional_len| {
            let len = values.len() / self.width();
            // Blocks that have left the window must not be read.
            let mut table = table.clone();
            table[..self.first_visible(start) / BLOCK_TOKENS].fill(u32::MAX);
            let slice = Slice {
                bidirectional_len,
                ..Slice::causal(start, len, Arc::new(vec![table]))
            };
            let batch = Batch {
                slices: vec![slice],
                ..Batch::default()
            };
            qkv.fill(self.width(), values);
            cpu.rope_and_cache_kv(&attention, &batch, None, &mut qkv, cache);
            cpu.attention(&attention, &batch, &qkv, None, cache, &mut out);
            download(cpu, &out)
        };
        // What an earlier request left in the blocks must not matter, even if it was not a number.
        let garbage = if chunk_size.is_multiple_of(2) {
            f32::NAN
        } else {
            3e38
        };
        for start in (0..blocks * BLOCK_TOKENS).step_by(BLOCK_TOKENS) {
            attend(start, &vec![garbage; BLOCK_TOKENS * self.width()], None);
        }
        let mut pass = |bidirectional_len| {
            let mut out = Vec::new();
            for (index, values) in inputs.chunks(chunk_size * self.width()).enumerate() {
                out.extend(attend(index * chunk_size, values, bidirectional_len));
            }
            out
        };
        // An encoder needs every key in the cache first.
        let causal = pass(None);
        if self.is_encoder {
            pass(Some(self.len))
        } else {
            causal
        }
    }

    fn expected(&self, inputs: &[f32]) -> Vec<f64> {
        let qkv = widen(inputs);
        let mut out = Vec::new();
        for position in 0..self.len {
            for head in 0..self.heads.query {
                out.extend(self.expected_head(&qkv, position, head));
            }
        }
        out
    }

    fn expected_head(&self, qkv: &[f64], position: usize, head: usize) -> Vec<f64> {
        let dim = self.heads.dim;
        let vector =
            |position: usize, column: usize| &qkv[position * self.width() + column..][..dim];
        let kv_head = head / self.heads.queries_per_kv();
        let key_column = self.heads.key_column(kv_head);
        let value_column = if self.is_mla {
            key_column
        } else {
            self.heads.value_column(kv_head)
        };
        let end = if self.is_encoder {
            self.len
        } else {
            position + 1
        };
        let query = vector(position, head * dim);
        let mut sums = vec![0.0; self.v_head_dim];
        let mut row_sum = if self.has_sinks {
            (head as f64).exp()
        } else {
            0.0
        };
        for other in self.first_visible(position)..end {
            let mut score = dot(query, vector(other, key_column)) * f64::from(self.scale());
            if let Some(cap) = self.soft_cap.map(f64::from) {
                score = cap * (score / cap).tanh();
            }
            if let Some(slope) = self.alibi_slope(head) {
                score -= f64::from(slope) * (position - other) as f64;
            }
            let weight = score.exp();
            for (sum, value) in sums.iter_mut().zip(vector(other, value_column)) {
                *sum += weight * value;
            }
            row_sum += weight;
        }
        sums.iter().map(|sum| sum / row_sum).collect()
    }
}

impl Case {
    fn plain(dim: usize, len: usize, dtype: KvCacheDtype) -> Self {
        Self {
            heads: Heads {
                query: 2,
                kv: 1,
                dim,
            },
            len,
            window: None,
            soft_cap: None,
            dtype,
            seed: 1,
            is_encoder: false,
            is_mla: false,
            has_sinks: false,
            has_alibi: false,
            is_chunked: false,
            v_head_dim: dim,
        }
    }
}

#[test]
fn integers_lose_less_than_floats_of_their_size_even_with_outliers() {
    let case = Case::plain(128, 300, KvCacheDtype::Auto);
    for outlier in [1.0, 20.0] {
        let mut qkv = random_values(case.len * case.width(), 1);
        for row in qkv.chunks_mut(case.width()) {
            row[case.heads.key_column(0) + 77] += outlier;
            row[case.heads.value_column(0) + 5] *= outlier;
        }
        let expected = case.expected(&qkv);
        for level in Level::available() {
            let error = |dtype| {
                let out = widen(&Case { dtype, ..case }.run(&qkv, level, 1, MAX_ROWS));
                let squares = out.iter().zip(&expected).map(|(a, b)| (a - b).powi(2));
                squares.sum::<f64>().sqrt()
            };
            assert!(
                error(KvCacheDtype::Auto) <= error(KvCacheDtype::Bf16),
                "{level:?}"
            );
            assert!(
                error(KvCacheDtype::Int8) < error(KvCacheDtype::Fp8),
                "{level:?}"
            );
        }
    }
}

/// Every query and key is the same, so scores are the largest that their norms allow, and every
/// weight is the largest too.
#[test]
fn integer_sums_do_not_overflow() {
    for dtype in [KvCacheDtype::Auto, KvCacheDtype::Int8] {
        for dim in [16, MAX_HEAD_DIM] {
            let case = Case::plain(dim, 260, dtype);
            let mut qkv = vec![-255.0 / 256.0; case.len * case.width()];
            // A score that wrapped around would lose to this position's.
            qkv[case.heads.key_column(0)..case.width()].fill(0.0);
            let expected = case.expected(&qkv);
            for level in Level::available() {
                let out = case.run(&qkv, level, 1, MAX_ROWS);
                assert_close(level, &out, &expected, tolerance(level, dtype));
            }
        }
    }
}

#[test]
fn a_number_that_is_not_finite_shows_in_its_own_token_only() {
    for dtype in [KvCacheDtype::Auto, KvCacheDtype::Int8] {
        let case = Case::plain(16, 3, dtype);
        for level in Level::available() {
            let mut qkv = case.qkv();
            qkv[case.width() + case.heads.value_column(0)] = f32::INFINITY;
            let out = case.run(&qkv, level, 1, MAX_ROWS);
            let is_nan = out.chunks(2 * 16).map(|token| token[0].is_nan());
            assert_eq!(Vec::from_iter(is_nan), [false, true, false], "{level:?}");
        }
    }
}

proptest! {
    #![proptest_config(cases(100))]

    #[test]
    fn attention_matches_its_definition_and_chunks_change_no_bit(
        case in case(), chunk_size in select(vec![1, 2, 7, 33]), threads in 1..5usize,
    ) {
        let qkv = case.qkv();
        let expected = case.expected(&qkv);
        for level in Level::available() {
            let whole = case.run(&qkv, level, 1, MAX_ROWS);
            assert_close(level, &whole, &expected, tolerance(level, case.dtype));
            prop_assert!(case.run(&qkv, level, threads, chunk_size) == whole, "{level:?}");
        }
    }
}
