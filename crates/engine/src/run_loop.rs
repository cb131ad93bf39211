//! An engine core's busy loop: it handles all waiting commands, and then runs a step.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use ops::Result;

use crate::command::Command;
use crate::engine_core::EngineCore;

/// Returns on [`Command::Stop`], or when a step fails.
pub fn run_busy_loop(core: &mut EngineCore, commands: &Receiver<Command>) -> Result<()> {
    core.pin_thread();
    // Whether the last step found nothing to do, and no command has come since.
    let mut is_stalled = false;
    loop {
        core.publish_status();
        let command = if core.has_work() {
            commands.recv_timeout(core.step_delay(is_stalled))
        } else {
            core.transfer_blocks(Duration::ZERO)?;
            commands.recv().map_err(RecvTimeoutError::from)
        };
        is_stalled = false;
        match command {
            Ok(Command::Add(requests)) => core.add_requests(requests),
            Ok(Command::Abort(ids)) => core.abort_requests(ids),
            Ok(Command::Mask(id, advance)) => core.resume_with_mask(id, advance),
            Ok(Command::Observe(observer)) => core.observer = observer,
            Ok(Command::DiskReady) => {}
            Ok(Command::FlushPrefixes(_done)) => core.flush_prefixes()?,
            Ok(Command::ResetPrefixCache(scope, reply)) => {
                _ = reply.send(core.reset_prefix_cache(scope)?);
            }
            Ok(Command::Stop) | Err(RecvTimeoutError::Disconnected) => {
                return core.flush_prefixes();
            }
            Err(RecvTimeoutError::Timeout) => is_stalled = !core.step()?,
        }
    }
}
