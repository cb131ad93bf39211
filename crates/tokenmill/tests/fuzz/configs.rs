//! Whatever a folder's JSON files say, a model that has started must answer.

use std::collections::HashSet;

use config::{Device, PoolingParams};
use engine::{Engine, Images, Options, Params};
use plan::Check;
use serde_json::Value;
use text::{EncodeOptions, Passage};

use crate::json::{Mutator, NthRandom};
use crate::{ShownOnPanic, fuzz, model};

pub const IMAGE: &str = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAUwAOw==";

fn runs(files: &Value, ranks: usize) -> bool {
    let folder = tempfile::tempdir().unwrap();
    model::write(folder.path(), files);
    let options = Options {
        dummy_weights: true,
        device: Device::Cpu,
        threads: Some(1),
        tensor_parallel_size: ranks,
        max_num_batched_tokens: Some(32),
        max_num_seqs: 2,
        memory_limit: Some(64 << 20),
        weight_cache: None,
        ..Options::new(folder.path().to_str().unwrap())
    };
    Check::run(&options, false).json();
    let Ok(engine) = Engine::start(options) else {
        return false;
    };
    let tokens = (0..40).collect::<Vec<u32>>();
    let params = Params {
        max_tokens: Some(2),
        ..Params::default()
    };
    let images = Images {
        urls: vec![("image".into(), IMAGE.into())],
        ..Images::default()
    };
    let requests = [
        engine.requests(vec![tokens.clone()], &params),
        engine
            .prompt(
                "prompt",
                "a<|image_pad|>",
                &images,
                &EncodeOptions::default(),
            )
            .and_then(|(prompt, _)| engine.requests(vec![prompt], &params)),
        engine.pooling_requests(
            "input",
            vec![Passage {
                tokens,
                second_text: Some(9),
            }],
            PoolingParams::default(),
            &Params::default(),
        ),
    ];
    for error in requests
        .into_iter()
        .flatten()
        .filter_map(|requests| engine.generate(requests).err())
    {
        assert_eq!(error.code, "not-finite", "{error}");
    }
    true
}

/// Random mutations seldom reach a key that only one family has.
#[test]
fn no_size_panics_when_it_is_the_least_odd_or_the_most() {
    let mut tried = HashSet::new();
    for files in model::folders() {
        for (key, value) in files["config.json"].as_object().unwrap() {
            if !value.is_u64() || !tried.insert(key.clone()) {
                continue;
            }
            for size in [1, 7, 1 << 24] {
                let mut files = files.clone();
                files["config.json"][key] = size.into();
                let _shown = ShownOnPanic(&files);
                runs(&files, 1);
            }
        }
    }
}

#[test]
fn mutations_never_panic() {
    let folders = model::folders();
    folders
        .iter()
        .for_each(|files| assert!(runs(files, 1), "{files}"));
    let sources = [
        "models/src",
        "images/src",
        "plan/src/pooling",
        "plan/src/generation_config.rs",
        "checkpoint/src/formats",
    ];
    let mutator = Mutator::new(&sources, &folders);
    fuzz(1500, |random| {
        let mut files = folders.iter().nth_random(random).clone();
        for _ in 0..random.u8(1..4) {
            let file = match random.u8(..3) {
                0 => files
                    .as_object_mut()
                    .unwrap()
                    .values_mut()
                    .nth_random(random),
                _ => &mut files["config.json"],
            };
            mutator.mutate(file, random);
        }
        let _shown = ShownOnPanic(&files);
        runs(&files, if random.u8(..8) == 0 { 2 } else { 1 })
    });
}
