//! Drives the scheduler against a mock KV cache that remembers what was written where.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;

use ops::{BLOCK_TOKENS, CacheGroups, PENDING, Slice};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokenmill_scheduler::{
    BlockKey, DiskWrite, RequestId, ScheduledRequest, Scheduler, SchedulerConfig, SchedulerOutput,
    SchedulerRequest,
};

use crate::{Disk, TestHooks, config, request, rope_switch};

/// The mock model samples each position's own number, so this draft token is always rejected.
const WRONG_TOKEN: u32 = 7777;
/// Stands for the recurrent layers in a fingerprint.
const STATE_GROUP: usize = 99;
const LAST_ARRIVAL: usize = 30;

#[derive(Clone, Debug)]
struct TestRequest {
    arrival: usize,
    prompt: Vec<u32>,
    max_tokens: usize,
    scores_prompt: bool,
    salt: u8,
    aborted_at: Option<usize>,
}

#[derive(Clone, Debug)]
struct Scenario {
    requests: Vec<TestRequest>,
    windows: Vec<Option<usize>>,
    state_blocks: usize,
    max_num_batched_tokens: usize,
    max_num_seqs: usize,
    spare_blocks: usize,
    enable_prefix_caching: bool,
    /// The length past which RoPE changes.
    rope_switch: usize,
    num_draft_tokens: usize,
    has_priorities: bool,
    is_async: bool,
    /// The entries that the disk saves and restores in a step, or 0 without a disk.
    disk_speed: usize,
}

prop_compose! {
    fn test_request()(
        arrival in 0..LAST_ARRIVAL,
        family in 0..2u32,
        shared_len in 0..150u32,
        unique_len in 1..40u32,
        seed in 0..1u32 << 24,
        max_tokens in 1..70usize,
        scores_prompt in prop::bool::weighted(0.2),
        salt in 0..2u8,
        aborted_after in prop::option::weighted(0.15, 0..60usize),
    ) -> TestRequest {
        let shared = (0..shared_len).map(|position| position + family);
        let unique = (0..unique_len).map(|position| position ^ seed);
        TestRequest {
            arrival,
            prompt: shared.chain(unique).collect(),
            max_tokens,
            scores_prompt,
            salt,
            aborted_at: aborted_after.map(|steps| arrival + steps),
        }
    }
}

prop_compose! {
    fn scenario()(
        requests in prop::collection::vec(test_request(), 1..10),
        windows in select(vec![
            vec![None],
            vec![Some(40)],
            vec![Some(32), None],
            vec![Some(5), Some(5), None],
        ]),
        state_blocks in select(vec![0, 0, 1, 3]),
        max_num_batched_tokens in select(vec![3, 16, 50, 500]),
        max_num_seqs in 1..8usize,
        spare_blocks in select(vec![0, 1, 5, 100]),
        enable_prefix_caching in any::<bool>(),
        rope_switch in select(vec![100, 999]),
        num_draft_tokens in select(vec![0, 0, 2, 40]),
        has_priorities in any::<bool>(),
        is_async in any::<bool>(),
        disk_speed in select(vec![0, 0, 1, 100]),
    ) -> Scenario {
        Scenario {
            requests,
            windows,
            state_blocks,
            max_num_batched_tokens,
            max_num_seqs,
            spare_blocks,
            enable_prefix_caching,
            rope_switch,
            num_draft_tokens,
            has_priorities,
            is_async: is_async && num_draft_tokens == 0,
            disk_speed: if enable_prefix_caching { disk_speed } else { 0 },
        }
    }
}

impl TestRequest {
    fn max_len(&self) -> usize {
        self.prompt.len() + self.max_tokens
    }
}

/// A mock engine around the scheduler.
struct Simulation {
    scenario: Scenario,
    scheduler: Scheduler<()>,
    /// For each slot, a fingerprint of all that shaped its key.
    cache: Vec<[u64; BLOCK_TOKENS]>,
    /// In order of arrival.
    unfinished: Vec<RequestId>,
    started: Vec<RequestId>,
    next_logit: HashMap<RequestId, usize>,
    /// The tokens that replace the last step's placeholders.
    deferred_tokens: Vec<(RequestId, u32)>,
    disk: Rc<Disk>,
    restores: VecDeque<BlockKey>,
}

impl Simulation {
    fn new(scenario: Scenario) -> Self {
        let groups = CacheGroups {
            windows: scenario.windows.clone(),
            state_blocks: scenario.state_blocks,
        };
        let max_len = scenario.requests.iter().map(TestRequest::max_len).max();
        let num_blocks = groups.blocks_for(max_len.unwrap(), scenario.max_num_batched_tokens)
            + scenario.spare_blocks;
        let scheduler = Scheduler::new(SchedulerConfig {
            max_num_seqs: scenario.max_num_seqs,
            num_blocks,
            groups,
            enable_prefix_caching: scenario.enable_prefix_caching,
            has_disk_cache: scenario.disk_speed > 0,
            rope_rule: rope_switch(scenario.rope_switch),
            ..config(&[], scenario.max_num_batched_tokens)
        });
        Self {
            scenario,
            scheduler,
            cache: vec![[0; BLOCK_TOKENS]; num_blocks],
            unfinished: Vec::new(),
            started: Vec::new(),
            next_logit: HashMap::new(),
            deferred_tokens: Vec::new(),
            disk: Rc::default(),
            restores: VecDeque::new(),
        }
    }

