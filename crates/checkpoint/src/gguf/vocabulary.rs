//! The tokenizer's files and the sampling defaults, from GGUF's metadata.

use std::collections::HashMap;

use ops::Result;
use serde_json::{Map, Value, json};

use super::tokens::{NORMAL, Token, Tokens, UNKNOWN, USER_DEFINED};
use crate::Config;

/// Longer pieces get no merges, whose search is quadratic. SentencePiece's own have 16 characters.
const LONGEST_PIECE: usize = 256;
const OTHERWISE: &str = "; otherwise name a folder that has tokenizer.json with --tokenizer";

/// How text is cut into words. A file holds only the name of its way.
fn words(name: &str) -> Option<Value> {
    let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let split = |letters: &str, digits: &str, after_marks: &str| {
        let pattern = format!(
            r"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}, bytes(false)])
    };
    let lead = r"[^\r\n\p{L}\p{N}]?";
    let upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let letters = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}\p{{L}}+");
    let steps = match name {
        "gpt-2" => json!([bytes(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
        "llama3" | "llama-v3" | "llama-bpe" => split(&letters, "{1,3}", ""),
        "qwen2" | "deepseek-r1-qwen" => split(&letters, "", ""),
        "tekken" => split(
            &format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*"),
            "",
            "/",
        ),
        _ => return None,
    };
    Some(json!({"type": "Sequence", "pretokenizers": steps}))
}

/// SentencePiece joins the pair whose result scores best, so its merges are all the ways to cut
/// each piece in two.
fn merges_by_score(tokens: &[Token], ids: &HashMap<&str, usize>, scores: Vec<f64>) -> Value {
    let mut merges = Vec::new();
    for (Token { text: piece, kind }, score) in tokens.iter().zip(scores) {
        if *kind != NORMAL || piece.len() > LONGEST_PIECE {
            continue;
        }
        let cuts = piece
            .char_indices()
            .skip(1)
            .map(|(at, _)| piece.split_at(at));
        merges.extend(
            cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right))
                .map(|pair| (score, pair)),
        );
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    merges.into_iter().map(|(_, pair)| json!(pair)).collect()
}

pub fn tokenizer(metadata: &Config) -> Result<Value> {
    let tokens = Tokens::read(metadata)?;
    let pre = metadata.or("tokenizer.ggml.pre", String::new())?;
    // Of tokens with one text, the first counts.
    let ids: HashMap<&str, usize> = tokens
        .all
        .iter()
        .enumerate()
        .rev()
        .map(|(id, token)| (&*token.text, id))
        .collect();
    let is_recent = matches!(&*pre, "llama3" | "llama-v3" | "llama-bpe" | "tekken");
    let model = metadata.require::<String>("tokenizer.ggml.model")?;
    let mut file = match &*model {
        "gpt2" => {
            metadata.expect("tokenizer.ggml.metaspace.prepend_scheme", "never")?;
            let known = format!("gpt-2, smollm, llama-bpe, qwen2 or tekken{OTHERWISE}");
            let merges = metadata.or::<Vec<String>>("tokenizer.ggml.merges", Vec::new())?;
            json!({
                "normalizer": pre.contains("qwen").then(|| json!({"type": "NFC"})),
                "pre_tokenizer": words(&pre).ok_or_else(|| metadata.invalid("tokenizer.ggml.pre", &known))?,
                "decoder": {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false},
                "model": {"merges": Vec::from_iter(merges.iter().filter_map(|pair| pair.split_once(' '))), "ignore_merges": is_recent},
            })
        }
        "llama" => {
            let replace = |old: &str, new: &str| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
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
            json!({
                "normalizer": {"type": "Sequence", "normalizers": normalizers},
                "decoder": {"type": "Sequence", "decoders": decoders},
                "model": {"merges": merges_by_score(&tokens.all, &ids, metadata.require("tokenizer.ggml.scores")?), "byte_fallback": true},
            })
        }
        _ => {
            return Err(
                metadata.invalid("tokenizer.ggml.model", &format!("gpt2 or llama{OTHERWISE}"))
            );
        }
    };
    file["model"]["type"] = "BPE".into();
    let mut added = Vec::new();
    for (id, token) in tokens.all.iter().enumerate() {
        if (UNKNOWN..=USER_DEFINED).contains(&token.kind) && ids[token.text.as_str()] == id {
            added.push(json!({
                "id": id, "content": token.text, "special": token.kind != USER_DEFINED, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": tokens.strips_after(token),
            }));
        }
    }
    file["added_tokens"] = added.into();
    file["model"]["vocab"] = json!(ids);
    file["post_processor"] = post_processor(metadata, &tokens, is_recent || model == "llama")?;
    Ok(file)
}

/// The tokens that go around a text, and around a reranker's pair.
fn post_processor(metadata: &Config, tokens: &Tokens, usually_adds_bos: bool) -> Result<Value> {
    let mut special_tokens = Map::new();
    let mut added = |name: &str, role: &str, default: bool| -> Result<Option<Value>> {
        let is_added = metadata.or(&format!("tokenizer.ggml.add_{name}_token"), default)?;
        let Some(id) = tokens.id(role).filter(|_| is_added) else {
            return Ok(None);
        };
        special_tokens.insert(
            name.into(),
            json!({"id": name, "ids": [id], "tokens": [tokens.all[id].text]}),
        );
        Ok(Some(json!({"SpecialToken": {"id": name, "type_id": 0}})))
    };
    let bos = added("bos", "bos", usually_adds_bos)?;
    let eos = added("eos", "eos", false)?;
    // The format spells it so.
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
    Ok(
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special_tokens}),
    )
}

pub fn settings(metadata: &Config) -> Result<Value> {
    let tokens = Tokens::read(metadata)?;
    let mut templates = metadata.raw("tokenizer.chat_template").cloned();
    if let Some(default) = &templates
        && let Some(tool_use) = metadata.raw("tokenizer.chat_template.tool_use")
    {
        templates = Some(
            json!([{"name": "default", "template": default}, {"name": "tool_use", "template": tool_use}]),
        );
    }
    Ok(json!({
        "bos_token": tokens.text("bos"), "eos_token": tokens.text("eos"), "unk_token": tokens.text("unknown"),
        "pad_token": tokens.text("padding"), "chat_template": templates,
    }))
}

pub fn generation(metadata: &Config) -> Result<Value> {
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
        "eos_token_id": Tokens::read(metadata)?.ends,
        "suppress_tokens": metadata.raw("tokenizer.ggml.suppress_tokens"),
    });
    for (key, new) in keys {
        config[new] = metadata
            .raw(&format!("general.sampling.{key}"))
            .cloned()
            .into();
    }
    if metadata.get::<i64>("general.sampling.penalty_last_n")? == Some(0) {
        config["repetition_penalty"] = Value::Null;
    }
    Ok(config)
}
