//! The benchmarks behind `tokenmill bench`.

pub mod gaps;
pub mod kernels;
pub mod offline;
pub mod race;
pub mod scaling;
pub mod serve;
mod stats;
pub mod workload;
