//! Benchmarks of the engine and of its kernels.

mod bench;
mod gaps;
mod kernels;
mod race;

pub use bench::{Latency, Throughput, Workload};
pub use gaps::{GapBench, Gaps};
pub use kernels::{KernelBench, KernelReport};
pub use race::{Contender, Heat, Race, RaceReport};
