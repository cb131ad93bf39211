//! Prefixes on disk give the same bits, and only to the model that computed them.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Duration;

use checkpoint::Config;
use cpu::Level;
use ops::{Float, KvCacheDtype};
use serde_json::json;
use tempfile::{TempDir, tempdir};
use tokenmill_engine::{Engine, Event, Options, Params};

use crate::fixtures::{adapter_folder, architecture, decoders, model_folder};
use crate::jobs::{
    Job, job, options, results, run, run_alone, speculation, start_with_smallest_cache,
};

fn greedy() -> Params {
    Params {
        max_tokens: Some(4),
        temperature: Some(0.0),
        logprobs: Some(2),
        ..Params::default()
    }
}

fn on_disk(model: &TempDir, cache: &TempDir) -> Options {
    Options {
        kv_cache_dir: Some(cache.path().into()),
        ..options(model)
    }
}

fn cached_tokens(engine: &Engine, job: &Job) -> usize {
    run(engine, std::slice::from_ref(job))[0].cached_tokens
}

fn cached_at_start(options: &Options, job: &Job) -> usize {
    cached_tokens(&Engine::start(options.clone()).unwrap(), job)
}

#[test]
fn every_model_restores_the_same_bits_on_its_ranks_and_stages() {
    let jobs = [job(0..140, &greedy())];
    for (index, model) in decoders().into_iter().enumerate() {
        let folder = model_folder(&model);
        let cache = tempdir().unwrap();
        let options = Options {
            tensor_parallel_size: 1 + index % 2,
            pipeline_parallel_size: 1 + index / 2 % 2,
            max_num_batched_tokens: Some(50),
            ..on_disk(&folder, &cache)
        };
        let computed = run(&Engine::start(options.clone()).unwrap(), &jobs);
        let restored = run(&Engine::start(options).unwrap(), &jobs);
        assert_eq!(computed[0].cached_tokens, 0, "{model}");
        assert_eq!(restored[0].cached_tokens, 128, "{model}");
        assert!(results(restored) == results(computed), "{model}");
    }
}

#[test]
fn evicted_prefixes_come_back_also_under_speculation() {
    let draft = model_folder(&json!({}));
    let jobs = [job(0..290, &greedy()), job(1..291, &greedy())];
    for (model, draft) in [(json!({}), Some(&draft)), (crate::recurrent(), None)] {
        let folder = model_folder(&model);
        let cache = tempdir().unwrap();
        let expected = run_alone(&options(&folder), &jobs);
        let engine = start_with_smallest_cache(&Options {
            speculation: speculation(draft),
            ..on_disk(&folder, &cache)
        });
        for job in &jobs {
            assert_eq!(cached_tokens(&engine, job), 0);
        }
        engine.flush_prefixes();
        let (sender, restored) = channel();
        engine.observe(Arc::new(move |event| {
            if let Event::Started {
                restored_tokens, ..
            } = event
            {
                _ = sender.send(restored_tokens);
            }
        }));
        let outputs = run(&engine, &jobs[..1]);
        assert_eq!(outputs[0].cached_tokens, 288);
        assert!(restored.recv().unwrap() > 0);
        assert!(results(outputs) == expected[..1]);
    }
}

#[test]
fn replicas_share_the_disk() {
    let folder = model_folder(&json!({}));
    let cache = tempdir().unwrap();
    let engine = Engine::start(Options {
        data_parallel_size: 2,
        ..on_disk(&folder, &cache)
    })
    .unwrap();
    let on_rank = |rank| {
        let params = Params {
            replica: Some(rank),
            ..greedy()
        };
        job(0..70, &params)
    };
    assert_eq!(cached_tokens(&engine, &on_rank(0)), 0);
    engine.flush_prefixes();
    assert_eq!(cached_tokens(&engine, &on_rank(1)), 64);
}

