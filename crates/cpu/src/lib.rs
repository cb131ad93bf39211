//! The CPU back end. Each kernel is written once over [`simd::Simd`] and compiled for every
//! instruction set.

#![allow(unsafe_code, reason = "kernels and mappings")]
#![allow(
    clippy::needless_range_loop,
    reason = "register tiles are indexed by constants, so that they unroll"
)]

mod affinity;
mod arena;
mod attention;
mod backend;
mod blocks;
mod cache;
mod ceilings;
mod experts;
mod footprint;
mod input;
mod layout;
mod level;
mod memory;
mod packed;
mod panel;
mod peers;
mod pool;
mod project;
mod recurrent;
mod rowwise;
mod sample;
mod simd;
mod tile;
mod workers;

pub use affinity::{numa_nodes, pin_thread};
pub use arena::Arena;
pub use backend::{Cpu, Settings, Watcher};
pub use ceilings::{Ceilings, Probe};
pub use footprint::CpuFootprint;
pub use level::Level;
pub use peers::{Peers, Tables};
