//! Weight offloading: a model that does not fit in memory runs from the weight cache.

use std::path::Path;

use config::HostMemory;
use plan::plan;
use serde_json::{Map, json};
use tokenmill_engine::{Engine, Options, Output, Params};
use weight_cache::WeightCache;

/// One layer, and an embedding of 40 MB.
fn write_model(folder: &Path) {
    let config = json!({
        "model_type": "llama",
        "vocab_size": 40_000,
        "hidden_size": 512,
        "intermediate_size": 512,
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "max_position_embeddings": 64,
        "tie_word_embeddings": true,
    });
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();

    let mut tensors = Vec::new();
    for name in ["q", "k", "v", "o"] {
        tensors.push((format!("layers.0.self_attn.{name}_proj"), vec![512, 512]));
    }
    for name in ["gate", "up", "down"] {
        tensors.push((format!("layers.0.mlp.{name}_proj"), vec![512, 512]));
    }
    for name in [
        "layers.0.input_layernorm",
        "layers.0.post_attention_layernorm",
        "norm",
    ] {
        tensors.push((name.into(), vec![512]));
    }
    tensors.push(("embed_tokens".into(), vec![40_000, 512]));

    let mut header = Map::new();
    let mut data = Vec::new();
    let mut random = fastrand::Rng::with_seed(1);
    for (name, shape) in tensors {
        let start = data.len();
        for _ in 0..shape.iter().product::<usize>() {
            let small_bf16 = random.u16(..) & 0x80ff | 0x3d00;
            data.extend(small_bf16.to_le_bytes());
        }
        let entry = json!({"dtype": "BF16", "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(format!("{name}.weight"), entry);
    }
    let header = json!(header).to_string();
    let file = [&header.len().to_le_bytes(), header.as_bytes(), &data].concat();
    std::fs::write(folder.join("model.safetensors"), file).unwrap();
}

fn answer(options: &Options) -> Vec<Output> {
    let engine = Engine::start(options.clone()).unwrap();
    let params = Params {
        seed: Some(1),
        logprobs: Some(1),
        ..Params::default()
    };
    engine
        .generate(engine.requests(vec![vec![5, 6, 7]], &params).unwrap())
        .unwrap()
}

#[test]
fn a_model_larger_than_memory_runs_from_the_cache_with_the_same_answers() {
    let folder = tempfile::tempdir().unwrap();
    write_model(folder.path());
    let cache = WeightCache {
        folder: folder.path().join("cache"),
        limit: 1,
    };
    let roomy = Options {
        skip_tokenizer_init: true,
        max_num_batched_tokens: Some(8),
        device: config::Device::Cpu,
        threads: Some(1),
        weight_cache: Some(cache.clone()),
        ..Options::new(folder.path().to_str().unwrap())
    };
    let expected = answer(&roomy);
    assert!(cache.entries().is_empty());

    let tight = Options {
        host_memory: Some(HostMemory {
            total: 1 << 30,
            available: 40 << 20,
        }),
        ..roomy
    };
    assert!(plan(&tight).unwrap().json()["ranks"][0]["offloaded_bytes"].as_u64() > Some(40 << 20));
    for _ in 0..2 {
        assert!(answer(&tight) == expected);
        assert_eq!(cache.entries().len(), 1);
    }
    let without_cache = Options {
        weight_cache: None,
        ..tight.clone()
    };
    assert!(!plan(&without_cache).unwrap().fits());
    let with_hard_limit = Options {
        memory_limit: Some(40 << 20),
        ..tight
    };
    assert!(!plan(&with_hard_limit).unwrap().fits());
}
