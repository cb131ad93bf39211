//! Drives the scheduler against a cache that remembers what was written where.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use ops::{BLOCK_TOKENS, CacheGroups, PENDING};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use tokenmill_scheduler::{
    ImageSpan, Request, RequestId, Scheduler, SchedulerConfig, SchedulerHooks, SchedulerOutput,
};

#[derive(Clone, Debug)]
struct Job {
    arrival: usize,
    prompt: Vec<u32>,
    new_tokens: usize,
    scored: bool,
    salt: u8,
    /// The length past which its rope changes.
    switch: usize,
    aborted_at: Option<usize>,
}

fn job() -> impl Strategy<Value = Job> {
    let prompt = (0..2u32, 0..150u32, 1..40u32, 0..1u32 << 24);
    let prompt = prompt.prop_map(|(family, shared, own, seed)| {
        (0..shared)
            .map(|at| at + family)
            .chain((0..own).map(|at| at ^ seed))
            .collect()
    });
    let rest = (
        prop::bool::weighted(0.2),
        0..2u8,
        select(vec![100, 999, 999]),
        prop::option::weighted(0.15, 0..60usize),
    );
    (0..30usize, prompt, 1..70usize, rest).prop_map(
        |(arrival, prompt, new_tokens, (scored, salt, switch, abort))| Job {
            arrival,
            prompt,
            new_tokens,
            scored,
            salt,
            switch,
            aborted_at: abort.map(|after| arrival + after),
        },
    )
}

/// What a position's key stands for: all that shaped it.
fn fingerprints(tokens: &[u32], salt: u8, rope_length: usize, group: usize) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    (salt, rope_length, group).hash(&mut hasher);
    let add = |token: &u32| {
        token.hash(&mut hasher);
        hasher.finish()
    };
    tokens.iter().map(add).collect()
}

/// Writes the step's positions, and then checks all that they can see, as attention does.
fn execute(
    step: &SchedulerOutput,
    scheduler: &Scheduler,
    jobs: &[Job],
    windows: &[Option<usize>],
    cache: &mut [[u64; BLOCK_TOKENS]],
) {
    for writing in [true, false] {
        for ((slice, part), (group, window)) in step
            .batch
            .slices
            .iter()
            .zip(&step.requests)
            .flat_map(|pair| windows.iter().enumerate().map(move |group| (pair, group)))
        {
            let keys = fingerprints(
                &[scheduler.tokens(part.id), &part.draft_tokens].concat(),
                jobs[part.id as usize].salt,
                slice.rope_length,
                group,
            );
            let first = if writing {
                slice.start
            } else {
                window.map_or(0, |window| (slice.start + 1).saturating_sub(window))
            };
            for (position, &key) in keys
                .iter()
                .enumerate()
                .take(slice.start + slice.len)
                .skip(first)
            {
                let slot = &mut cache[slice.block_tables[group][position / BLOCK_TOKENS] as usize]
                    [position % BLOCK_TOKENS];
                if writing {
                    *slot = key
                } else {
                    assert_eq!(
                        *slot, key,
                        "request {} reads a wrong key at {position}",
                        part.id
                    )
                }
            }
        }
    }
}

