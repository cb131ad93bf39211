//! The queue of waiting requests: by priority, and round robin between groups of equal priority.
//!
//! A group is the requests of one call. It is one entry, which starts one request and then goes to
//! the back, so that a large call does not hold up later ones. A request costs little memory until
//! it starts.

use std::collections::VecDeque;
use std::ops::Range;

use crate::request::{RequestId, SchedulerRequest};

/// The id of a group's first request.
pub type GroupId = RequestId;

pub struct WaitingQueue<T> {
    entries: VecDeque<QueueEntry<T>>,
    num_requests: usize,
}

struct QueueEntry<T> {
    priority: i64,
    waiter: Waiter<T>,
}

pub enum Waiter<T> {
    /// A request that was preempted, or that could not be admitted when it started.
    Started(RequestId),
    Group(RequestGroup<T>),
}

/// Requests that have not started. It is never empty while it is queued.
pub struct RequestGroup<T> {
    pub id: GroupId,
    pub priority: i64,
    pub requests: VecDeque<SchedulerRequest<T>>,
}

/// A request that has just left its group.
pub struct StartedRequest<T> {
    pub request: SchedulerRequest<T>,
    pub group: GroupId,
    pub priority: i64,
}

impl<T> Waiter<T> {
    fn num_requests(&self) -> usize {
        match self {
            Self::Started(_) => 1,
            Self::Group(group) => group.requests.len(),
        }
    }
}

impl<T> WaitingQueue<T> {
    pub fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            num_requests: 0,
        }
    }

    pub fn num_requests(&self) -> usize {
        self.num_requests
    }

    pub fn get(&self, index: usize) -> Option<&Waiter<T>> {
        self.entries.get(index).map(|entry| &entry.waiter)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Waiter<T>> {
        self.entries.iter().map(|entry| &entry.waiter)
    }

    /// Queues a group behind all entries of its priority.
    pub fn push_group(&mut self, group: RequestGroup<T>) {
        if group.requests.is_empty() {
            return;
        }
        let priority = group.priority;
        let index = self
            .entries
            .partition_point(|entry| entry.priority <= priority);
        self.insert(index, priority, Waiter::Group(group));
    }

    /// Queues a request ahead of all entries of its priority.
    pub fn push_preempted(&mut self, id: RequestId, priority: i64) {
        let index = self
            .entries
            .partition_point(|entry| entry.priority < priority);
        self.insert(index, priority, Waiter::Started(id));
    }

    /// Takes the next request of the group at `index`. That request keeps the position, as
    /// [`Waiter::Started`], and the rest of the group goes to the back.
    pub fn start_next(&mut self, index: usize) -> Option<StartedRequest<T>> {
        let entry = self.entries.get_mut(index)?;
        let Waiter::Group(group) = &mut entry.waiter else {
            return None;
        };
        let request = group.requests.pop_front()?;
        let rest = RequestGroup {
            id: group.id,
            priority: group.priority,
            requests: std::mem::take(&mut group.requests),
        };
        entry.waiter = Waiter::Started(request.id);
        self.num_requests -= rest.requests.len();
        let started = StartedRequest {
            request,
            group: rest.id,
            priority: rest.priority,
        };
        self.push_group(rest);
        Some(started)
    }

    pub fn remove(&mut self, index: usize) {
        if let Some(entry) = self.entries.remove(index) {
            self.num_requests -= entry.waiter.num_requests();
        }
    }

    pub fn remove_started(&mut self, id: RequestId) {
        self.remove_where(|waiter| matches!(waiter, Waiter::Started(other) if *other == id));
    }

    pub fn remove_groups(&mut self, ids: &Range<RequestId>) {
        self.remove_where(
            |waiter| matches!(waiter, Waiter::Group(group) if ids.contains(&group.id)),
        );
    }

    fn remove_where(&mut self, is_removed: impl Fn(&Waiter<T>) -> bool) {
        self.entries.retain(|entry| !is_removed(&entry.waiter));
        self.num_requests = self.iter().map(Waiter::num_requests).sum();
    }

    fn insert(&mut self, index: usize, priority: i64, waiter: Waiter<T>) {
        self.num_requests += waiter.num_requests();
        self.entries.insert(index, QueueEntry { priority, waiter });
    }
}