#[test]
fn whatever_shapes_the_keys_keeps_prefixes_apart() {
    let folder = model_folder(&json!({}));
    let cache = tempdir().unwrap();
    let base = on_disk(&folder, &cache);
    let plain = job(0..70, &greedy());
    assert_eq!(cached_at_start(&base, &plain), 0);

    let changes: [fn(&mut Options); 6] = [
        |options| options.quantization = Some("int8".into()),
        |options| options.dtype = Some(Float::F16),
        |options| options.kv_cache_dtype = KvCacheDtype::Fp8,
        |options| options.kv_cache_dtype = KvCacheDtype::Int8,
        |options| options.tensor_parallel_size = 2,
        |options| options.hf_overrides = Config::new("test", json!({"rope_theta": 77.0})).unwrap(),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut options = base.clone();
        change(&mut options);
        assert_eq!(cached_at_start(&options, &plain), 0, "change {index}");
    }
    let chosen = Level::chosen().unwrap();
    for level in Level::available() {
        let options = Options {
            level: Some(level),
            ..base.clone()
        };
        assert_eq!(cached_at_start(&options, &plain) > 0, level == chosen);
    }
    let salted = Params {
        cache_salt: "salt".into(),
        ..greedy()
    };
    assert_eq!(cached_at_start(&base, &job(0..70, &salted)), 0);

    let rescheduled = Options {
        threads: Some(2),
        max_num_batched_tokens: Some(13),
        max_model_len: Some(100),
        ..base
    };
    assert_eq!(cached_at_start(&rescheduled, &plain), 64);
}

#[test]
fn an_adapter_is_keyed_by_its_content() {
    let folder = model_folder(&json!({}));
    let cache = tempdir().unwrap();
    let adapter = adapter_folder(&architecture(&json!({})));
    let cached_as = |name: &str| {
        let options = Options {
            adapters: vec![(name.into(), adapter.path().display().to_string())],
            ..on_disk(&folder, &cache)
        };
        let params = Params {
            adapter: Some(name.into()),
            ..greedy()
        };
        cached_at_start(&options, &job(0..70, &params))
    };
    assert_eq!(cached_as("first"), 0);
    assert_eq!(cached_as("renamed"), 64);

    let weights = adapter.path().join("adapter_model.safetensors");
    let mut bytes = std::fs::read(&weights).unwrap();
    let last_value = bytes.len() - 4;
    bytes[last_value] ^= 1;
    std::fs::write(weights, bytes).unwrap();
    assert_eq!(cached_as("first"), 0);
}

#[test]
fn a_reset_fails_while_requests_run() {
    let folder = model_folder(&json!({}));
    let engine = Engine::start(options(&folder)).unwrap();
    let endless = Params {
        n: Some(2000),
        stream: true,
        ignore_eos: true,
        ..Params::default()
    };
    let requests = engine.requests(vec![vec![1, 2, 3]], &endless).unwrap();
    let (sender, outputs) = channel();
    let _ticket = engine.submit(requests, move |output| _ = sender.send(output));
    outputs.recv().unwrap();
    assert!(!engine.reset_prefix_cache(false, false));
    assert!(engine.reset_prefix_cache(true, false));
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn resets_change_no_bit_of_running_requests() {
    let folder = model_folder(&crate::recurrent());
    let cache = tempdir().unwrap();
    let params = Params {
        max_tokens: Some(60),
        ignore_eos: true,
        ..greedy()
    };
    let jobs = [job(0..70, &params)];
    let engine = Engine::start(Options {
        pipeline_parallel_size: 2,
        ..on_disk(&folder, &cache)
    })
    .unwrap();
    let requests = engine.requests(vec![jobs[0].prompt.clone()], &params);
    let (sender, outputs) = channel();
    let _ticket = engine.submit(requests.unwrap(), move |output| _ = sender.send(output));
    for round in 0..20 {
        std::thread::sleep(Duration::from_millis(2));
        assert!(engine.reset_prefix_cache(true, round % 2 == 0));
    }
    let output = outputs.recv().unwrap();
    assert!(results(vec![output]) == run_alone(&options(&folder), &jobs));
}
