//! One example for each rule of the scheduling policy.

use std::ops::Range;
use std::sync::Arc;

use ops::{Image, PENDING};
use tokenmill_scheduler::{
    ActiveAdapter, ImageSpan, RequestId, Scheduler, SchedulerConfig, SchedulerOutput,
    SchedulerRequest,
};

use crate::{FIRST_CACHE_ROW, TestHooks, config, request, rope_switch};

fn full_attention() -> SchedulerConfig {
    config(&[None], 512)
}

fn step(scheduler: &mut Scheduler<()>) -> SchedulerOutput<()> {
    scheduler.schedule(usize::MAX, &mut TestHooks::default())
}

fn step_with_busy_encoder(scheduler: &mut Scheduler<()>) -> SchedulerOutput<()> {
    let mut hooks = TestHooks {
        is_encoder_busy: true,
        ..TestHooks::default()
    };
    scheduler.schedule(usize::MAX, &mut hooks)
}

fn ids(output: &SchedulerOutput<()>) -> Vec<RequestId> {
    output.requests.iter().map(|request| request.id).collect()
}

fn slice_lens(output: &SchedulerOutput<()>) -> Vec<usize> {
    output.batch.slices.iter().map(|slice| slice.len).collect()
}

fn short_requests(ids: Range<RequestId>) -> Vec<SchedulerRequest<()>> {
    ids.map(|id| request(id, 3)).collect()
}

/// 100 tokens, of which 40..70 are an image.
fn image_request(id: RequestId, content: u8) -> SchedulerRequest<()> {
    let image = ImageSpan {
        image: Arc::new(Image {
            size: [0; 2],
            pixels: Vec::new(),
            scaling: Default::default(),
        }),
        mm_hash: [content; 32],
        positions: 40..70,
        grid_width: 6,
        grid_height: 5,
        mrope_start: 40,
    };
    SchedulerRequest {
        images: Arc::new([image]),
        ..request(id, 100)
    }
}

#[test]
fn calls_take_turns_within_a_priority() {
    let mut scheduler = Scheduler::new(full_attention());
    scheduler.add_requests(short_requests(0..100), 0);
    scheduler.add_requests(short_requests(100..102), 0);
    scheduler.add_requests(short_requests(200..202), 1);
    scheduler.add_requests(short_requests(300..302), -1);
    let output = step(&mut scheduler);
    assert_eq!(ids(&output), [300, 301, 0, 100, 1, 101, 2, 3]);
    assert_eq!(output.new_requests.len(), 8);
    assert_eq!(scheduler.stats().waiting, 98);

    scheduler.remove_unstarted(&(0..100));
    scheduler.remove(0);
    assert_eq!(ids(&step(&mut scheduler)), [200]);
    assert_eq!(scheduler.stats().waiting, 1);
}

#[test]
fn a_call_with_structured_output_leaves_half_of_the_slots() {
    let structured = |ids| {
        let mut requests = short_requests(ids);
        for request in &mut requests {
            request.uses_structured_output = true;
        }
        requests
    };
    let mut scheduler = Scheduler::new(full_attention());
    scheduler.add_requests(structured(0..10), 0);
    assert_eq!(ids(&step(&mut scheduler)), [0, 1, 2, 3]);
    assert!(!scheduler.has_startable_request());

    scheduler.add_requests(structured(10..20), 0);
    scheduler.add_requests(short_requests(20..30), 0);
    assert!(scheduler.has_startable_request());
    assert_eq!(ids(&step(&mut scheduler)), [10, 20, 21, 22]);
}

#[test]
fn samples_of_one_prompt_share_it_within_one_step() {
    let mut scheduler = Scheduler::new(full_attention());
    scheduler.add_requests((0..3).map(|id| request(id, 100)).collect(), 0);
    assert_eq!(step(&mut scheduler).batch.tokens.len(), 100 + 4 + 4);
    assert_eq!(scheduler.num_cached_tokens(0), 0);
    assert_eq!(scheduler.num_cached_tokens(2), 96);
    assert_eq!(scheduler.stats().used_blocks, 6);
}

