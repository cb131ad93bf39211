//! Continuous batching (Orca, Yu et al., 2022) over the KV blocks of PagedAttention (Kwon et al.,
//! 2023). The scheduler is pure: no I/O, no clock and no tensors.
//!
//! A request has tokens that are *known* and tokens that are *computed*, and a step closes that gap
//! within a token budget. Prefill, chunked prefill, decode, prefix caching and preemption all
//! follow from that one rule.
//!
//! Requests run in order of priority and then of admission, and the last is preempted first. So the
//! first always advances, unless it waits for the vision encoder.

mod block_pool;
mod block_table;
mod config;
mod disk_tier;
mod hooks;
mod multimodal;
mod output;
mod prefix_cache;
mod recurrent_state;
mod request;
mod scheduler;
mod sequence;
mod waiting_queue;

pub use block_pool::BlockKey;
pub use config::SchedulerConfig;
pub use disk_tier::DiskWrite;
pub use hooks::SchedulerHooks;
pub use multimodal::{ImageSpan, mrope_position};
pub use output::{NewRequest, ScheduledRequest, SchedulerOutput, Stats};
pub use request::{ActiveAdapter, RequestId, SchedulerRequest};
pub use scheduler::Scheduler;
