//! The CUDA back end. It loads NVIDIA's libraries at run time and compiles its kernels with NVRTC,
//! so one binary runs with or without them.

mod attention;
mod backend;
mod bench;
mod check;
mod delta;
mod experts;
mod ffi;
mod gpu;
mod graphs;
mod jobs;
mod kernels;
mod layout;
mod linear;
mod memory;
mod offload;
mod project;
mod queue;
mod sample;
mod team;

pub use backend::{Cuda, Settings, Sizes};
pub use bench::{Timing, time_kernels};
pub use check::{Verdict, check_gpu, usual_programs};
pub use gpu::{Gpu, Library};
pub use graphs::GRAPH_BYTES;
pub use kernels::{KernelCache, Program};
pub use memory::{GpuFootprint, MOST_ROWS};
pub use team::Member;
