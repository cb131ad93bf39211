//! The engine core: continuous batching for one replica. Each step is schedule, execute, update.
//!
//! Where the executor allows, a step is submitted before the last one's outputs are processed: on a
//! GPU (async scheduling), and between pipeline stages.

mod execute;
mod prefixes;
mod requests;
mod schedule;
mod speculate;
mod update;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use executor::Executor;
use ops::{Result, Slice};
use plan::pooling::Pooler;
use scheduler::{RequestId, ScheduledRequest, Scheduler, SchedulerConfig};
use text::Tokenizer;

use crate::chunked_prefill::ChunkedPrefillBudget;
use crate::command::CommandSender;
use crate::disk_cache::{DiskCache, Store};
use crate::encoder_cache::EncoderCache;
use crate::events::Observer;
use crate::lora::LoraSlots;
use crate::request_state::{QueuedRequest, RequestState};
use crate::spec_decode::Proposer;
use crate::status::{CoreStatus, SharedStatus};
use crate::structured_output::{PendingMasks, STALLED_WAIT};

/// What an engine core is built from.
pub struct EngineCoreParts {
    pub scheduler_config: SchedulerConfig,
    pub executor: Box<dyn Executor>,
    pub proposer: Option<Box<dyn Proposer>>,
    pub encoder_cache: Option<EncoderCache>,
    pub lora_slots: LoraSlots,
    pub prefix_store: Option<Arc<Store>>,
    pub pooler: Option<Arc<Pooler>>,
    pub tokenizer: Option<Arc<Tokenizer>>,
    pub seed: Option<u64>,
}

pub struct EngineCore {
    scheduler: Scheduler<QueuedRequest>,
    executor: Box<dyn Executor>,
    /// The requests that the scheduler has started.
    requests: HashMap<RequestId, RequestState>,
    /// The oldest first.
    in_flight: VecDeque<InFlightStep>,
    prefill_budget: ChunkedPrefillBudget,
    pending_masks: PendingMasks,
    proposer: Option<Box<dyn Proposer>>,
    last_step_time: Duration,
    encoder_cache: Option<EncoderCache>,
    lora_slots: LoraSlots,
    disk_cache: Option<DiskCache>,
    pooler: Option<Arc<Pooler>>,
    tokenizer: Option<Arc<Tokenizer>>,
    /// Seeds the requests that have no seed.
    seeds: fastrand::Rng,
    /// Reaches this core's own thread, for grammars' masks.
    commands: CommandSender,
    pub observer: Observer,
    status: SharedStatus,
}

/// A step that has been submitted, and whose outputs have not been processed.
struct InFlightStep {
    requests: Vec<ScheduledRequest>,
    /// For each request, how many sampler outputs it gets.
    num_outputs: Vec<usize>,
    /// For each request, if there is a proposer.
    slices: Vec<Slice>,
    started: Instant,
}

impl EngineCore {
    pub fn new(
        parts: EngineCoreParts,
        commands: CommandSender,
        status: SharedStatus,
    ) -> Result<Self> {
        let disk_cache = parts
            .prefix_store
            .map(|store| DiskCache::new(store, &commands));
        Ok(Self {
            scheduler: Scheduler::new(parts.scheduler_config),
            executor: parts.executor,
            requests: HashMap::new(),
            in_flight: VecDeque::new(),
            prefill_budget: ChunkedPrefillBudget::default(),
            pending_masks: PendingMasks::default(),
            proposer: parts.proposer,
            last_step_time: Duration::ZERO,
            encoder_cache: parts.encoder_cache,
            lora_slots: parts.lora_slots,
            disk_cache: disk_cache.transpose()?,
            pooler: parts.pooler,
            tokenizer: parts.tokenizer,
            seeds: parts
                .seed
                .map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
            commands,
            observer: Arc::new(|_| {}),
            status,
        })
    }

    /// Returns whether it found anything to do.
    pub fn step(&mut self) -> Result<bool> {
        let started = Instant::now();
        let scheduled = self.schedule()?;
        let has_batch = !scheduled.requests.is_empty();
        let made_progress = has_batch || !self.in_flight.is_empty() || self.has_encoder_work();
        if has_batch {
            self.execute(scheduled)?;
        }
        self.update(has_batch)?;
        self.run_vision_encoder(started)?;
        let has_loaded = self.load_adapters(started)?;
        let has_restored = self.transfer_blocks(started.elapsed())?;
        Ok(made_progress || has_loaded || has_restored)
    }

    /// Called once, on the thread that will step.
    pub fn pin_thread(&self) {
        self.executor.pin_thread();
    }

    pub fn has_work(&self) -> bool {
        self.scheduler.has_unfinished_requests()
            || !self.in_flight.is_empty()
            || self.lora_slots.has_waiting()
    }

    /// How long the next step should wait for grammars' masks, or for the disk.
    pub fn step_delay(&self, is_stalled: bool) -> Duration {
        if is_stalled
            && self
                .disk_cache
                .as_ref()
                .is_some_and(DiskCache::is_restoring)
        {
            return STALLED_WAIT;
        }
        self.pending_masks.step_delay(is_stalled)
    }

    pub fn publish_status(&self) {
        let mut stats = self.scheduler.stats();
        stats.waiting += self.lora_slots.num_waiting_requests();
        self.status.set(CoreStatus {
            stats,
            busy_since: self.has_work().then(Instant::now),
        });
    }

    fn has_encoder_work(&self) -> bool {
        self.encoder_cache
            .as_ref()
            .is_some_and(EncoderCache::has_work)
    }
}
