//! The tokenizer's files and the sampling defaults, from GGUF's metadata.

use std::collections::HashMap;

use ops::Result;
use serde_json::{Map, Value, json};

use crate::Config;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
/// Longer pieces get no merges, whose search is quadratic. SentencePiece's own have 16 characters.
const LONGEST_PIECE: usize = 256;
/// A file names one end token, and chat models have several.
const ENDS: [&str; 7] =
    ["<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"];
const OTHERWISE: &str = "; otherwise name a folder that has tokenizer.json with --tokenizer";

/// Each token's text and type.
fn tokens(metadata: &Config) -> Result<Vec<(String, i64)>> {
    let types = metadata.or("tokenizer.ggml.token_type", Vec::new())?.into_iter().chain(std::iter::repeat(NORMAL));
    Ok(metadata.or(TOKENS, Vec::new())?.into_iter().zip(types).collect())
}

fn special<'a>(metadata: &Config, tokens: &'a [(String, i64)], role: &str) -> Option<(u64, &'a str)> {
    let id = metadata.raw(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64()?;
    Some((id, &tokens.get(id as usize)?.0))
}

/// How text is cut into words. A file holds only the name of its way.
fn words(name: &str) -> Option<Value> {
    let bytes = |use_regex| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": use_regex});
    let split = |letters: &str, digits: &str, after_marks: &str| {
        let pattern =
            format!(r"{letters}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|\s+(?!\S)|\s+");
        json!([{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}, bytes(false)])
    };
    let (lead, upper, lower) =
        (r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let letters = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}\p{{L}}+");
    let steps = match name {
        "gpt-2" => json!([bytes(true)]),
        "smollm" => json!([{"type": "Digits", "individual_digits": true}, bytes(true)]),
        "llama3" | "llama-v3" | "llama-bpe" => split(&letters, "{1,3}", ""),
        "qwen2" | "deepseek-r1-qwen" => split(&letters, "", ""),
        "tekken" => split(&format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*"), "", "/"),
        _ => return None,
    };
    Some(json!({"type": "Sequence", "pretokenizers": steps}))
}

/// SentencePiece joins the pair whose result scores best, so its merges are all the ways to cut each piece in two.
fn merges_by_score(tokens: &[(String, i64)], ids: &HashMap<&str, usize>, scores: Vec<f64>) -> Value {
    let mut merges = Vec::new();
    for ((piece, _), score) in
        tokens.iter().zip(scores).filter(|((piece, kind), _)| *kind == NORMAL && piece.len() <= LONGEST_PIECE)
    {
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        merges.extend(
            cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right)).map(|pair| (score, pair)),
        );
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0));
    merges.into_iter().map(|(_, pair)| json!(pair)).collect()
}

pub fn tokenizer(metadata: &Config) -> Result<Value> {
    let (tokens, pre) = (tokens(metadata)?, metadata.or("tokenizer.ggml.pre", String::new())?);
    // Of tokens with one text, the first counts.
    let ids: HashMap<&str, usize> = tokens.iter().enumerate().rev().map(|(id, (text, _))| (&**text, id)).collect();
    let is_recent = matches!(&*pre, "llama3" | "llama-v3" | "llama-bpe" | "tekken");
    let model = metadata.require::<String>("tokenizer.ggml.model")?;
    let mut file = match &*model {
        "gpt2" => {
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
            let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            if metadata.or("tokenizer.ggml.add_space_prefix", true)? {
                normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
                decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            }
            json!({
                "normalizer": {"type": "Sequence", "normalizers": normalizers},
                "decoder": {"type": "Sequence", "decoders": decoders},
                "model": {"merges": merges_by_score(&tokens, &ids, metadata.require("tokenizer.ggml.scores")?), "byte_fallback": true},
            })
        }
        _ => return Err(metadata.invalid("tokenizer.ggml.model", &format!("gpt2 or llama{OTHERWISE}"))),
    };
    file["model"]["type"] = "BPE".into();
    let added = tokens
        .iter()
        .enumerate()
        .filter(|(id, (text, kind))| (UNKNOWN..=USER_DEFINED).contains(kind) && ids[&**text] == *id);
    let added = added.map(|(id, (text, kind))| {
        json!({
            "id": id, "content": text, "special": *kind != USER_DEFINED, "normalized": false, "single_word": false,
            "lstrip": false, "rstrip": false,
        })
    });
    file["added_tokens"] = added.collect();
    file["model"]["vocab"] = json!(ids);
    let adds_bos = metadata.or("tokenizer.ggml.add_bos_token", is_recent || model == "llama")?;
    if let Some((id, bos)) = special(metadata, &tokens, "bos").filter(|_| adds_bos) {
        let pieces = json!([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
        file["post_processor"] = json!({
            "type": "TemplateProcessing", "single": pieces, "pair": pieces,
            "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
        });
    }
    Ok(file)
}

pub fn settings(metadata: &Config) -> Result<Value> {
    let tokens = tokens(metadata)?;
    let text = |role| special(metadata, &tokens, role).map(|(_, text)| text);
    Ok(json!({
        "bos_token": text("bos"), "eos_token": text("eos"), "unk_token": text("unknown"), "pad_token": text("padding"),
        "chat_template": metadata.raw("tokenizer.chat_template"),
    }))
}

pub fn generation(metadata: &Config) -> Result<Value> {
    let tokens = tokens(metadata)?;
    let named = ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(special(metadata, &tokens, role)?.0));
    let usual = tokens.iter().zip(0..).filter(|((text, kind), _)| *kind == CONTROL && ENDS.contains(&&**text));
    let keys = [
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("penalty_repeat", "repetition_penalty"),
    ];
    let given =
        |(key, new): (&str, &str)| Some((new.into(), metadata.raw(&format!("general.sampling.{key}"))?.clone()));
    let mut config: Map<_, _> = keys.into_iter().filter_map(given).collect();
    config.insert("eos_token_id".into(), named.chain(usual.map(|(_, id)| id)).collect());
    Ok(config.into())
}
