//! The tokenizer model `bert`.

use ops::Result;
use serde_json::json;

use super::{LOWERCASE, Pipeline, STRIP_ACCENTS};
use crate::Config;
use crate::gguf::tokens::GgufVocab;
use crate::tokenizer::pipeline::{self, Template};

pub fn convert(metadata: &Config, vocab: &GgufVocab) -> Result<Pipeline<'static>> {
    let lowercase = metadata.or(LOWERCASE, true)?;
    let token = |role: &str| -> Result<_> {
        let id = vocab.require_id(role)?;
        Ok((id as u32, vocab.tokens[id].text.as_str()))
    };
    let num_types: u32 = metadata.or("tokenizer.ggml.token_type_count", 2)?;
    // As in llama.cpp, these are added whatever the file's `add_…_token` say.
    let template = Template {
        before: vec![token(if vocab.id("cls").is_some() {
            "cls"
        } else {
            "bos"
        })?],
        after: vec![token("seperator")?],
        before_second: Vec::new(),
        second_type_id: u32::from(num_types > 1),
    };
    Ok(Pipeline {
        normalizers: vec![json!({
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "strip_accents": metadata.or(STRIP_ACCENTS, lowercase)?,
            "lowercase": lowercase,
        })],
        pre_tokenizers: vec![json!({"type": "BertPreTokenizer"})],
        model: pipeline::wordpiece(Some(token("unknown")?.1)),
        decoder: json!({
            "type": "WordPiece",
            "prefix": "##",
            "cleanup": metadata.or("tokenizer.ggml.clean_spaces", true)?,
        }),
        post_processor: Some(template.post_processor()),
        ..Pipeline::default()
    })
}