/// Checks that each slice starts from the state of its own tokens, and leaves others, as recurrent
/// layers do.
fn recur(
    step: &SchedulerOutput,
    scheduler: &Scheduler,
    jobs: &[Job],
    cache: &mut [[u64; BLOCK_TOKENS]],
) {
    for (slice, part) in step
        .batch
        .slices
        .iter()
        .zip(&step.requests)
        .filter(|(slice, _)| !slice.states.after.is_empty())
    {
        let keys = fingerprints(
            &[scheduler.tokens(part.id), &part.draft_tokens].concat(),
            jobs[part.id as usize].salt,
            slice.rope_length,
            99,
        );
        assert_eq!(slice.states.before.is_some(), slice.start > 0);
        for (&block, index) in slice
            .states
            .before
            .iter()
            .flat_map(|state| state.iter())
            .zip(0..)
        {
            assert_eq!(
                cache[block as usize],
                [keys[slice.start - 1] ^ index; BLOCK_TOKENS],
                "request {} reads a wrong state",
                part.id
            );
        }
        for (count, state) in &slice.states.after {
            state.iter().zip(0..).for_each(|(&block, index)| {
                cache[block as usize].fill(keys[slice.start + count - 1] ^ index)
            });
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 800, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_reads_its_own_keys_none_starves_and_no_block_leaks(
        jobs in prop::collection::vec(job(), 1..10),
        layers in select(vec![vec![None], vec![Some(40)], vec![Some(32), None], vec![Some(5), Some(5), None]]),
        step_tokens in select(vec![3, 16, 50, 500]), sequences in 1..8usize, spare in select(vec![0, 1, 5, 100]), prefix_caching: bool,
        guesses in select(vec![0, 0, 2, 40]), has_priorities: bool, promises: bool, state_blocks in select(vec![0, 0, 1, 3]),
    ) {
        let groups = CacheGroups { windows: layers, state_blocks };
        let longest = jobs.iter().map(|job| job.prompt.len() + job.new_tokens).max().unwrap();
        let blocks = groups.blocks_for(longest, step_tokens) + spare;
let windows = groups.windows.clone();
        let mut scheduler = Scheduler::new(SchedulerConfig { max_num_batched_tokens: step_tokens, max_num_seqs: sequences, num_blocks: blocks, groups, enable_prefix_caching: prefix_caching, whole_prompts: false });
        let mut cache = vec![[0; BLOCK_TOKENS]; blocks];
        let mut alive = Vec::<RequestId>::new();
let mut next_wanted = HashMap::new();
        let mut promised = Vec::<(RequestId, u32, usize)>::new();
        for now in 0.. {
            for (job, id) in jobs.iter().zip(0..) {
                if job.arrival == now {
                    let wanted_from = if job.scored { 0 } else { job.prompt.len() - 1 };
let rope_length = (job.prompt.len() > job.switch).into();
                    scheduler.add(id, Request { prompt: job.prompt.clone(), logits_start: wanted_from, rope_length, cache_salt: vec![job.salt], priority: i64::from(job.salt) * i64::from(has_priorities), images: Vec::new() });
                    next_wanted.insert(id, wanted_from);
                    alive.push(id);
                }
                if job.aborted_at == Some(now) {
                    scheduler.remove(id);
                    alive.retain(|&other| other != id);
                }
            }
            // The right token for a position is the position, and every third guess is wrong.
            let step = scheduler.schedule([step_tokens, 2, 9][now % 3], &mut Guessing(|id: u64, tokens: &[u32], room: usize| {
                let left = jobs[id as usize].prompt.len() + jobs[id as usize].new_tokens - 1 - tokens.len();
                let most = if jobs[id as usize].switch < 999 { 0 } else { guesses.min(room).min(left) };
                (tokens.len()..).take(most).map(|at| if (at + now) % 3 == 0 { 7777 } else { at as u32 }).collect()
            }));
            prop_assert_eq!(step.requests.is_empty(), alive.is_empty(), "some request must run");
            // A request that waits a step for another's recurrent state lets later ones pass.
            let may_be_passed = has_priorities || state_blocks > 0 && prefix_caching;
            prop_assert!(may_be_passed || step.requests.first().map(|part| part.id) == alive.first().copied(), "the oldest must run");
            for (id, token, rope_length) in promised.drain(..).filter(|(id, ..)| alive.contains(id)) {
                scheduler.append(id, token, rope_length);
            }
            prop_assert!(step.batch.tokens.len() <= step_tokens && step.requests.len() <= sequences && now < 10_000);
            if alive.is_empty() && now >= 30 {
                break;
            }
            recur(&step, &scheduler, &jobs, &mut cache);
            execute(&step, &scheduler, &jobs, &windows, &mut cache);
            for part in step.requests.iter().filter(|part| !part.logit_positions.is_empty()) {
                let job = &jobs[part.id as usize];
let known = scheduler.tokens(part.id).len();
                let right = part.draft_tokens.iter().take_while(|&&token| token != 7777).count();
                let end = part.logit_positions.end - part.draft_tokens.len() + right;
                prop_assert_eq!(next_wanted.insert(part.id, end), Some(part.logit_positions.start), "each logit once, in order");
                if end == job.prompt.len() + job.new_tokens - 1 {
                    scheduler.remove(part.id);
                    alive.retain(|&other| other != part.id);
                    continue;
                }
                for position in known..=end {
                    let is_promised = promises && guesses == 0;
let rope_length = (position + 1 > job.switch).into();
                    let token = position as u32;
                    scheduler.append(part.id, if is_promised { PENDING } else { token }, rope_length);
                    promised.extend(is_promised.then_some((part.id, token, rope_length)));
                    if position < end {
                        scheduler.accept_draft_token(part.id);
                    }
                }
            }
        }
        let stats = scheduler.stats();
        prop_assert_eq!((stats.used_blocks, stats.running, stats.waiting), (0, 0, 0));
    }
}

fn scheduler(layers: &[Option<usize>], step_tokens: usize) -> Scheduler {
    Scheduler::new(SchedulerConfig {
        max_num_batched_tokens: step_tokens,
        max_num_seqs: 8,
        num_blocks: 1000,
        groups: CacheGroups {
            windows: layers.into(),
            state_blocks: 0,
        },
        whole_prompts: false,
        enable_prefix_caching: true,
    })
}

fn request(len: u32) -> Request {
    Request {
        priority: 0,
        prompt: (0..len).collect(),
        logits_start: len as usize - 1,
        rope_length: 0,
        cache_salt: Vec::new(),
        images: Vec::new(),
    }
}

#[test]
fn samples_of_one_prompt_share_it_within_one_step() {
    let mut scheduler = scheduler(&[None], 512);
    (0..3).for_each(|id| scheduler.add(id, request(100)));
    assert_eq!(
        scheduler.schedule(usize::MAX, &mut ()).batch.tokens.len(),
        100 + 4 + 4
    );
    assert_eq!(
        (
            scheduler.cached_tokens(0),
            scheduler.cached_tokens(2),
            scheduler.stats().used_blocks
        ),
        (0, 96, 6)
    );
}

#[test]
fn a_windowed_layer_frees_what_it_cannot_see() {
    let mut scheduler = scheduler(&[Some(64), None], 32);
    scheduler.add(0, request(3200));
    (0..100).for_each(|_| drop(scheduler.schedule(usize::MAX, &mut ())));
    assert_eq!(scheduler.stats().used_blocks, 100 + 3);
}

#[test]
fn a_request_that_starts_again_does_not_stop_the_others() {
    let mut scheduler = scheduler(&[None], 512);
    [300, 5]
        .into_iter()
        .zip(0..)
        .for_each(|(len, id)| scheduler.add(id, request(len)));
    scheduler.schedule(usize::MAX, &mut ());
    scheduler.append(0, 9, 1);
    scheduler.append(1, 9, 0);
    let step = scheduler.schedule(40, &mut ());
    assert_eq!(
        step.batch
            .slices
            .iter()
            .map(|slice| (slice.start, slice.len))
            .collect::<Vec<_>>(),
        [(0, 39), (5, 1)]
    );
}

struct Guessing<F>(F);

impl<F: FnMut(u64, &[u32], usize) -> Vec<u32>> SchedulerHooks for Guessing<F> {
    fn draft_tokens(&mut self, id: u64, tokens: &[u32], room: usize) -> Vec<u32> {
        self.0(id, tokens, room)
    }
}

struct NothingReady;

impl SchedulerHooks for NothingReady {
    fn is_image_ready(&mut self, _: u64, _: usize) -> bool {
        false
    }
}

fn with_images(content: u8) -> Request {
    Request {
        images: vec![ImageSpan {
            tokens: 40..70,
            mm_hash: [content; 32],
        }],
        ..request(100)
    }
}

#[test]
fn a_request_stops_before_an_image_that_is_not_ready_and_others_pass_it() {
    let mut scheduler = scheduler(&[None], 512);
    scheduler.add(0, with_images(1));
    scheduler.add(1, request(9));
    let lens = |step: tokenmill_scheduler::SchedulerOutput| {
        step.batch
            .slices
            .iter()
            .map(|slice| slice.len)
            .collect::<Vec<_>>()
    };
    assert_eq!(
        lens(scheduler.schedule(usize::MAX, &mut NothingReady)),
        [40, 9]
    );
    assert!(lens(scheduler.schedule(usize::MAX, &mut NothingReady)).is_empty());
    assert_eq!(lens(scheduler.schedule(usize::MAX, &mut ())), [60]);
}

#[test]
fn a_prefix_is_shared_only_as_far_as_its_images_are_alike() {
    let mut scheduler = scheduler(&[None], 512);
    [1, 1, 2]
        .into_iter()
        .zip(0..)
        .for_each(|(content, id)| scheduler.add(id, with_images(content)));
    let step = scheduler.schedule(usize::MAX, &mut NothingReady);
    assert_eq!(
        step.requests.iter().map(|part| part.id).collect::<Vec<_>>(),
        [0, 2],
        "the second waits, and lets the third pass"
    );
    scheduler.schedule(usize::MAX, &mut ());
    assert_eq!([0, 1, 2].map(|id| scheduler.cached_tokens(id)), [0, 96, 32]);
}

#[test]
fn a_block_that_ends_in_a_pending_token_is_published_once_that_is_known() {
    let mut scheduler = scheduler(&[None], 512);
    scheduler.add(0, request(31));
    scheduler.schedule(usize::MAX, &mut ());
    scheduler.append(0, PENDING, 0);
    assert_eq!(
        scheduler.schedule(usize::MAX, &mut ()).batch.tokens,
        [PENDING]
    );
    scheduler.append(0, 31, 0);
    scheduler.add(1, request(40));
    scheduler.schedule(usize::MAX, &mut ());
    assert_eq!(
        (scheduler.tokens(0).len(), scheduler.cached_tokens(1)),
        (32, 32)
    );
}
