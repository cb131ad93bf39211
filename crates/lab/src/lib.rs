//! Quantization, evaluation and benchmarks.

mod bench;
mod compare;
mod data;
pub mod doctor;
mod eval;
mod files;
pub mod layerwise;
mod quantize;

pub use bench::gaps::{GapBench, GapReport};
pub use bench::kernels::{KernelBench, KernelReport};
pub use bench::offline::{LatencyReport, ThroughputReport};
pub use bench::race::{Race, RaceReport, RaceWorkload, ServerCommand};
pub use bench::scaling::{ScalingBench, ScalingReport};
pub use bench::serve::{
    Api, Arrivals, BenchClient, Dataset, DatasetFile, GoodputSlo, LatencyMetric, PromptPattern,
    RequestRate, ServeBench, ServeMetrics, ServeReport, SyntheticDataset,
};
pub use bench::workload::{BatchShape, Workload};
pub use compare::{Candidate, Compare, Comparison};
pub use eval::{Eval, EvalReport, EvalResults, Task};
pub use files::{model_files, report_keys};
pub use quantize::{Calibration, Quantize, QuantizeReport, Recipe, Tuning};

/// A progress callback. Its arguments are the step's name, the work done, and the total work.
pub type Progress<'a> = &'a dyn Fn(&str, usize, usize);