    fn run(&mut self) {
        for now in 0..10_000 {
            self.arrive_and_abort(now);
            let output = self.schedule(now);
            if self.unfinished.is_empty() && now >= LAST_ARRIVAL {
                return;
            }
            self.run_recurrent_layers(&output);
            self.run_attention(&output);
            for request in &output.requests {
                self.update(request);
            }
            self.transfer_blocks(now);
        }
        panic!("a request starves");
    }

    /// Now and then an entry is damaged.
    fn transfer_blocks(&mut self, now: usize) {
        for turn in 0..self.scenario.disk_speed {
            match self.scheduler.next_disk_write(usize::MAX) {
                Some(DiskWrite::Save { key, blocks }) => {
                    let contents = blocks.iter().map(|&block| self.cache[block as usize]);
                    Rc::make_mut(&mut self.disk).insert(key, contents.collect());
                }
                Some(DiskWrite::Touch(mut keys)) => {
                    keys.retain(|key| !self.disk.contains_key(key));
                    self.scheduler.save_again(keys);
                }
                None => {}
            }
            if let Some(key) = self.restores.pop_front() {
                let is_intact = !(now + turn).is_multiple_of(13);
                let blocks = self.scheduler.finish_restore(&key, is_intact);
                for (block, &contents) in blocks.into_iter().flatten().zip(&self.disk[&key]) {
                    self.cache[block as usize] = contents;
                }
            }
        }
    }

    fn arrive_and_abort(&mut self, now: usize) {
        for (test, id) in self.scenario.requests.clone().into_iter().zip(0..) {
            if test.arrival == now {
                let logits_start = if test.scores_prompt {
                    0
                } else {
                    test.prompt.len() - 1
                };
                let priority = if self.scenario.has_priorities {
                    test.salt.into()
                } else {
                    0
                };
                let request = SchedulerRequest {
                    prompt: test.prompt,
                    logits_start,
                    cache_salt: test.salt.to_string().into(),
                    ..request(id, 1)
                };
                self.scheduler.add_requests(vec![request], priority);
                self.next_logit.insert(id, logits_start);
                self.unfinished.push(id);
            }
            if test.aborted_at == Some(now) {
                self.scheduler.remove_unstarted(&(id..id + 1));
                self.finish(id);
            }
        }
    }

    fn finish(&mut self, id: RequestId) {
        self.scheduler.remove(id);
        self.unfinished.retain(|&other| other != id);
        self.started.retain(|&other| other != id);
        self.deferred_tokens.retain(|&(other, _)| other != id);
    }

    /// Every third draft token is wrong.
    fn propose(&self, now: usize) -> TestHooks {
        let mut hooks = TestHooks {
            disk: self.disk.clone(),
            ..TestHooks::default()
        };
        for &id in &self.started {
            let len = self.scheduler.tokens(id).len();
            let remaining = self.scenario.requests[id as usize].max_len() - 1 - len;
            let drafts = (len..)
                .take(remaining.min(self.scenario.num_draft_tokens))
                .map(|position| match (position + now) % 3 {
                    0 => WRONG_TOKEN,
                    _ => position as u32,
                });
            hooks.draft_tokens.insert(id, drafts.collect());
        }
        hooks
    }

    fn schedule(&mut self, now: usize) -> SchedulerOutput<()> {
        let scenario = &self.scenario;
        let token_budget = [scenario.max_num_batched_tokens, 2, 9][now % 3];
        let output = self
            .scheduler
            .schedule(token_budget, &mut self.propose(now));
        self.started
            .extend(output.new_requests.iter().map(|new| new.id));

        self.restores.extend(&output.restores);

        if self.restores.is_empty() {
            assert_eq!(
                output.requests.is_empty(),
                self.unfinished.is_empty(),
                "some request must run"
            );
        }
        // A request that waits a step for another's state checkpoint, or for the disk, lets later
        // ones pass.
        let may_be_passed = scenario.has_priorities
            || scenario.disk_speed > 0
            || scenario.state_blocks > 0 && scenario.enable_prefix_caching;
        if !may_be_passed {
            let first = output.requests.first().map(|request| &request.id);
            assert_eq!(first, self.unfinished.first(), "the oldest must run");
        }
        assert!(output.batch.tokens.len() <= token_budget.min(scenario.max_num_batched_tokens));
        assert!(self.started.len() <= scenario.max_num_seqs);
        assert!(output.requests.len() <= scenario.max_num_seqs);
        let stats = self.scheduler.stats();
        assert_eq!(stats.running + stats.waiting, self.unfinished.len());

        for (id, token) in self.deferred_tokens.drain(..) {
            self.scheduler.append_token(id, token);
        }
        output
    }

