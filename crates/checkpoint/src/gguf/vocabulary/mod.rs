//! Builds `tokenizer.json`, `tokenizer_config.json` and `generation_config.json` from GGUF's
//! metadata.

mod bpe;
mod json;
mod sentencepiece;
mod splits;
#[cfg(test)]
mod tests;
mod wordpiece;

use ops::Result;
use serde_json::{Value, json};

use super::tokens::{GgufVocab, MODEL, UNKNOWN, USER_DEFINED};
use crate::Config;
use crate::tokenizer::merges::Merge;
use crate::tokenizer::pipeline::{self, Template};

const FIX: &str = "; otherwise name a folder that has tokenizer.json with --tokenizer";
const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";

/// What follows from a tokenizer's model. The flags are defaults for keys that a file leaves out.
#[derive(Default)]
struct Pipeline<'a> {
    normalizers: Vec<Value>,
    pre_tokenizers: Vec<Value>,
    /// Without a `vocab`, it gets each token's id.
    model: Value,
    /// Present for BPE.
    merges: Option<Vec<Merge<'a>>>,
    decoder: Value,
    /// Present if no key changes it.
    post_processor: Option<Value>,
    nfc: bool,
    lowercase: bool,
    add_bos: bool,
    add_eos: bool,
    add_sep: bool,
    /// Early Gemma 4 files wrongly have `add_bos_token` off.
    always_adds_bos: bool,
}

pub fn tokenizer(vocab: &GgufVocab) -> Result<String> {
    let metadata = &*vocab.metadata;
    let mut converted = match &*vocab.model {
        "gpt2" | "gemma4" | "whitespace" => bpe::convert(metadata, vocab)?,
        "llama" => sentencepiece::bpe(metadata, vocab)?,
        "t5" => sentencepiece::unigram(metadata, vocab)?,
        "bert" => wordpiece::convert(metadata, vocab)?,
        _ => {
            let expected = format!("gpt2, llama, gemma4, bert, t5 or whitespace{FIX}");
            return Err(metadata.invalid(MODEL, &expected));
        }
    };
    let post_processor = match converted.post_processor.take() {
        Some(fixed) => fixed,
        None => post_processor(metadata, vocab, &converted)?,
    };
    let mut normalizers = unicode_normalizers(metadata, vocab, &converted)?;
    normalizers.extend(converted.normalizers);
    let pre_tokenizers = Some(converted.pre_tokenizers).filter(|steps| !steps.is_empty());
    let mut steps = json!({
        "normalizer": (!normalizers.is_empty()).then(|| pipeline::normalizers(normalizers)),
        "pre_tokenizer": pre_tokenizers.map(pipeline::pre_tokenizers),
        "post_processor": post_processor,
        "decoder": converted.decoder,
    });
    steps["added_tokens"] = added_tokens(vocab);
    json::write(&steps, &converted.model, vocab, converted.merges.as_deref())
}

/// The converter records these steps of the model's own tokenizer.
fn unicode_normalizers(
    metadata: &Config,
    vocab: &GgufVocab,
    defaults: &Pipeline,
) -> Result<Vec<Value>> {
    let mut steps = Vec::new();
    if metadata.or("tokenizer.ggml.normalizer.nfc", defaults.nfc)? {
        steps.push("NFC");
    }
    // BERT's own normalizer does the rest.
    if vocab.model != "bert" {
        if metadata.or(STRIP_ACCENTS, false)? {
            steps.extend(["NFD", "StripAccents"]);
        }
        if metadata.or(LOWERCASE, defaults.lowercase)? {
            steps.push("Lowercase");
        }
    }
    Ok(steps
        .into_iter()
        .map(|step| json!({"type": step}))
        .collect())
}

fn added_tokens(vocab: &GgufVocab) -> Value {
    let mut added = Vec::new();
    for (id, token) in vocab.tokens.iter().enumerate() {
        if (UNKNOWN..=USER_DEFINED).contains(&token.token_type) && vocab.ids[&token.text] == id {
            let is_special = token.token_type != USER_DEFINED;
            added.push(json!({
                "id": id,
                "content": token.text,
                "special": is_special,
                // BERT's added words are matched in either case.
                "normalized": !is_special && vocab.model == "bert",
                "single_word": false,
                "lstrip": vocab.has_lstrip(token),
                "rstrip": vocab.has_rstrip(token),
            }));
        }
    }
    added.into()
}

/// The tokens that go around a text, and around a reranker's pair.
fn post_processor(metadata: &Config, vocab: &GgufVocab, defaults: &Pipeline) -> Result<Value> {
    let is_on =
        |name: &str, default| metadata.or(&format!("tokenizer.ggml.add_{name}_token"), default);
    let added = |role: &str, is_added: bool| {
        let id = vocab.id(role).filter(|_| is_added);
        Vec::from_iter(id.map(|id| (id as u32, &*vocab.tokens[id].text)))
    };
    let template = Template {
        before: added(
            "bos",
            is_on("bos", defaults.add_bos)? || defaults.always_adds_bos,
        ),
        after: added("eos", is_on("eos", defaults.add_eos)?),
        before_second: added("seperator", is_on("sep", defaults.add_sep)?),
        second_type_id: 0,
    };
    Ok(template.post_processor())
}

pub fn tokenizer_config(vocab: &GgufVocab) -> Value {
    let mut config = json!({
        "bos_token": vocab.text("bos"),
        "eos_token": vocab.text("eos"),
        "unk_token": vocab.text("unknown"),
        "pad_token": vocab.text("padding"),
        "chat_template": chat_templates(&vocab.metadata),
    });
    let others = [
        ("sep_token", "seperator"),
        ("cls_token", "cls"),
        ("mask_token", "mask"),
    ]
    .into_iter()
    .filter_map(|(key, role)| Some((key, vocab.id(role)?)));
    for (key, id) in others.chain(vocab.fim_ids.iter().copied()) {
        config[key] = vocab.tokens[id].text.as_str().into();
    }
    config
}

/// One template, or a list of named ones. As in llama.cpp, `tool_use` stands in for a missing
/// default.
fn chat_templates(metadata: &Config) -> Option<Value> {
    let default = metadata
        .raw("tokenizer.chat_template")
        .or(metadata.raw("tokenizer.chat_template.tool_use"))?;
    let mut templates = vec![json!({"name": "default", "template": default})];
    for (key, template) in metadata.entries() {
        if let Some(name) = key.strip_prefix("tokenizer.chat_template.") {
            templates.push(json!({"name": name, "template": template}));
        }
    }
    Some(if templates.len() == 1 {
        default.clone()
    } else {
        templates.into()
    })
}

pub fn generation_config(vocab: &GgufVocab) -> Result<Value> {
    let keys = [
        ("temp", "temperature"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("penalty_repeat", "repetition_penalty"),
        ("mirostat", "mirostat"),
        ("xtc_probability", "xtc_probability"),
    ];
    let metadata = &vocab.metadata;
    let mut suppressed = metadata.get::<Vec<i64>>("tokenizer.ggml.suppress_tokens")?;
    if let Some(ids) = &mut suppressed {
        ids.retain(|id| (0..vocab.tokens.len() as i64).contains(id));
    }
    let mut config = json!({"eos_token_id": vocab.eog_ids, "suppress_tokens": suppressed});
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