#[test]
fn prefixes_are_keyed_by_an_adapters_content() {
    let mut scheduler = Scheduler::new(full_attention());
    let adapted = |id, index, content| SchedulerRequest {
        adapter: Some(ActiveAdapter {
            index,
            hash: [content; 32],
        }),
        ..request(id, 100)
    };
    let requests = vec![
        request(0, 100),
        adapted(1, 0, 1),
        adapted(2, 0, 2),
        adapted(3, 1, 1),
    ];
    scheduler.add_requests(requests, 0);
    let output = step(&mut scheduler);
    assert_eq!(slice_lens(&output), [100, 100, 100, 4]);
    assert_eq!(output.batch.slices[3].adapter, Some(1));
}

#[test]
fn a_sliding_window_frees_the_blocks_behind_it() {
    let mut scheduler = Scheduler::new(config(&[Some(64), None], 32));
    scheduler.add_requests(vec![request(0, 3200)], 0);
    for _ in 0..100 {
        step(&mut scheduler);
    }
    assert_eq!(scheduler.stats().used_blocks, 100 + 3);
}

#[test]
fn a_recomputed_request_does_not_stop_the_others() {
    let mut scheduler = Scheduler::new(SchedulerConfig {
        rope_rule: rope_switch(300),
        ..full_attention()
    });
    scheduler.add_requests(vec![request(0, 300), request(1, 5)], 0);
    step(&mut scheduler);
    scheduler.append_token(0, 9);
    scheduler.append_token(1, 9);
    let output = scheduler.schedule(40, &mut TestHooks::default());
    assert_eq!(output.requests[0].positions, 0..39);
    assert_eq!(output.requests[1].positions, 5..6);
}

#[test]
fn a_request_stops_before_an_image_that_is_not_ready_and_others_pass_it() {
    let mut scheduler = Scheduler::new(full_attention());
    scheduler.add_requests(vec![image_request(0, 1), request(1, 9)], 0);
    assert_eq!(slice_lens(&step_with_busy_encoder(&mut scheduler)), [40, 9]);
    assert!(step_with_busy_encoder(&mut scheduler).requests.is_empty());
    assert_eq!(slice_lens(&step(&mut scheduler)), [60]);
}

#[test]
fn a_batch_has_its_encoder_cache_rows_and_mrope_positions() {
    let mut scheduler = Scheduler::new(SchedulerConfig {
        uses_mrope: true,
        ..full_attention()
    });
    scheduler.add_requests(vec![request(0, 2), image_request(1, 1)], 0);
    let batch = step(&mut scheduler).batch;
    let expected: Vec<_> = (FIRST_CACHE_ROW..).zip(42..72).collect();
    assert_eq!(batch.mm_embedding_rows, expected);
    assert_eq!(batch.mrope_positions[1], [1; 3]);
    assert_eq!(batch.mrope_positions[2 + 48], [40, 41, 42]);
    assert_eq!(batch.mrope_positions[2 + 70], [46; 3]);
}

#[test]
fn a_prefix_is_shared_only_as_far_as_its_images_are_equal() {
    let mut scheduler = Scheduler::new(full_attention());
    let requests = vec![
        image_request(0, 1),
        image_request(1, 1),
        image_request(2, 2),
    ];
    scheduler.add_requests(requests, 0);
    assert_eq!(
        ids(&step_with_busy_encoder(&mut scheduler)),
        [0, 2],
        "the second waits, and lets the third pass"
    );
    step(&mut scheduler);
    assert_eq!(
        [0, 1, 2].map(|id| scheduler.num_cached_tokens(id)),
        [0, 96, 32]
    );
}

#[test]
fn a_block_that_ends_in_a_placeholder_is_cached_once_the_token_is_known() {
    let mut scheduler = Scheduler::new(full_attention());
    scheduler.add_requests(vec![request(0, 31)], 0);
    step(&mut scheduler);
    scheduler.append_token(0, PENDING);
    assert_eq!(step(&mut scheduler).batch.tokens, [PENDING]);
    scheduler.append_token(0, 31);
    scheduler.add_requests(vec![request(1, 40)], 0);
    step(&mut scheduler);
    assert_eq!(scheduler.tokens(0).len(), 32);
    assert_eq!(scheduler.num_cached_tokens(1), 32);
}