    /// For each of a request's positions, a hash of all that shapes its key.
    fn fingerprints(&self, request: &ScheduledRequest, slice: &Slice, group: usize) -> Vec<u64> {
        let tokens = [self.scheduler.tokens(request.id), &request.draft_tokens].concat();
        assert_eq!(
            slice.rope_length > 0,
            tokens.len() > self.scenario.rope_switch
        );
        let salt = self.scenario.requests[request.id as usize].salt;
        let mut hasher = DefaultHasher::new();
        (salt, slice.rope_length, group).hash(&mut hasher);
        let mut fingerprints = Vec::new();
        for token in tokens {
            token.hash(&mut hasher);
            fingerprints.push(hasher.finish());
        }
        fingerprints
    }

    fn slot(&mut self, slice: &Slice, group: usize, position: usize) -> &mut u64 {
        let block = slice.block_tables[group][position / BLOCK_TOKENS];
        &mut self.cache[block as usize][position % BLOCK_TOKENS]
    }

    /// Writes all of the step's keys, and then checks all that each slice attends to.
    fn run_attention(&mut self, output: &SchedulerOutput<()>) {
        let windows = self.scenario.windows.clone();
        for (request, slice) in output.requests.iter().zip(&output.batch.slices) {
            for group in 0..windows.len() {
                let keys = self.fingerprints(request, slice, group);
                for (position, &key) in (slice.start..).zip(&keys[slice.start..][..slice.len]) {
                    *self.slot(slice, group, position) = key;
                }
            }
        }
        for (request, slice) in output.requests.iter().zip(&output.batch.slices) {
            for (group, window) in windows.iter().enumerate() {
                let keys = self.fingerprints(request, slice, group);
                let first = window.map_or(0, |window| (slice.start + 1).saturating_sub(window));
                for (position, &key) in (first..).zip(&keys[first..slice.start + slice.len]) {
                    let found = *self.slot(slice, group, position);
                    assert_eq!(
                        found, key,
                        "request {} reads a wrong key at {position}",
                        request.id
                    );
                }
            }
        }
    }

    /// Checks that each slice starts from the state of its own tokens, and writes its new states.
    fn run_recurrent_layers(&mut self, output: &SchedulerOutput<()>) {
        if self.scenario.state_blocks == 0 {
            return;
        }
        for (request, slice) in output.requests.iter().zip(&output.batch.slices) {
            let keys = self.fingerprints(request, slice, STATE_GROUP);
            assert_eq!(slice.states.before.is_some(), slice.start > 0);
            let before = slice.states.before.as_deref().unwrap_or_default();
            for (&block, index) in before.iter().zip(0..) {
                let expected = [keys[slice.start - 1] ^ index; BLOCK_TOKENS];
                let found = self.cache[block as usize];
                assert_eq!(
                    found, expected,
                    "request {} reads a wrong state",
                    request.id
                );
            }
            for (num_tokens, state) in &slice.states.after {
                for (&block, index) in state.iter().zip(0..) {
                    self.cache[block as usize].fill(keys[slice.start + num_tokens - 1] ^ index);
                }
            }
        }
    }

    fn update(&mut self, request: &ScheduledRequest) {
        let id = request.id;
        if request.logit_positions.is_empty() {
            return;
        }
        let drafts = &request.draft_tokens;
        let num_accepted = drafts
            .iter()
            .take_while(|&&token| token != WRONG_TOKEN)
            .count();
        let end = request.logit_positions.end - drafts.len() + num_accepted;
        assert_eq!(
            self.next_logit.insert(id, end),
            Some(request.logit_positions.start),
            "each logit once, in order"
        );
        if end == self.scenario.requests[id as usize].max_len() - 1 {
            return self.finish(id);
        }
        for position in self.scheduler.tokens(id).len()..=end {
            let token = position as u32;
            if self.scenario.is_async {
                self.scheduler.append_token(id, PENDING);
                self.deferred_tokens.push((id, token));
            } else {
                self.scheduler.append_token(id, token);
            }
            if position < end {
                self.scheduler.accept_draft_token(id);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 800,
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn every_request_reads_its_own_keys_none_starves_and_no_block_leaks(scenario in scenario()) {
        let mut simulation = Simulation::new(scenario.clone());
        simulation.run();
        if scenario.disk_speed > 0 {
            simulation = Simulation { disk: simulation.disk, ..Simulation::new(scenario) };
            simulation.run();
        }
        let stats = simulation.scheduler.stats();
        prop_assert_eq!((stats.used_blocks, stats.running, stats.waiting), (0, 0, 0));
    }
}
