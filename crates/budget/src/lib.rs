//! Per-request limits on memory and CPU time.
//!
//! All requests share one [`MemoryPool`], which the plan sizes. Each has a [`Budget`]. It is
//! charged before memory is allocated, and expensive work checks it as it runs.

mod allocator;
mod cpu;
mod cpu_share;
mod pool;
mod request;

pub use allocator::trim;
pub use cpu::{CpuMeter, Priority, thread_cpu_time};
pub use cpu_share::CpuShare;
pub use pool::{MemoryPool, SetAside};
pub use request::{Budget, CancelOnDrop, Lease, Shortage};
