//! The messages that an engine core's thread receives.

use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use scheduler::RequestId;
use text::MaskUpdate;

use crate::events::Observer;
use crate::output::OutputSink;
use crate::request::Request;

pub enum Command {
    /// One call's requests for this replica.
    Add(Vec<EngineCoreRequest>),
    /// All the ids of one call.
    Abort(Range<RequestId>),
    /// A structured output's next token mask, from its grammar's worker.
    Mask(RequestId, MaskUpdate),
    Observe(Observer),
    /// A read or a write of `--kv-cache-dir` has ended. It only wakes the thread.
    DiskReady,
    /// The sender is dropped once the prefixes are on disk.
    FlushPrefixes(mpsc::Sender<()>),
    /// Replies whether it has succeeded.
    ResetPrefixCache(ResetScope, mpsc::Sender<bool>),
    Stop,
}

/// What a reset covers besides the unused prefixes in memory.
#[derive(Clone, Copy)]
pub struct ResetScope {
    pub running_requests: bool,
    pub external: bool,
}

pub struct EngineCoreRequest {
    pub id: RequestId,
    pub request: Request,
    pub route: OutputRoute,
}

/// Where a request came from, and where its outputs go.
pub struct OutputRoute {
    /// The request's index in its call.
    pub index: usize,
    pub sink: OutputSink,
    pub arrival: Instant,
    pub load: LoadToken,
}

/// Each of a replica's unfinished requests holds a clone, so their count is its load.
pub type LoadToken = Arc<()>;

#[derive(Clone)]
pub struct CommandSender(mpsc::Sender<Command>);

impl CommandSender {
    pub fn channel() -> (Self, mpsc::Receiver<Command>) {
        let (sender, receiver) = mpsc::channel();
        (Self(sender), receiver)
    }

    /// If the thread has ended, the command is dropped. Callers learn of that as their sinks drop.
    pub fn send(&self, command: Command) {
        _ = self.0.send(command);
    }
}
