//! The CUDA back end. It loads NVIDIA's libraries at run time and compiles its kernels with NVRTC, so one binary runs with
//! or without them.

mod attention;
mod backend;
mod bench;
mod card;
mod check;
mod delta;
mod experts;
mod ffi;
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
pub use card::{Card, Library};
pub use check::{Verdict, check_card, usual_programs};
pub use graphs::GRAPH_BYTES;
pub use kernels::{KernelCache, Program};
pub use memory::{CardFootprint, MOST_ROWS};
pub use team::Member;
