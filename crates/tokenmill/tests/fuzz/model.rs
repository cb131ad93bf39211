//! The JSON files of small models, which run on dummy weights.

use std::path::Path;

use serde_json::{Value, json};

/// Each is an object that maps files' names to their contents. The first is a Llama.
pub fn folders() -> Vec<Value> {
    let configs: Value = include_str!("../../../../tests/configs.json")
        .parse()
        .unwrap();
    let changes = ["decoders", "others"]
        .into_iter()
        .flat_map(|kind| configs[kind].as_array().unwrap());
    let folder = |change: &Value| {
        let mut config = configs["base"].clone();
        config
            .as_object_mut()
            .unwrap()
            .extend(change.as_object().unwrap().clone());
        let mut files = json!({
            "config.json": config,
            "generation_config.json": {"eos_token_id": [256], "top_p": 0.9},
            "tokenizer_config.json": {
                "bos_token": {"content": "</s>"}, "added_tokens_decoder": {"260": {"content": "<tool_call>", "special": true}},
                "chat_template": "{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}{{ tools | length if tools }}{# <think><tool_call> #}",
            },
        });
        if config["vision_config"].is_object() {
            files["preprocessor_config.json"] = json!({"min_pixels": 256, "max_pixels": 4096, "image_std": [0.2, 0.3, 0.4],
                "size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}});
        }
        if config["model_type"] == "bert" {
            files["modules.json"] = json!([{"path": "", "type": "sentence_transformers.models.Transformer"},
                {"path": "pool", "type": "sentence_transformers.models.Pooling"}]);
            files["pool/config.json"] = json!({"pooling_mode_mean_tokens": true});
            files["sentence_bert_config.json"] = json!({"max_seq_length": 30});
        }
        files
    };
    changes.map(folder).collect()
}

/// Adds a tokenizer with a token for each byte.
pub fn write(folder: &Path, files: &Value) {
    let special = ["</s>", "<think>", "</think>", "<|image_pad|>"];
    let names = (0..256)
        .map(|byte| format!("<0x{byte:02X}>"))
        .chain(special.map(String::from));
    let added = special.iter().zip(256..).map(|(name, id)| {
        json!({"id": id, "content": name, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let tokenizer = json!({
        "added_tokens": Value::from_iter(added), "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": Value::from_iter(names.zip(0..)), "merges": [], "byte_fallback": true},
    });
    std::fs::create_dir(folder.join("pool")).unwrap();
    std::fs::write(folder.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    for (name, content) in files.as_object().unwrap() {
        std::fs::write(folder.join(name), content.to_string()).unwrap();
    }
}
