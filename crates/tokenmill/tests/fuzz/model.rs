//! The JSON files of small models, which run on dummy weights.

use std::path::Path;

use serde_json::{Value, json};

const CHAT_TEMPLATE: &str = "\
    {% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}\
    {% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{# <think><tool_call> #}";
const SPECIAL_TOKENS: [&str; 4] = ["</s>", "<think>", "</think>", "<|image_pad|>"];

/// One object for each model, which maps file names to their contents. The first is a Llama.
pub fn folders() -> Vec<Value> {
    let configs: Value = include_str!("../../../../tests/configs.json")
        .parse()
        .unwrap();
    let mut folders = Vec::new();
    for kind in ["decoders", "others"] {
        for overrides in configs[kind].as_array().unwrap() {
            let mut config = configs["base"].as_object().unwrap().clone();
            config.extend(overrides.as_object().unwrap().clone());
            folders.push(files_for(config.into()));
        }
    }
    folders
}

fn files_for(config: Value) -> Value {
    let mut files = json!({
        "config.json": config,
        "generation_config.json": {"eos_token_id": [256], "top_p": 0.9},
        "tokenizer_config.json": {
            "bos_token": {"content": "</s>"},
            "added_tokens_decoder": {"260": {"content": "<tool_call>", "special": true}},
            "chat_template": CHAT_TEMPLATE,
        },
    });
    if config["vision_config"].is_object() {
        files["preprocessor_config.json"] = json!({
            "min_pixels": 256,
            "max_pixels": 4096,
            "image_std": [0.2, 0.3, 0.4],
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        });
    }
    if config["model_type"] == "bert" {
        files["modules.json"] = json!([
            {"path": "", "type": "sentence_transformers.models.Transformer"},
            {"path": "pool", "type": "sentence_transformers.models.Pooling"},
        ]);
        files["pool/config.json"] = json!({"pooling_mode_mean_tokens": true});
        files["sentence_bert_config.json"] = json!({"max_seq_length": 30});
    }
    files
}

/// A tokenizer with a token for each byte, followed by the special tokens.
fn byte_tokenizer() -> Value {
    let mut vocab = serde_json::Map::new();
    for byte in 0..256 {
        vocab.insert(format!("<0x{byte:02X}>"), byte.into());
    }
    let mut added_tokens = Vec::new();
    for content in SPECIAL_TOKENS {
        let id = vocab.len();
        vocab.insert(content.into(), id.into());
        added_tokens.push(json!({
            "id": id,
            "content": content,
            "special": true,
            "single_word": false,
            "lstrip": false,
            "rstrip": false,
            "normalized": false,
        }));
    }
    json!({
        "added_tokens": added_tokens,
        "decoder": {"type": "ByteFallback"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
    })
}

/// Writes `files`, and a tokenizer.
pub fn write(folder: &Path, files: &Value) {
    std::fs::create_dir(folder.join("pool")).unwrap();
    std::fs::write(folder.join("tokenizer.json"), byte_tokenizer().to_string()).unwrap();
    for (name, content) in files.as_object().unwrap() {
        std::fs::write(folder.join(name), content.to_string()).unwrap();
    }
}
