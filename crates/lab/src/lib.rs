//! Benchmarks of the engine and of its kernels.

mod bench;
mod gaps;
mod kernels;

pub use bench::{Latency, Throughput, Workload};
pub use gaps::{GapBench, Gaps};
pub use kernels::{KernelBench, KernelReport};
