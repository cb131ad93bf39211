//! Requests, and the ways in which the tests run them.

use checkpoint::Config;
use config::SpeculativeConfig;
use models::Architecture;
use serde_json::json;
use tempfile::TempDir;
use tokenmill_engine::{Engine, Options, Output, Params};

const MAX_MODEL_LEN: usize = 352;

#[derive(Clone, Debug)]
pub struct Job {
    pub prompt: Vec<u32>,
    pub params: Params,
}

pub fn job(prompt: impl IntoIterator<Item = u32>, params: &Params) -> Job {
    Job {
        prompt: prompt.into_iter().collect(),
        params: params.clone(),
    }
}

pub fn options(model: &TempDir) -> Options {
    Options {
        dummy_weights: true,
        tokenizer_optional: true,
        max_model_len: Some(MAX_MODEL_LEN),
        threads: Some(1),
        ..Options::new(model.path().to_str().unwrap())
    }
}

/// With a draft model, or else by n-gram lookup.
pub fn speculation(draft: Option<&TempDir>) -> Option<SpeculativeConfig> {
    let settings = match draft {
        Some(folder) => json!({"model": folder.path()}),
        None => json!({"method": "ngram"}),
    };
    SpeculativeConfig::from_config(&Config::new("test", settings).unwrap()).unwrap()
}

/// With the model's MTP head, or else with the EAGLE-3 head.
pub fn head_speculation(model: &Architecture, eagle3: &TempDir) -> Option<SpeculativeConfig> {
    let settings = match model.mtp_head {
        Some(_) => json!({"method": "mtp", "back_off": false}),
        None => json!({"model": eagle3.path(), "back_off": false}),
    };
    SpeculativeConfig::from_config(&Config::new("test", settings).unwrap()).unwrap()
}

pub fn run(engine: &Engine, jobs: &[Job]) -> Vec<Output> {
    let requests = jobs.iter().flat_map(|job| {
        engine
            .requests(vec![job.prompt.clone()], &job.params)
            .unwrap()
    });
    engine.generate(requests.collect()).unwrap()
}

/// Without the fields that scheduling may change.
pub fn results(mut outputs: Vec<Output>) -> Vec<Output> {
    for output in &mut outputs {
        output.index = 0;
        output.cached_tokens = 0;
    }
    outputs
}

/// Each job by itself, in one chunk, on one thread, with no prefix caching.
pub fn run_alone(options: &Options, jobs: &[Job]) -> Vec<Output> {
    let engine = Engine::start(Options {
        enable_prefix_caching: false,
        ..options.clone()
    })
    .unwrap();
    results(jobs.chunks(1).flat_map(|job| run(&engine, job)).collect())
}

/// With the smallest KV cache that the engine accepts and keeps any draft head in, to the nearest
/// 4 KiB.
pub fn start_with_smallest_cache(options: &Options) -> Engine {
    let start = |pages: u64| {
        Engine::start(Options {
            kv_cache_memory_bytes: Some(pages << 12),
            ..options.clone()
        })
    };
    let mut too_small = 0;
    let mut enough = 1024;
    let speculates = |engine: Engine| engine.plan().options().speculation.is_some();
    let should_speculate = options.speculation.is_some() && start(enough).is_ok_and(speculates);
    while enough - too_small > 1 {
        let middle = (too_small + enough) / 2;
        if start(middle).is_ok_and(|engine| speculates(engine) == should_speculate) {
            enough = middle;
        } else {
            too_small = middle;
        }
    }
    start(enough).unwrap()
}
