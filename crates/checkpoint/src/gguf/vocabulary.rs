//! Builds `tokenizer.json`, `tokenizer_config.json` and `generation_config.json` from GGUF's
//! metadata.

use std::collections::HashMap;

use ops::Result;
use serde_json::{Map, Value, json};

use super::tokens::{GgufToken, GgufVocab, NORMAL, UNKNOWN, USER_DEFINED};
use crate::Config;

/// Longer pieces get no merges, whose search is quadratic. SentencePiece's own have 16 characters.
const MAX_PIECE_BYTES: usize = 256;
const FIX: &str = "; otherwise name a folder that has tokenizer.json with --tokenizer";

/// The pre-tokenizer that `tokenizer.ggml.pre` names.
fn pre_tokenizer(name: &str) -> Option<Value> {
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let word = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}\p{{L}}+");
    let steps = match name {
        "gpt-2" => json!([byte_level(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, byte_level(true)]),
        "llama3" | "llama-v3" | "llama-bpe" => regex_split(&word, r"\p{N}{1,3}", r"[\r\n]"),
        "qwen2" | "deepseek-r1-qwen" => regex_split(&word, r"\p{N}", r"[\r\n]"),
        "tekken" => {
            let word = format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*");
            regex_split(&word, r"\p{N}", r"[\r\n/]")
        }
        _ => return None,
    };
    Some(json!({"type": "Sequence", "pretokenizers": steps}))
}

fn byte_level(use_regex: bool) -> Value {
    json!({
        "type": "ByteLevel",
        "add_prefix_space": false,
        "trim_offsets": false,
        "use_regex": use_regex,
    })
}

fn regex_split(word: &str, number: &str, after_punctuation: &str) -> Value {
    let punctuation = format!(r" ?[^\s\p{{L}}\p{{N}}]+{after_punctuation}*");
    let pattern = format!(r"{word}|{number}|{punctuation}|\s*[\r\n]+|\s+(?!\S)|\s+");
    json!([
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false},
        byte_level(false),
    ])
}

/// SentencePiece merges the pair whose result has the best score. So its BPE merges are all the
/// ways to split each piece in two, ordered by that piece's score.
fn merges_by_score(tokens: &[GgufToken], ids: &HashMap<&str, usize>, scores: Vec<f64>) -> Value {
    let mut merges = Vec::new();
    for (token, score) in tokens.iter().zip(scores) {
        if token.token_type != NORMAL || token.text.len() > MAX_PIECE_BYTES {
            continue;
        }
        for (index, _) in token.text.char_indices().skip(1) {
            let (left, right) = token.text.split_at(index);
            if ids.contains_key(left) && ids.contains_key(right) {
                merges.push((score, [left, right]));
            }
        }
    }
    merges.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    merges.into_iter().map(|(_, pair)| json!(pair)).collect()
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
    let is_llama3_like = matches!(&*pre, "llama3" | "llama-v3" | "llama-bpe" | "tekken");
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
        "normalizer": pre.contains("qwen").then(|| json!({"type": "NFC"})),
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
        "model": {"merges": merges, "ignore_merges": ignore_merges},
    }))
}

fn sentencepiece_bpe(
    metadata: &Config,
    vocab: &GgufVocab,
    ids: &HashMap<&str, usize>,
) -> Result<Value> {
    fn replace(old: &str, new: &str) -> Value {
        json!({"type": "Replace", "pattern": {"String": old}, "content": new})
    }
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![
        replace("▁", " "),
        json!({"type": "ByteFallback"}),
        json!({"type": "Fuse"}),
    ];
    if metadata.or("tokenizer.ggml.add_space_prefix", true)? {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let scores = metadata.require("tokenizer.ggml.scores")?;
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges_by_score(&vocab.tokens, ids, scores), "byte_fallback": true},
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
    let mut special_tokens = Map::new();
    let mut added = |name: &str, role: &str, default: bool| -> Result<Option<Value>> {
        let is_added = metadata.or(&format!("tokenizer.ggml.add_{name}_token"), default)?;
        let Some(id) = vocab.id(role).filter(|_| is_added) else {
            return Ok(None);
        };
        special_tokens.insert(
            name.into(),
            json!({"id": name, "ids": [id], "tokens": [vocab.tokens[id].text]}),
        );
        Ok(Some(json!({"SpecialToken": {"id": name, "type_id": 0}})))
    };
    let bos = added("bos", "bos", adds_bos_by_default)?;
    let eos = added("eos", "eos", false)?;
    // GGUF's key has this misspelling.
    let sep = added("sep", "seperator", false)?;
    let text = |id: &str| Some(json!({"Sequence": {"id": id, "type_id": 0}}));
    let single: Value = [bos.clone(), text("A"), eos.clone()]
        .into_iter()
        .flatten()
        .collect();
    let pair: Value = [bos, text("A"), eos.clone(), sep, text("B"), eos]
        .into_iter()
        .flatten()
        .collect();
    Ok(json!({
        "type": "TemplateProcessing",
        "single": single,
        "pair": pair,
        "special_tokens": special_tokens,
    }))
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
