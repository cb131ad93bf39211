//! What the engine tells an observer, for metrics.

use std::time::Duration;

use crate::Finish;

/// It runs on the engine's threads, so it must not block. It is dropped when the engine stops.
pub type Observer = std::sync::Arc<dyn Fn(Event) + Send + Sync>;

#[derive(Debug)]
pub enum Event<'a> {
    Step {
        tokens: usize,
    },
    /// A sequence has read its prompt and drawn a token.
    FirstToken {
        since_arrival: Duration,
        prompt_tokens: usize,
        cached_tokens: usize,
    },
    NextToken {
        gap: Duration,
    },
    Finished {
        /// Absent if it was aborted.
        finish: Option<&'a Finish>,
        prompt_tokens: usize,
        generated_tokens: usize,
        max_tokens: usize,
        /// From its arrival to its first step, from there to its first token, and from there to its
        /// last.
        queued: Duration,
        prefill: Duration,
        decode: Duration,
    },
}
