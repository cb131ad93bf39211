//! Every family gets its own seeded cases, in which every setting is drawn at random.

use cpu::Level;
use ops::KvCacheDtype;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{RngSeed, TestCaseResult, TestRunner};
use serde_json::{Value, json};
use tokenmill_engine::{Engine, Options, Params};

use crate::fixtures::{adapter_folder, architecture, decoders, eagle3_folder, model_folder};
use crate::jobs::{
    Job, head_speculation, job, options, results, run, run_alone, speculation,
    start_with_smallest_cache,
};

const CASES_PER_MODEL: u32 = 10;
const ADAPTER: &str = "adapter";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Proposer {
    Ngram,
    DraftModel,
    /// The model's MTP head, or else an EAGLE-3 head.
    DraftHead,
}

/// Settings that may change the answer.
#[derive(Debug)]
struct Arithmetic {
    level: Level,
    quantization: Option<&'static str>,
    kv_cache_dtype: KvCacheDtype,
}

/// Settings that may not.
#[derive(Debug)]
struct Scheduling {
    tensor_parallel_size: usize,
    pipeline_parallel_size: usize,
    max_num_batched_tokens: usize,
    threads: usize,
    has_smallest_cache: bool,
    proposer: Option<Proposer>,
    /// A stream beside the jobs has their prompts chunked by measured time.
    has_stream: bool,
}

prop_compose! {
    fn any_arithmetic()(
        level in select(Level::available()),
        quantization in select(vec![None, None, Some("int8"), Some("int4")]),
        kv_cache_dtype in select(vec![KvCacheDtype::Auto, KvCacheDtype::Fp8, KvCacheDtype::Int8]),
    ) -> Arithmetic {
        Arithmetic { level, quantization, kv_cache_dtype }
    }
}

prop_compose! {
    fn any_scheduling()(
        tensor_parallel_size in select(vec![1, 1, 1, 2, 4]),
        pipeline_parallel_size in select(vec![1, 1, 2, 3]),
        max_num_batched_tokens in select(vec![1, 13, 64, 512]),
        threads in 1..4usize,
        has_smallest_cache: bool,
        proposer in select(vec![
            None,
            None,
            Some(Proposer::Ngram),
            Some(Proposer::DraftModel),
            Some(Proposer::DraftHead),
        ]),
        has_stream: bool,
    ) -> Scheduling {
        Scheduling {
            tensor_parallel_size,
            pipeline_parallel_size,
            max_num_batched_tokens,
            threads,
            has_smallest_cache,
            proposer,
            has_stream,
        }
    }
}

prop_compose! {
    fn any_job()(
        shared_prefix in select(vec![0, 70, 70, 250]),
        suffix in prop::collection::vec(0..301u32, 1..40),
        max_tokens in 1..60i64,
        temperature in select(vec![0.0, 1.0]),
        scores_prompt in prop::bool::weighted(0.3),
        uses_adapter in prop::bool::weighted(0.3),
        seed: u64,
    ) -> Job {
        let params = Params {
            max_tokens: Some(max_tokens),
            temperature: Some(temperature),
            top_p: Some(0.9),
            frequency_penalty: (seed % 3 == 0).then_some(0.3),
            // With few tokens to choose from, draft tokens are accepted.
            allowed_token_ids: (seed % 3 == 1).then(|| vec![3, 4]),
            stop_token_ids: if seed % 5 == 0 { vec![4] } else { Vec::new() },
            min_tokens: Some(max_tokens / 2),
            seed: Some(seed),
            logprobs: Some(2),
            prompt_logprobs: scores_prompt.then_some(1),
            adapter: uses_adapter.then(|| ADAPTER.into()),
            ..Params::default()
        };
        job((0..shared_prefix).chain(suffix), &params)
    }
}

