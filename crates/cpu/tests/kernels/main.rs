//! Every kernel, at every level that this CPU runs, against plain `f64` arithmetic.

mod attention;
mod gemm;
mod moe;
mod recurrent;
mod rowwise;
mod sampling;

use ops::{Device, Norm, NormKind};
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
