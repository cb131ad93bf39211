//! What a user asks for: the engine's options and a request's parameters.

mod invalid;
pub mod machine;
mod options;
mod parallel;
mod pooling_params;
mod sampling_params;
mod speculative;

pub use invalid::{Invalid, within};
pub use machine::HostMemory;
pub use options::{Device, GenerationConfig, ImageOptions, Options, Runner, quantization_methods};
pub use parallel::ParallelConfig;
pub use pooling_params::PoolingParams;
pub use sampling_params::{MAX_STOP_BYTES, MAX_STOPS, Params};
pub use speculative::{CHEAP_ROWS, NgramConfig, SpeculativeConfig, SpeculativeMethod};
