//! The tokenizer models that list their merges: `gpt2`, `gemma4` and `whitespace`.

use ops::Result;
use serde_json::json;

use super::{FIX, Pipeline, splits};
use crate::Config;
use crate::gguf::tokens::{GgufVocab, PRE};
use crate::tokenizer::merges::Merge;
use crate::tokenizer::pipeline;

const MERGES: &str = "tokenizer.ggml.merges";
const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";

/// These add BOS unless the file says otherwise.
const LIKE_LLAMA3: &[&str] = &[
    "falcon-h1",
    "falcon3",
    "jina-v5-nano",
    "lfm2",
    "llama-bpe",
    "llama-v3",
    "llama3",
    "midm-2.0",
    "nemotron-3.5-embed",
    "pixtral",
    "tekken",
    "tekken-num3",
];
/// With those, these take a word whole if it is a token.
const IGNORE_MERGES: &[&str] = &[
    "glm4",
    "glm5",
    "granite-embed-multi-97m",
    "inkling2",
    "minicpm5",
    "youtu",
];
const LIKE_ROBERTA: &[&str] = &["jina-v1-en", "jina-v2-code", "roberta-bpe"];
const LIKE_GEMMA4: &[&str] = &["gemma4", "granite-embed-multi-311m"];
/// With those, these have characters for tokens, and `▁` for a space.
const METASPACE: &[&str] = &["domyn-small", "mmbert", "sarvam-moe"];
/// Older files do not record these tokenizers' normalizer.
const NFC: &[&str] = &["deepseek-r1-qwen", "qwen2"];

pub fn convert<'a>(metadata: &'a Config, vocab: &GgufVocab) -> Result<Pipeline<'a>> {
    let pre = vocab.pre.as_str();
    let Some(regexes) = splits::regexes(pre) else {
        let expected = format!("one that llama.cpp knows, such as llama-bpe or qwen2{FIX}");
        return Err(metadata.invalid(PRE, &expected));
    };
    if pre == "default" {
        tracing::warn!(
            "the GGUF file does not say how its tokenizer splits words ({PRE}), so answers may be \
             worse; convert it again{FIX}"
        );
    }
    let mut converted = Pipeline {
        pre_tokenizers: regexes
            .iter()
            .map(|regex| pipeline::isolate(regex))
            .collect(),
        model: json!({
            "type": "BPE",
            "ignore_merges": LIKE_LLAMA3.contains(&pre) || IGNORE_MERGES.contains(&pre),
        }),
        merges: Some(merges(metadata, vocab)?),
        nfc: NFC.contains(&pre),
        add_bos: LIKE_LLAMA3.contains(&pre) || pre == "chameleon",
        add_sep: LIKE_ROBERTA.contains(&pre),
        always_adds_bos: LIKE_GEMMA4.contains(&pre),
        ..Pipeline::default()
    };
    if LIKE_GEMMA4.contains(&pre) || METASPACE.contains(&pre) {
        use_metaspace(&mut converted, metadata, pre)?;
        return Ok(converted);
    }
    metadata.expect(PREPEND_SCHEME, "never")?;
    match pre {
        "whitespace" => {
            converted.pre_tokenizers = vec![json!({"type": "WhitespaceSplit"})];
            converted.model["byte_fallback"] = true.into();
            converted.decoder = pipeline::sentencepiece_decoder(false);
        }
        "soprano" => {
            converted.lowercase = true;
            converted.normalizers = vec![pipeline::replace_regex(r"\s+", " ")];
            converted.model["unk_token"] = vocab.text("unknown").into();
            converted.decoder = json!({"type": "Fuse"});
        }
        _ => {
            if pre == "nemotron-3.5-embed" {
                converted.normalizers = vec![pipeline::replace_regex(r"(?<=[\[<])\x{200C}", "")];
            }
            converted
                .pre_tokenizers
                .push(pipeline::byte_level(false, false));
            converted.decoder = pipeline::byte_level_decoder();
        }
    }
    Ok(converted)
}

fn use_metaspace(converted: &mut Pipeline, metadata: &Config, pre: &str) -> Result<()> {
    let is_mmbert = pre == "mmbert";
    let default = if is_mmbert { "always" } else { "never" };
    let scheme = metadata.or(PREPEND_SCHEME, default.to_string())?;
    if !["never", "first", "always"].contains(&scheme.as_str()) {
        return Err(metadata.invalid(PREPEND_SCHEME, "never, first or always"));
    }
    converted
        .pre_tokenizers
        .insert(0, pipeline::metaspace(&scheme, is_mmbert));
    converted.model["byte_fallback"] = true.into();
    converted.decoder = pipeline::sentencepiece_decoder(scheme != "never");
    Ok(())
}

/// The library refuses a merge that is not of two tokens into a third. llama.cpp loads such files.
fn merges<'a>(metadata: &'a Config, vocab: &GgufVocab) -> Result<Vec<Merge<'a>>> {
    let Some(lines) = metadata.raw(MERGES) else {
        return Ok(Vec::new());
    };
    let invalid = || metadata.invalid(MERGES, "a list of strings");
    let mut merges = Vec::new();
    let mut joined = String::new();
    for line in lines.as_array().ok_or_else(invalid)? {
        let line = line.as_str().ok_or_else(invalid)?;
        // The left token may be a space itself.
        let Some((space, _)) = line.char_indices().skip(1).find(|&(_, c)| c == ' ') else {
            continue;
        };
        let pair = [&line[..space], &line[space + 1..]];
        joined.clear();
        joined.extend(pair);
        if pair.iter().all(|text| vocab.has(text)) && vocab.has(&joined) {
            merges.push(pair);
        }
    }
    Ok(merges)
}
