//! One replica's slots for adapters, and the calls that wait for one.
//!
//! A call goes to the scheduler only once its adapter is in a slot, and holds that slot until it
//! ends. Each adapter that waits claims a slot, which then takes no new calls. So adapters take
//! turns, and all calls that have waited for one run together.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use executor::Executor;
use ops::Result;
use scheduler::{ActiveAdapter, RequestId};

use super::{Location, LoraAdapter};
use crate::command::EngineCoreRequest;

/// Each request that uses a slot holds a clone.
pub type SlotToken = Arc<()>;

/// Requests of one call that have the same adapter, or none.
type Call = Vec<EngineCoreRequest>;

/// A call that can go to the scheduler.
pub struct ReadyCall {
    pub requests: Call,
    pub adapter: Option<ActiveAdapter>,
    pub slot: Option<SlotToken>,
}

pub struct LoraSlots {
    slots: Vec<Slot>,
    /// The index by which a batch names the first slot.
    first_index: usize,
    /// Those that have not claimed a slot, in order of arrival.
    unclaimed: VecDeque<WaitingAdapter>,
    ready: Vec<ReadyCall>,
    /// Counts the calls that have been given a slot.
    clock: u64,
}

#[derive(Default)]
struct Slot {
    /// The hash of the adapter that it holds in full.
    content: Option<[u8; 32]>,
    users: SlotToken,
    last_used: u64,
    /// It is loaded once the slot has no users.
    next: Option<WaitingAdapter>,
}

struct WaitingAdapter {
    adapter: Arc<LoraAdapter>,
    calls: Vec<Call>,
    num_loaded_layers: usize,
}

impl Slot {
    fn num_users(&self) -> usize {
        Arc::strong_count(&self.users) - 1
    }

    fn can_load(&self) -> bool {
        self.next.is_some() && self.num_users() == 0
    }
}

fn adapter_of(request: &EngineCoreRequest) -> Option<&Arc<LoraAdapter>> {
    request.request.params.adapter.as_ref()
}

impl LoraSlots {
    pub fn new(count: usize, first_index: usize) -> Self {
        Self {
            slots: (0..count).map(|_| Slot::default()).collect(),
            first_index,
            unclaimed: VecDeque::new(),
            ready: Vec::new(),
            clock: 0,
        }
    }

    /// Takes the requests of one call.
    pub fn add(&mut self, mut requests: Vec<EngineCoreRequest>) {
        while let Some(first) = requests.first() {
            let adapter = adapter_of(first).cloned();
            let hash = adapter.as_ref().map(|adapter| adapter.hash);
            let has_it = |request: &mut _| adapter_of(request).map(|other| other.hash) == hash;
            let call = requests.extract_if(.., has_it).collect();
            self.add_call(adapter, call);
        }
    }

    fn add_call(&mut self, adapter: Option<Arc<LoraAdapter>>, requests: Call) {
        let Some(adapter) = adapter else {
            return self.ready.push(ReadyCall {
                requests,
                adapter: None,
                slot: None,
            });
        };
        let hash = adapter.hash;
        if let Location::Fixed(index) = adapter.location {
            let adapter = Some(ActiveAdapter { index, hash });
            return self.ready.push(ReadyCall {
                requests,
                adapter,
                slot: None,
            });
        }
        let is_open = |slot: &Slot| slot.content == Some(hash) && slot.next.is_none();
        if let Some(slot) = self.slots.iter().position(is_open) {
            return self.release(slot, hash, requests);
        }
        if let Some(waiting) = self.waiting_mut().find(|other| other.adapter.hash == hash) {
            return waiting.calls.push(requests);
        }
        self.unclaimed.push_back(WaitingAdapter {
            adapter,
            calls: vec![requests],
            num_loaded_layers: 0,
        });
        self.claim_slots();
    }

    /// `ids` are all those of one call.
    pub fn abort(&mut self, ids: &Range<RequestId>) {
        for waiting in self.waiting_mut() {
            waiting.calls.retain(|call| !ids.contains(&call[0].id));
        }
        self.unclaimed.retain(|waiting| !waiting.calls.is_empty());
        for slot in &mut self.slots {
            slot.next.take_if(|waiting| waiting.calls.is_empty());
        }
        self.claim_slots();
    }

    pub fn take_ready(&mut self) -> Vec<ReadyCall> {
        std::mem::take(&mut self.ready)
    }

    pub fn has_waiting(&self) -> bool {
        self.slots.iter().any(|slot| slot.next.is_some())
    }

    pub fn num_waiting_requests(&self) -> usize {
        let claimed = self.slots.iter().filter_map(|slot| slot.next.as_ref());
        let calls = claimed
            .chain(&self.unclaimed)
            .flat_map(|waiting| &waiting.calls);
        calls.map(Vec::len).sum()
    }

    /// Whether a slot is free for the adapter that has claimed it.
    pub fn can_load(&self) -> bool {
        self.slots.iter().any(Slot::can_load)
    }

    /// Loads layers for about this long, and at least one. No step may be in flight.
    pub fn load(&mut self, executor: &mut dyn Executor, duration: Duration) -> Result<()> {
        let started = Instant::now();
        while let Some(slot) = self.slots.iter().position(Slot::can_load) {
            self.load_layer(executor, slot)?;
            if started.elapsed() > duration {
                break;
            }
        }
        Ok(())
    }

    fn load_layer(&mut self, executor: &mut dyn Executor, index: usize) -> Result<()> {
        let slot = &mut self.slots[index];
        let mut waiting = slot.next.take().expect("the slot has been claimed");
        let Location::File(file) = &waiting.adapter.location else {
            unreachable!("an adapter that was given at the start never waits");
        };
        slot.content = None;
        executor.load_lora(index, file, waiting.num_loaded_layers)?;
        waiting.num_loaded_layers += 1;
        if waiting.num_loaded_layers < file.num_layers() {
            slot.next = Some(waiting);
            return Ok(());
        }
        self.release_all(index, waiting);
        self.claim_slots();
        Ok(())
    }

    fn waiting_mut(&mut self) -> impl Iterator<Item = &mut WaitingAdapter> {
        let claimed = self.slots.iter_mut().filter_map(|slot| slot.next.as_mut());
        claimed.chain(&mut self.unclaimed)
    }

    /// Gives each adapter a slot that still holds it, or else the least busy and then the least
    /// recently used.
    fn claim_slots(&mut self) {
        while let Some(hash) = self.unclaimed.front().map(|waiting| waiting.adapter.hash) {
            let open = self
                .slots
                .iter_mut()
                .enumerate()
                .filter(|(_, slot)| slot.next.is_none());
            let best = open.min_by_key(|(_, slot)| {
                (slot.content != Some(hash), slot.num_users(), slot.last_used)
            });
            let Some((index, slot)) = best else {
                return;
            };
            slot.next = self.unclaimed.pop_front();
            if let Some(waiting) = slot.next.take_if(|_| slot.content == Some(hash)) {
                self.release_all(index, waiting);
            }
        }
    }

    fn release_all(&mut self, index: usize, waiting: WaitingAdapter) {
        let hash = waiting.adapter.hash;
        self.slots[index].content = Some(hash);
        for call in waiting.calls {
            self.release(index, hash, call);
        }
    }

    fn release(&mut self, index: usize, hash: [u8; 32], requests: Call) {
        let slot = &mut self.slots[index];
        self.clock += 1;
        slot.last_used = self.clock;
        self.ready.push(ReadyCall {
            requests,
            adapter: Some(ActiveAdapter {
                index: self.first_index + index,
                hash,
            }),
            slot: Some(slot.users.clone()),
        });
    }
}
