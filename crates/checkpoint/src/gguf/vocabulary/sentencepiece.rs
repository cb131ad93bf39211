//! SentencePiece's models: `llama` is its BPE, and `t5` its Unigram.

use ops::Result;
use serde_json::{Value, json};

use super::Pipeline;
use crate::Config;
use crate::gguf::tokens::{BYTE, GgufVocab, NORMAL};
use crate::tokenizer::{charsmap, merges, pipeline};

const ADD_SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
const CHARSMAP: &str = "tokenizer.ggml.precompiled_charsmap";
const SCORES: &str = "tokenizer.ggml.scores";

fn scores(metadata: &Config, vocab: &GgufVocab) -> Result<Vec<f64>> {
    let count = vocab.tokens.len();
    let scores = metadata
        .get::<Vec<f64>>(SCORES)?
        .unwrap_or_else(|| vec![0.0; count]);
    if scores.len() < count {
        return Err(metadata.invalid(SCORES, &format!("a score for each of {count} tokens")));
    }
    Ok(scores)
}

pub fn bpe<'a>(metadata: &Config, vocab: &'a GgufVocab) -> Result<Pipeline<'a>> {
    let has_prefix = metadata.or(ADD_SPACE_PREFIX, true)?;
    let tokens = vocab.tokens.iter().zip(scores(metadata, vocab)?);
    let normal = tokens.filter(|(token, _)| token.token_type == NORMAL);
    let scored = normal.map(|(token, score)| (&*token.text, score));
    Ok(Pipeline {
        normalizers: pipeline::escape_spaces(has_prefix),
        model: json!({
            "type": "BPE",
            "byte_fallback": true,
            "unk_token": vocab.text("unknown"),
            "fuse_unk": true,
        }),
        merges: Some(merges::by_score(scored, |text| vocab.has(text))),
        decoder: pipeline::sentencepiece_decoder(has_prefix),
        add_bos: true,
        ..Pipeline::default()
    })
}

pub fn unigram(metadata: &Config, vocab: &GgufVocab) -> Result<Pipeline<'static>> {
    let has_prefix = metadata.or(ADD_SPACE_PREFIX, false)?;
    let mut normalizers = Vec::from_iter(precompiled(metadata)?);
    if metadata.or("tokenizer.ggml.remove_extra_whitespaces", false)? {
        normalizers.push(pipeline::remove_extra_spaces());
    }
    normalizers.extend(pipeline::escape_spaces(has_prefix));
    // Splitting changes no token then, and lets a long text be tokenized in windows.
    let stays_in_words = vocab
        .tokens
        .iter()
        .all(|token| !token.text.chars().skip(1).any(|c| c == '▁'));
    let tokens = vocab.tokens.iter().zip(scores(metadata, vocab)?);
    Ok(Pipeline {
        normalizers,
        pre_tokenizers: Vec::from_iter(stays_in_words.then(|| pipeline::metaspace("never", true))),
        model: json!({
            "type": "Unigram",
            "vocab": Value::from_iter(tokens.map(|(token, score)| json!([token.text, score]))),
            "unk_id": vocab.require_id("unknown")?,
            "byte_fallback": vocab.tokens.iter().any(|token| token.token_type == BYTE),
        }),
        decoder: pipeline::sentencepiece_decoder(has_prefix),
        add_eos: true,
        // XLM-RoBERTa has a separator and T5 has none. Older files say no more.
        add_sep: true,
        ..Pipeline::default()
    })
}

fn precompiled(metadata: &Config) -> Result<Option<Value>> {
    // Its bytes may be stored as signed.
    let numbers: Vec<i16> = metadata.or(CHARSMAP, Vec::new())?;
    let bytes = Vec::from_iter(numbers.into_iter().map(|number| number as u8));
    charsmap::normalizer(CHARSMAP, &bytes)
}
