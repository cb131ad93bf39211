//! Builds `tokenizer.json`, `tokenizer_config.json` and `generation_config.json` from GGUF's
//! metadata.

use std::collections::HashMap;

use ops::Result;
use serde_json::{Value, json};

use super::tokens::{GgufVocab, NORMAL, UNKNOWN, USER_DEFINED};
use crate::Config;
use crate::tokenizer::merges;
use crate::tokenizer::pipeline::{self, SplitPattern, Template};

const FIX: &str = "; otherwise name a folder that has tokenizer.json with --tokenizer";

/// The pre-tokenizer that `tokenizer.ggml.pre` names.
fn pre_tokenizer(name: &str) -> Option<Value> {
    let gpt2 = pipeline::byte_level(true, false);
    let digits = json!({"type": "Digits", "individual_digits": true});
    Some(match name {
        "gpt-2" => pipeline::pre_tokenizers(vec![gpt2]),
        "smollm" => pipeline::pre_tokenizers(vec![digits, gpt2]),
        "llama3" | "llama-v3" | "llama-bpe" | "lfm2" | "dbrx" => {
            SplitPattern::Llama3.pre_tokenizer(false)
        }
        "qwen2" | "deepseek-r1-qwen" => SplitPattern::Qwen2.pre_tokenizer(false),
        "tekken" => SplitPattern::Tekken.pre_tokenizer(false),
        _ => return None,
    })
}

pub fn tokenizer(metadata: &Config) -> Result<Value> {
    let vocab = GgufVocab::read(metadata)?;
    let pre = metadata.or("tokenizer.ggml.pre", String::new())?;
    // If tokens have the same text, the lowest id wins.
    let ids: HashMap<&str, usize> = vocab
        .tokens
        .iter()
        .enumerate()
        .rev()
        .map(|(id, token)| (&*token.text, id))
        .collect();
    let is_llama3_like = matches!(
        &*pre,
        "llama3" | "llama-v3" | "llama-bpe" | "lfm2" | "tekken"
    );
    let model = metadata.require::<String>("tokenizer.ggml.model")?;
    let mut file = match &*model {
        "gpt2" => byte_level_bpe(metadata, &pre, is_llama3_like)?,
        "llama" => sentencepiece_bpe(metadata, &vocab, &ids)?,
        _ => return Err(metadata.invalid("tokenizer.ggml.model", &format!("gpt2 or llama{FIX}"))),
    };
    file["model"]["type"] = "BPE".into();
    file["added_tokens"] = added_tokens(&vocab, &ids).into();
    file["model"]["vocab"] = json!(ids);
    file["post_processor"] = post_processor(metadata, &vocab, is_llama3_like || model == "llama")?;
    Ok(file)
}

fn byte_level_bpe(metadata: &Config, pre: &str, ignore_merges: bool) -> Result<Value> {
    metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")?;
    let merges = metadata.or::<Vec<String>>("tokenizer.ggml.merges", Vec::new())?;
    let merges: Vec<_> = merges
        .iter()
        .filter_map(|pair| pair.split_once(' '))
        .collect();
    let Some(pre_tokenizer) = pre_tokenizer(pre) else {
        let expected = format!("gpt-2, smollm, llama-bpe, qwen2 or tekken{FIX}");
        return Err(metadata.invalid("tokenizer.ggml.pre", &expected));
    };
    Ok(json!({
        "normalizer": pipeline::nfc(pre.contains("qwen")),
        "pre_tokenizer": pre_tokenizer,
        "decoder": pipeline::byte_level_decoder(),
        "model": {"merges": merges, "ignore_merges": ignore_merges},
    }))
}

fn sentencepiece_bpe(
    metadata: &Config,
    vocab: &GgufVocab,
    ids: &HashMap<&str, usize>,
) -> Result<Value> {
    let has_prefix = metadata.or("tokenizer.ggml.add_space_prefix", true)?;
    let scores: Vec<f64> = metadata.require("tokenizer.ggml.scores")?;
    let tokens = vocab.tokens.iter().zip(scores);
    let normal = tokens.filter(|(token, _)| token.token_type == NORMAL);
    let scored = normal.map(|(token, score)| (&*token.text, score));
    let merges = merges::by_score(scored, |text| ids.contains_key(text));
    Ok(json!({
        "normalizer": pipeline::normalizers(pipeline::escape_spaces(has_prefix)),
        "decoder": pipeline::sentencepiece_decoder(has_prefix),
        "model": {"merges": merges, "byte_fallback": true},
    }))
}

fn added_tokens(vocab: &GgufVocab, ids: &HashMap<&str, usize>) -> Vec<Value> {
    let mut added = Vec::new();
    for (id, token) in vocab.tokens.iter().enumerate() {
        if (UNKNOWN..=USER_DEFINED).contains(&token.token_type) && ids[token.text.as_str()] == id {
            added.push(json!({
                "id": id,
                "content": token.text,
                "special": token.token_type != USER_DEFINED,
                "normalized": false,
                "single_word": false,
                "lstrip": false,
                "rstrip": vocab.has_rstrip(token),
            }));
        }
    }
    added
}

/// The tokens that go around a text, and around a reranker's pair.
fn post_processor(
    metadata: &Config,
    vocab: &GgufVocab,
    adds_bos_by_default: bool,
) -> Result<Value> {
    let added = |name: &str, role: &str, default: bool| -> Result<Vec<_>> {
        let is_added = metadata.or(&format!("tokenizer.ggml.add_{name}_token"), default)?;
        let id = vocab.id(role).filter(|_| is_added);
        Ok(Vec::from_iter(
            id.map(|id| (id as u32, &*vocab.tokens[id].text)),
        ))
    };
    let template = Template {
        before: added("bos", "bos", adds_bos_by_default)?,
        after: added("eos", "eos", false)?,
        // GGUF's key has this misspelling.
        before_second: added("sep", "seperator", false)?,
        second_type_id: 0,
    };
    Ok(template.post_processor())
}

pub fn tokenizer_config(metadata: &Config) -> Result<Value> {
    let vocab = GgufVocab::read(metadata)?;
    let mut templates = metadata.raw("tokenizer.chat_template").cloned();
    if let Some(default) = &templates
        && let Some(tool_use) = metadata.raw("tokenizer.chat_template.tool_use")
    {
        templates = Some(json!([
            {"name": "default", "template": default},
            {"name": "tool_use", "template": tool_use},
        ]));
    }
    Ok(json!({
        "bos_token": vocab.text("bos"),
        "eos_token": vocab.text("eos"),
        "unk_token": vocab.text("unknown"),
        "pad_token": vocab.text("padding"),
        "chat_template": templates,
    }))
}

pub fn generation_config(metadata: &Config) -> Result<Value> {
    let keys = [
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("penalty_repeat", "repetition_penalty"),
        ("mirostat", "mirostat"),
        ("xtc_probability", "xtc_probability"),
    ];
    let mut config = json!({
        "eos_token_id": GgufVocab::read(metadata)?.eog_ids,
        "suppress_tokens": metadata.raw("tokenizer.ggml.suppress_tokens"),
    });
    for (key, hf_key) in keys {
        config[hf_key] = metadata
            .raw(&format!("general.sampling.{key}"))
            .cloned()
            .into();
    }
    if metadata.get::<i64>("general.sampling.penalty_last_n")? == Some(0) {
        config["repetition_penalty"] = Value::Null;
    }
    Ok(config)
}
