//! Batch invariance: nothing about how a request is scheduled may change its tokens or logprobs.
//!
//! `families` tries that at random. The tests here show that its conditions do preempt requests,
//! hit the prefix cache and accept draft tokens.

mod disk;
mod families;
mod fixtures;
mod jobs;

use fixtures::{decoders, model_folder};
use jobs::{job, options, results, run, run_alone, speculation, start_with_smallest_cache};
use serde_json::{Value, json};
use tokenmill_engine::{Engine, Options, Params};

fn recurrent() -> Value {
    decoders()
        .into_iter()
        .find(|model| model["model_type"] == "qwen3_5_text")
        .unwrap()
}

#[test]
fn a_small_cache_preempts_and_a_large_one_hits() {
    for model in [json!({}), recurrent()] {
        let folder = model_folder(&model);
        let params = Params {
            max_tokens: Some(200),
            temperature: Some(0.0),
            logprobs: Some(0),
            ..Params::default()
        };
        let jobs: Vec<_> = (0..4)
            .map(|last| job((0..70).chain([last]), &params))
            .collect();

        let small = start_with_smallest_cache(&options(&folder));
        assert!(results(run(&small, &jobs)) == run_alone(&options(&folder), &jobs));
        assert!(small.stats().preemptions > 0);

        let large = Engine::start(options(&folder)).unwrap();
        let cached: Vec<_> = run(&large, &jobs)
            .iter()
            .map(|output| output.cached_tokens)
            .collect();
        assert_eq!(cached, [0, 64, 64, 64]);
    }
}

#[test]
fn a_dropped_ticket_frees_its_requests() {
    let folder = model_folder(&json!({}));
    let engine = Engine::start(options(&folder)).unwrap();
    let params = Params {
        n: Some(2000),
        stream: true,
        ..Params::default()
    };
    let requests = engine.requests(vec![vec![1, 2, 3]], &params).unwrap();
    let (sender, outputs) = std::sync::mpsc::channel();
    let ticket = engine.submit(requests, move |output| sender.send(output).unwrap());
    outputs.recv().unwrap();
    drop(ticket);
    assert!(
        outputs
            .iter()
            .filter(|output| output.finish.is_some())
            .count()
            < 2000
    );
    run(
        &engine,
        &[job(
            [1],
            &Params {
                max_tokens: Some(1),
                ..Params::default()
            },
        )],
    );
    assert_eq!(engine.stats().used_blocks, 0);
    assert_eq!(engine.stats().waiting, 0);
}

#[test]
fn a_large_call_does_not_hold_up_a_later_one() {
    let folder = model_folder(&json!({}));
    let engine = Engine::start(Options {
        max_num_seqs: 4,
        ..options(&folder)
    })
    .unwrap();
    let params = Params {
        max_tokens: Some(50),
        ..Params::default()
    };
    let many = engine
        .requests(
            vec![vec![1]],
            &Params {
                n: Some(16_000),
                ..params.clone()
            },
        )
        .unwrap();
    let _ticket = engine.submit(many, drop);
    run(&engine, &[job([2], &params)]);
    assert!(engine.stats().waiting > 0);
}

#[test]
fn ngram_drafts_are_accepted_and_change_no_sample() {
    let folder = model_folder(&recurrent());
    let params = Params {
        seed: Some(1),
        allowed_token_ids: Some(vec![3, 4]),
        logprobs: Some(1),
        ..Params::default()
    };
    let engine = Engine::start(Options {
        speculation: speculation(None),
        ..options(&folder)
    })
    .unwrap();
    let jobs = [job([3, 4, 3], &params)];
    assert!(results(run(&engine, &jobs)) == run_alone(&options(&folder), &jobs));
    assert!(engine.stats().num_accepted_tokens > 20);
}

#[test]
fn a_model_that_drafts_for_itself_is_right() {
    let folder = model_folder(&json!({}));
    let options = Options {
        quantization: Some("int8".into()),
        ..options(&folder)
    };
    // The first step of one token has no draft, and the next has room for one draft token only.
    // With more room, measured time would decide how many there are.
    for (prompt, max_tokens) in [(7..8, 3), (0..50, 4)] {
        let params = Params {
            temperature: Some(0.0),
            max_tokens: Some(max_tokens),
            logprobs: Some(1),
            ..Params::default()
        };
        let engine = Engine::start(Options {
            speculation: speculation(Some(&folder)),
            ..options.clone()
        })
        .unwrap();
        let jobs = [job(prompt, &params)];
        assert!(results(run(&engine, &jobs)) == run_alone(&options, &jobs));
        assert_eq!(engine.stats().num_accepted_tokens, 1);
    }
}
