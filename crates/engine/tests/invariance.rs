//! Same request, same bits: nothing about how a request is scheduled may change its tokens or
//! logprobs.

use checkpoint::Config;
use config::SpeculativeConfig;
use cpu::Level;
use ops::Float;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use tokenmill_engine::{Engine, Options, Output, Params};

const LENGTH: usize = 352;

fn configs() -> Value {
    include_str!("../../../tests/configs.json").parse().unwrap()
}

fn models() -> Vec<Value> {
    configs()["decoders"].as_array().unwrap().clone()
}

fn recurrent() -> Value {
    models()
        .into_iter()
        .find(|model| model["model_type"] == "qwen3_5_text")
        .unwrap()
}

fn folder(model: &Value) -> tempfile::TempDir {
    let mut config = configs()["base"].take();
    config
        .as_object_mut()
        .unwrap()
        .extend(model.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

fn options(folder: &tempfile::TempDir) -> Options {
    let options = Options::new(folder.path().to_str().unwrap());
    Options {
        dummy_weights: true,
        tokenizer_optional: true,
        max_model_len: Some(LENGTH),
        threads: Some(1),
        ..options
    }
}

/// By lookup, or with a draft model.
fn speculation(draft: Option<&tempfile::TempDir>) -> Option<SpeculativeConfig> {
    let settings = draft.map_or(
        json!({"method": "ngram"}),
        |folder| json!({"model": folder.path()}),
    );
    SpeculativeConfig::from_config(&Config::new("test", settings).unwrap()).unwrap()
}

type Job = (Vec<u32>, Params);

fn job() -> impl Strategy<Value = Job> {
    let prompt = (
        select(vec![0, 70, 70, 250]),
        prop::collection::vec(0..301u32, 1..40),
    );
    (
        prompt,
        1..60i64,
        select(vec![0.0, 1.0]),
        prop::bool::weighted(0.3),
        any::<u64>(),
    )
        .prop_map(|((shared, own), max_tokens, temperature, scored, seed)| {
            let params = Params {
                max_tokens: Some(max_tokens),
                temperature: Some(temperature),
                top_p: Some(0.9),
                frequency_penalty: (seed % 3 == 0).then_some(0.3),
                // Few tokens to choose from make guesses come true.
                allowed_token_ids: (seed % 3 == 1).then(|| vec![3, 4]),
                stop_token_ids: if seed % 5 == 0 { vec![4] } else { Vec::new() },
                min_tokens: Some(max_tokens / 2),
                seed: Some(seed),
                logprobs: Some(2),
                prompt_logprobs: scored.then_some(1),
                ..Params::default()
            };
            ((0..shared).chain(own).collect(), params)
        })
}

fn run(engine: &Engine, jobs: &[Job]) -> Vec<Output> {
    let requests = jobs
        .iter()
        .flat_map(|(prompt, params)| engine.requests(vec![prompt.clone()], params).unwrap());
    engine.generate(requests.collect()).unwrap()
}

fn results(mut outputs: Vec<Output>) -> Vec<Output> {
    outputs
        .iter_mut()
        .for_each(|output| (output.index, output.cached_tokens) = (0, 0));
    outputs
}

/// Each job by itself, in one chunk, on one thread, with no prefix cache.
fn alone(options: &Options, jobs: &[Job]) -> Vec<Output> {
    let engine = Engine::start(Options {
        enable_prefix_caching: false,
        ..options.clone()
    })
    .unwrap();
    results(jobs.chunks(1).flat_map(|job| run(&engine, job)).collect())
}

/// The smallest cache that the engine accepts, to the nearest 4 KiB.
fn tightest(options: &Options) -> Engine {
    let start = |pages: u64| {
        Engine::start(Options {
            kv_cache_memory_bytes: Some(pages << 12),
            ..options.clone()
        })
        .ok()
    };
    (1..1000).find_map(start).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 250, rng_seed: RngSeed::Fixed(5), failure_persistence: None, max_shrink_iters: 20, ..Default::default() })]

    #[test]
    fn batch_chunks_preemption_prefix_hits_threads_ranks_and_guesses_change_no_bit(
        model in select(models()), level in select(Level::available()),
        method in select(vec![None, None, Some("int8"), Some("int4")]), kv_cache_dtype in select(vec![Float::Bf16, Float::E4m3]),
        ranks in select(vec![1, 1, 1, 2, 4]),
        jobs in prop::collection::vec(job(), 2..7), chunk in select(vec![1, 13, 64, 512]), threads in 1..4usize, tight: bool, guessing: bool, drafting: bool, paced: bool,
    ) {
        // The draft has a few tokens less, a shorter context and a window.
        let draft = folder(&json!({"model_type": "gemma2", "sliding_window": 64, "vocab_size": 290, "max_position_embeddings": 300}));
        let folder = folder(&model);
        let quantization = method.filter(|_| model.get("quantization_config").is_none()).map(String::from);
        let options = Options { level: Some(level), quantization, kv_cache_dtype, ..options(&folder) };
        let expected = alone(&options, &jobs);
        // A stream beside them has their prompts cut to the measured pace.
        let stream = Params { stream: true, n: Some(2), ignore_eos: true, max_tokens: Some(40), ..Params::default() };
        let options = Options { max_num_batched_tokens: Some(chunk), device: config::Device::Cpu, threads: Some(threads), tensor_parallel_size: ranks, speculation: speculation(drafting.then_some(&draft)).filter(|_| guessing), ..options };
        let engine = if tight { tightest(&options) } else { Engine::start(options).unwrap() };
        // The second round finds the first one's prefixes.
        for _ in 0..2 {
            let mut company = jobs.clone();
            company.splice(0..0, paced.then(|| (vec![9], stream.clone())));
            let outputs = run(&engine, &company).into_iter().filter(|output| !paced || output.index >= 2);
            prop_assert!(results(outputs.collect()) == expected);
        }
        prop_assert_eq!(engine.stats().used_blocks, 0);
    }
}

