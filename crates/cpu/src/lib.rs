//! The CPU back end. Each kernel is written once over [`simd::Simd`] and compiled for every
//! instruction set.

#![allow(unsafe_code, reason = "kernels and mappings")]
#![allow(
    clippy::needless_range_loop,
    reason = "register tiles are indexed by constants, so that they unroll"
)]

mod activation;
mod affinity;
mod all_gather;
mod attention;
mod backend;
mod cache;
mod disjoint;
mod footprint;
mod gemm;
#[cfg_attr(not(target_os = "linux"), path = "no_lease.rs")]
mod lease;
mod level;
mod mapping;
mod ngram;
mod pool;
mod recurrent;
mod roofline;
mod routing;
mod rowwise;
mod rowwise_ops;
mod sampler;
mod scalar;
mod simd;
mod sparse;
mod streams;
mod tensor;
mod topology;
pub mod trace;
mod weights;
mod workers;

pub use affinity::{has_memory_policy, interleave_memory, pin_thread};
pub use all_gather::{AllGatherBuffers, Peers};
pub use backend::{Cpu, CpuSettings, ForwardHook};
pub use footprint::CpuFootprint;
pub use level::Level;
pub use roofline::{Probe, Roofline};
pub use topology::{NumaNode, Topology};
pub use weights::Arena;
