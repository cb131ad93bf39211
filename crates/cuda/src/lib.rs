//! The CUDA back end. It loads NVIDIA's libraries at run time and compiles its kernels with NVRTC,
//! so one binary runs with or without them.

mod attention;
mod backend;
mod bench;
mod check;
mod device;
mod fast_path;
mod ffi;
mod format;
mod gemm;
mod gpu;
mod graphs;
mod indexer;
mod kernels;
mod kv_cache;
mod layout;
mod linear;
mod memory;
mod moe;
mod offload;
mod params;
mod queue;
mod recurrent;
mod rope;
mod sample;
mod slot;
mod tensor_parallel;

pub use bench::{Timing, time_kernels};
pub use check::{CheckResult, check_gpu, representative_programs};
pub use device::{Cuda, PlannedSizes, Settings};
pub use gpu::{Gpu, Library};
pub use graphs::GRAPH_BYTES;
pub use kernels::{KernelCache, Program};
pub use memory::{GpuFootprint, MAX_ROWS};
pub use slot::WeightSlot;
pub use tensor_parallel::TensorParallelRank;