#[test]
fn those_conditions_do_preempt_and_do_hit() {
    for folder in [json!({}), recurrent()].map(|model| folder(&model)) {
        let params = Params {
            max_tokens: Some(200),
            temperature: Some(0.0),
            logprobs: Some(0),
            ..Params::default()
        };
        let jobs: Vec<Job> = (0..4)
            .map(|last| ((0..70).chain([last]).collect(), params.clone()))
            .collect();
        let engine = tightest(&options(&folder));
        let roomy = Engine::start(options(&folder)).unwrap();
        let outputs = run(&engine, &jobs);
        assert!(engine.stats().preemptions > 0);
        assert_eq!(
            run(&roomy, &jobs)
                .iter()
                .map(|output| output.cached_tokens)
                .collect::<Vec<_>>(),
            [0, 64, 64, 64]
        );
        assert!(results(outputs) == alone(&options(&folder), &jobs));
    }
}

#[test]
fn a_dropped_ticket_frees_its_requests() {
    let folder = folder(&json!({}));
    let engine = Engine::start(options(&folder)).unwrap();
    let requests = engine
        .requests(
            vec![vec![1, 2, 3]],
            &Params {
                n: Some(2000),
                stream: true,
                ..Params::default()
            },
        )
        .unwrap();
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
        &[(
            vec![1],
            Params {
                max_tokens: Some(1),
                ..Params::default()
            },
        )],
    );
    assert_eq!((engine.stats().used_blocks, engine.stats().waiting), (0, 0));
}

#[test]
fn a_large_call_does_not_hold_up_a_later_one() {
    let folder = folder(&json!({}));
    let engine = Engine::start(Options {
        max_num_seqs: 4,
        ..options(&folder)
    })
    .unwrap();
    let params = Params {
        max_tokens: Some(50),
        ..Params::default()
    };
    let _large = engine.submit(
        engine
            .requests(
                vec![vec![1]],
                &Params {
                    n: Some(16_000),
                    ..params.clone()
                },
            )
            .unwrap(),
        drop,
    );
    run(&engine, &[(vec![2], params)]);
    assert!(engine.stats().waiting > 0);
}

#[test]
fn guesses_do_come_true_and_change_no_sample() {
    let folder = folder(&recurrent());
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
    let jobs = [(vec![3, 4, 3], params)];
    assert!(results(run(&engine, &jobs)) == alone(&options(&folder), &jobs));
    assert!(engine.stats().confirmed_guesses > 20);
}

#[test]
fn a_model_that_drafts_for_itself_is_right() {
    let folder = folder(&json!({}));
    let options = Options {
        quantization: Some("int8".into()),
        ..options(&folder)
    };
    // The first step of decoding is plain, the second guesses one token, and that leaves none to
    // guess.
    let params = Params {
        temperature: Some(0.0),
        max_tokens: Some(4),
        logprobs: Some(1),
        ..Params::default()
    };
    for prompt in [vec![7], (0..50).collect()] {
        let engine = Engine::start(Options {
            speculation: speculation(Some(&folder)),
            ..options.clone()
        })
        .unwrap();
        let jobs = [(prompt, params.clone())];
        assert!(results(run(&engine, &jobs)) == alone(&options, &jobs));
        assert_eq!(engine.stats().confirmed_guesses, 1);
    }
}
