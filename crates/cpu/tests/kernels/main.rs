//! Every kernel, at every level that this CPU runs, against plain `f64` arithmetic.

mod attention;
mod gemm;
mod moe;
mod ngram;
mod recurrent;
mod rowwise;
mod sampling;
mod sequence;
mod sparse;
mod streams;

use ops::{Device, Norm, NormKind, Rope, RopeScaling, RopeStyle};
use proptest::test_runner::{Config, RngSeed};
use tokenmill_cpu::{Arena, Cpu, CpuSettings, Level, Peers};

const MAX_ROWS: usize = 512;

type Tensor = <Cpu as Device>::Tensor;
type Linear = <Cpu as Device>::Linear;

fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn cpu(level: Level, threads: usize) -> Cpu {
    cpu_with_peers(level, threads, None)
}

fn cpu_with_peers(level: Level, threads: usize, peers: Option<Peers>) -> Cpu {
    let settings = CpuSettings {
        level,
        threads,
        peers,
    };
    Cpu::new(settings, Arena::new(64 << 20).unwrap()).unwrap()
}

fn tensor(cpu: &mut Cpu, columns: usize, values: &[f32]) -> Tensor {
    let mut tensor = cpu.alloc_tensor(MAX_ROWS, columns).unwrap();
    tensor.fill(columns, values);
    tensor
}

fn download(cpu: &mut Cpu, tensor: &Tensor) -> Vec<f32> {
    let mut values = Vec::new();
    ops::Backend::download(cpu, tensor, &mut values);
    values
}

/// Uniform in `[-1, 1)`.
fn random_values(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

/// Multiples of 1/8, which every type of cache holds exactly.
fn exact_values(count: usize, seed: u64) -> Vec<f32> {
    let values = random_values(count, seed).into_iter();
    values.map(|value| (value * 8.0).round() / 8.0).collect()
}

fn random_norm(kind: NormKind, len: usize, seed: u64) -> Norm<Cpu> {
    Norm {
        kind,
        epsilon: 0.01,
        weight: random_values(len, seed),
        bias: (kind == NormKind::Layer).then(|| random_values(len, !seed)),
    }
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

fn softplus(x: f64) -> f64 {
    x.exp().ln_1p()
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|logit| logit.exp() / sum).collect()
}

/// From the largest. Ties go to the lowest index.
fn top_k(scores: &[f64], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].partial_cmp(&scores[a]).unwrap());
    order.truncate(k);
    order
}

/// Rotates a head to `position`, with the frequencies of [`rope`].
fn reference_rope(head: &mut [f64], pairs: usize, style: RopeStyle, position: f64) {
    for (pair, inv_freq) in rope(pairs).inv_freq.into_iter().enumerate() {
        let last = head.len() - 2 * (pairs - pair);
        let (i, j) = match style {
            RopeStyle::Neox => (pair, pairs + pair),
            RopeStyle::TrailingInterleaved => (last, last + 1),
        };
        let (sin, cos) = (position * f64::from(inv_freq)).sin_cos();
        (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[j] * cos + head[i] * sin);
    }
}

/// Its frequencies are powers of two, so its angles are exact.
fn rope(pairs: usize) -> Rope {
    Rope {
        inv_freq: (0..pairs).map(|pair| 0.5f32.powi(pair as i32)).collect(),
        axes: Vec::new(),
        attention_factor: 1.0,
        scaling: RopeScaling::Fixed,
    }
}

fn reference_norm(norm: &Norm<Cpu>, x: &[f64]) -> Vec<f64> {
    let len = x.len() as f64;
    let mean = if norm.kind == NormKind::Layer {
        x.iter().sum::<f64>() / len
    } else {
        0.0
    };
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / len;
    let deviation = (variance + f64::from(norm.epsilon)).sqrt();
    let weight_offset = if norm.kind == NormKind::GemmaRms {
        1.0
    } else {
        0.0
    };
    let mut normed = Vec::new();
    for (index, x) in x.iter().enumerate() {
        let weight = f64::from(norm.weight[index]) + weight_offset;
        let bias = norm
            .bias
            .as_ref()
            .map_or(0.0, |bias| f64::from(bias[index]));
        normed.push((x - mean) / deviation * weight + bias);
    }
    normed
}

#[track_caller]
fn assert_close(level: Level, got: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    for (index, (&got, expected)) in got.iter().zip(expected).enumerate() {
        let error = (f64::from(got) - expected).abs();
        assert!(
            error < tolerance,
            "{level:?}, value {index}: {got}, expected {expected}"
        );
    }
}
