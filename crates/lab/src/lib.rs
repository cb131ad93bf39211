//! Benchmarks of the whole engine.

mod bench;

pub use bench::{Latency, Throughput, Workload};
