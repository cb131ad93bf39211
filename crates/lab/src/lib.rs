//! Benchmarks of the engine and of its kernels.

mod bench;
mod kernels;

pub use bench::{Latency, Throughput, Workload};
pub use kernels::{KernelBench, KernelReport};
