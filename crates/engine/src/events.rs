//! The events that the engine reports for metrics.

use std::sync::Arc;
use std::time::Duration;

use crate::output::Finish;

/// It runs on the engine's threads, so it must not block. It is dropped when the engine stops.
pub type Observer = Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Debug)]
pub enum Event<'a> {
    Step {
        tokens: usize,
    },
    /// A sequence is in its first step.
    Started {
        prompt_tokens: usize,
        /// Those that the prefix cache had, in memory or on disk.
        cached_tokens: usize,
        /// Those that came from disk.
        restored_tokens: usize,
    },
    /// Gives the time to first token (TTFT).
    FirstToken {
        since_arrival: Duration,
        prompt_tokens: usize,
        cached_tokens: usize,
    },
    /// Gives the inter-token latency (ITL).
    NextToken {
        gap: Duration,
    },
    /// One request's draft was verified.
    Draft {
        tokens: usize,
        accepted: usize,
    },
    Finished {
        /// Absent if it was aborted.
        finish: Option<&'a Finish>,
        prompt_tokens: usize,
        generated_tokens: usize,
        max_tokens: usize,
        /// From its arrival to its first step.
        queued: Duration,
        /// From its first step to its first token.
        prefill: Duration,
        /// From its first token to its last.
        decode: Duration,
    },
}
