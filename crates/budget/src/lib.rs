//! Input pays for itself: the memory and CPU time that each request may take.
//!
//! All requests draw on one [`MemoryPool`], which the plan sizes. Each has a [`Budget`], which is
//! charged before memory is allocated, and which costly work checks as it goes.

mod allocator;
mod cpu;
mod pool;
mod request;
mod share;

pub use allocator::trim;
pub use cpu::{CpuMeter, Priority, thread_cpu_time};
pub use pool::{MemoryPool, SetAside};
pub use request::{Budget, CancelOnDrop, Lease, Shortage};
pub use share::CpuShare;
