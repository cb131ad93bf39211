//! Quantizes, evaluates and times models.

mod bench;
mod compare;
mod data;
pub mod doctor;
mod eval;
mod files;
mod gaps;
mod kernel_bench;
pub mod layerwise;
mod load;
mod quantize;
mod race;

pub use bench::{Latency, Throughput, Workload};
pub use compare::{Compare, Comparison, Subject};
pub use eval::{Eval, EvalReport, Task};
pub use files::{model_files, report_keys};
pub use gaps::{GapBench, Gaps};
pub use kernel_bench::KernelBench;
pub use load::{Client, LATENCIES, Load, LoadReport, Prompts};
pub use quantize::{Calibration, Quantize, QuantizeReport, Recipe, Tuning};
pub use race::{Contender, Heat, Race, RaceReport};

/// Is told what is being done, how much of it is done, and how much there is.
pub type Progress<'a> = &'a dyn Fn(&str, usize, usize);
