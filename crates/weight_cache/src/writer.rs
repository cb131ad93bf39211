//! Writes an entry while the model already runs.

use std::thread::JoinHandle;

use cpu::Arena;

use crate::Slot;

/// Dropping it waits for the entry, so that a short run leaves one too.
pub struct Writer(Option<JoinHandle<()>>);

impl Slot {
    pub fn store_in_background(self, weights: Arena) -> Writer {
        let store = move || {
            // Only Linux gives each thread a priority of its own.
            #[cfg(target_os = "linux")]
            rustix::process::setpriority_process(None, 19).ok();
            self.store(weights.bytes());
        };
        let builder = std::thread::Builder::new().name("cache-writer".into());
        Writer(builder.spawn(store).ok())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            _ = thread.join();
        }
    }
}