fn check(
    model: &Value,
    arithmetic: Arithmetic,
    scheduling: Scheduling,
    jobs: &[Job],
) -> TestCaseResult {
    let architecture = architecture(model);
    let folder = model_folder(model);
    let adapter = adapter_folder(&architecture);
    let is_quantized = model.get("quantization_config").is_some();
    let plain = Options {
        level: Some(arithmetic.level),
        quantization: arithmetic
            .quantization
            .filter(|_| !is_quantized)
            .map(String::from),
        kv_cache_dtype: match arithmetic.kv_cache_dtype {
            KvCacheDtype::Int8 if architecture.has_mla() => KvCacheDtype::Bf16,
            dtype => dtype,
        },
        adapters: vec![(ADAPTER.into(), adapter.path().display().to_string())],
        ..options(&folder)
    };
    let expected = run_alone(&plain, jobs);

    // The draft model has a smaller vocabulary, a shorter context and a sliding window.
    let draft = model_folder(&json!({
        "model_type": "gemma2", "sliding_window": 64, "vocab_size": 290,
        "max_position_embeddings": 300,
    }));
    let has_draft = scheduling.proposer == Some(Proposer::DraftModel);
    let eagle3 = eagle3_folder(&architecture);
    let has_head = scheduling.proposer == Some(Proposer::DraftHead);
    let max_stages = if has_draft || has_head {
        1
    } else {
        architecture.max_pipeline_parallel_size()
    };
    let scheduled = Options {
        device: config::Device::Cpu,
        tensor_parallel_size: scheduling.tensor_parallel_size,
        pipeline_parallel_size: scheduling.pipeline_parallel_size.min(max_stages),
        max_num_batched_tokens: Some(scheduling.max_num_batched_tokens),
        threads: Some(scheduling.threads),
        speculation: match scheduling.proposer {
            Some(Proposer::DraftHead) => head_speculation(&architecture, &eagle3),
            Some(_) => speculation(has_draft.then_some(&draft)),
            None => None,
        },
        ..plain
    };
    let engine = if scheduling.has_smallest_cache {
        start_with_smallest_cache(&scheduled)
    } else {
        Engine::start(scheduled).unwrap()
    };

    let stream = Params {
        stream: true,
        n: Some(2),
        ignore_eos: true,
        max_tokens: Some(40),
        ..Params::default()
    };
    let mut batch = jobs.to_vec();
    let mut first_index = 0;
    if scheduling.has_stream {
        batch.insert(0, job([9], &stream));
        first_index = 2;
    }
    // The second round hits the first one's prefixes.
    for _ in 0..2 {
        let mut outputs = run(&engine, &batch);
        outputs.retain(|output| output.index >= first_index);
        prop_assert!(results(outputs) == expected);
    }
    prop_assert_eq!(engine.stats().used_blocks, 0);
    Ok(())
}

fn check_models(models: impl Iterator<Item = (usize, Value)>) {
    for (index, model) in models {
        let mut runner = TestRunner::new(ProptestConfig {
            cases: CASES_PER_MODEL,
            rng_seed: RngSeed::Fixed(index as u64),
            failure_persistence: None,
            max_shrink_iters: 20,
            ..ProptestConfig::default()
        });
        let cases = (
            any_arithmetic(),
            any_scheduling(),
            prop::collection::vec(any_job(), 2..7),
        );
        let outcome = runner.run(&cases, |(arithmetic, scheduling, jobs)| {
            check(&model, arithmetic, scheduling, &jobs)
        });
        if let Err(failure) = outcome {
            panic!("{model}: {failure}");
        }
    }
}

#[test]
fn scheduling_changes_no_bit() {
    const THREADS: usize = 2;
    std::thread::scope(|scope| {
        for first in 0..THREADS {
            scope.spawn(move || {
                check_models(
                    decoders()
                        .into_iter()
                        .enumerate()
                        .skip(first)
                        .step_by(THREADS),
                )
            });
        }
    });
}

/// So that no family depends on chance for these.
#[test]
fn every_model_gives_the_same_bits_with_stages_ranks_and_an_adapter() {
    let params = Params {
        max_tokens: Some(8),
        temperature: Some(0.0),
        logprobs: Some(2),
        ..Params::default()
    };
    let adapted = Params {
        adapter: Some(ADAPTER.into()),
        ..params.clone()
    };
    let jobs = [job(0..50, &params), job(0..50, &adapted)];
    for model in decoders() {
        let folder = model_folder(&model);
        let adapter = adapter_folder(&architecture(&model));
        let plain = Options {
            adapters: vec![(ADAPTER.into(), adapter.path().display().to_string())],
            ..options(&folder)
        };
        let expected = run_alone(&plain, &jobs);
        assert_ne!(expected[0].logprobs, expected[1].logprobs, "{model}");

        // Here the adapter comes at run time, into a slot.
        let parallel = Options {
            tensor_parallel_size: 2,
            pipeline_parallel_size: 2,
            max_loras: 1,
            ..options(&folder)
        };
        let engine = Engine::start(parallel).unwrap();
        let (name, path) = &plain.adapters[0];
        engine.adapters().load(name, path, false).unwrap();
        let outputs = run(&engine, &jobs);
        assert!(results(outputs) == expected, "{model}");
    }
}
