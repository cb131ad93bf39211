//! Ranks that are threads.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use ops::{Error, Rank, Result};

use crate::{Channel, Transport};

/// By sender and channel.
pub type Inbox = HashMap<(usize, Channel), VecDeque<Vec<u8>>>;

struct Mailboxes {
    inboxes: Vec<(Mutex<Inbox>, Condvar)>,
    failure: OnceLock<Error>,
}

struct Local(Rank, Arc<Mailboxes>);

/// A transport for each of `count` ranks.
pub fn within_process(count: usize) -> Vec<Arc<dyn Transport>> {
    let mailboxes = Arc::new(Mailboxes {
        inboxes: (0..count).map(|_| Default::default()).collect(),
        failure: OnceLock::new(),
    });
    Rank::all(count)
        .map(|rank| Arc::new(Local(rank, mailboxes.clone())) as _)
        .collect()
}

impl Transport for Local {
    fn rank(&self) -> Rank {
        self.0
    }

    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>) {
        let (inbox, changed) = &self.1.inboxes[to];
        inbox
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry((self.0.index, channel))
            .or_default()
            .push_back(bytes);
        changed.notify_all();
    }

    fn receive_within(
        &self,
        from: usize,
        channel: Channel,
        patience: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let (inbox, changed) = &self.1.inboxes[self.0.index];
        let is_empty = |inbox: &mut Inbox| {
            self.check().is_ok() && inbox.entry((from, channel)).or_default().is_empty()
        };
        let waited = changed.wait_timeout_while(
            inbox.lock().unwrap_or_else(PoisonError::into_inner),
            patience,
            is_empty,
        );
        self.check().map(|()| {
            waited
                .unwrap_or_else(PoisonError::into_inner)
                .0
                .entry((from, channel))
                .or_default()
                .pop_front()
        })
    }

    fn fail(&self, error: Error) -> Error {
        let first = self.1.failure.get_or_init(|| error).clone();
        for (inbox, changed) in &self.1.inboxes {
            // Under the lock, so that no rank is between its check and its wait.
            let _held = inbox.lock();
            changed.notify_all();
        }
        first
    }

    fn check(&self) -> Result<()> {
        self.1.failure.get().cloned().map_or(Ok(()), Err)
    }
}
