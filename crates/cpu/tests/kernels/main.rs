//! Every kernel, at every level that this CPU runs, against plain `f64` arithmetic.

mod attention;
mod projection;
mod sampling;

use ops::Device;
use proptest::test_runner::{Config, RngSeed};
use tokenmill_cpu::{Arena, Cpu, Level, Settings};

const MAX_ROWS: usize = 512;

fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..Config::default()
    }
}

fn cpu(level: Level, threads: usize) -> Cpu {
    Cpu::new(
        Settings {
            level,
            threads,
            shared: None,
        },
        Arena::new(64 << 20).unwrap(),
    )
    .unwrap()
}

fn tensor(cpu: &mut Cpu, columns: usize, values: &[f32]) -> <Cpu as Device>::Tensor {
    let mut tensor = cpu.alloc_tensor(MAX_ROWS, columns).unwrap();
    tensor.fill(columns, values);
    tensor
}

fn random_values(count: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}
