//! The transport between ranks that are threads of one process.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

use ops::{Error, Rank, Result};

use crate::{Channel, Transport};

/// Unread messages, by sender and channel.
pub type Inbox = HashMap<(usize, Channel), VecDeque<Vec<u8>>>;

#[derive(Default)]
struct Mailbox {
    inbox: Mutex<Inbox>,
    changed: Condvar,
}

impl Mailbox {
    fn lock(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Mailboxes {
    by_rank: Vec<Mailbox>,
    failure: OnceLock<Error>,
}

struct LocalTransport {
    rank: Rank,
    mailboxes: Arc<Mailboxes>,
}

/// A transport for each of `world_size` ranks.
pub fn local_transports(world_size: usize) -> Vec<Arc<dyn Transport>> {
    let mailboxes = Arc::new(Mailboxes {
        by_rank: (0..world_size).map(|_| Mailbox::default()).collect(),
        failure: OnceLock::new(),
    });
    Rank::all(world_size)
        .map(|rank| {
            Arc::new(LocalTransport {
                rank,
                mailboxes: mailboxes.clone(),
            }) as _
        })
        .collect()
}

impl Transport for LocalTransport {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>) {
        let mailbox = &self.mailboxes.by_rank[to];
        let key = (self.rank.index, channel);
        mailbox.lock().entry(key).or_default().push_back(bytes);
        mailbox.changed.notify_all();
    }

    fn receive_timeout(
        &self,
        from: usize,
        channel: Channel,
        timeout: Duration,
    ) -> Result<Option<Vec<u8>>> {
        let mailbox = &self.mailboxes.by_rank[self.rank.index];
        let key = (from, channel);
        let must_wait =
            |inbox: &mut Inbox| self.check().is_ok() && inbox.entry(key).or_default().is_empty();
        let (mut inbox, _) = mailbox
            .changed
            .wait_timeout_while(mailbox.lock(), timeout, must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        self.check()?;
        Ok(inbox.entry(key).or_default().pop_front())
    }

    fn fail(&self, error: Error) -> Error {
        let first = self.mailboxes.failure.get_or_init(|| error).clone();
        for mailbox in &self.mailboxes.by_rank {
            // Under the lock, so that no rank is between its check and its wait.
            let _guard = mailbox.lock();
            mailbox.changed.notify_all();
        }
        first
    }

    fn check(&self) -> Result<()> {
        self.mailboxes.failure.get().cloned().map_or(Ok(()), Err)
    }
}
