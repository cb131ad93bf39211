//! Converts BERT's `vocab.txt`, which has a token on each line.

use ops::Result;
use serde_json::{Value, json};

use super::files::WORDPIECE;
use super::pipeline::{self, Template};
use super::settings::Settings;
use super::vocab::Vocab;

pub fn convert(text: &str, settings: &mut Settings) -> Result<Value> {
    if settings.resolved_class() != "BertTokenizer" {
        return Err(settings.unknown_class(WORDPIECE, "BertTokenizer"));
    }
    settings.set_defaults(json!({
        "unk_token": "[UNK]", "sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]",
        "mask_token": "[MASK]",
    }));
    let mut vocab = Vocab::new(WORDPIECE, (0..).zip(text.lines()))?;
    settings.add_tokens(&mut vocab);
    let template = Template {
        before: Vec::from_iter(settings.role("cls_token", &vocab)),
        after: Vec::from_iter(settings.role("sep_token", &vocab)),
        before_second: Vec::new(),
        second_type_id: 1,
    };
    let mut model = pipeline::wordpiece(settings.role("unk_token", &vocab).map(|(_, name)| name));
    model["vocab"] = vocab.to_json();
    let config = &settings.config;
    Ok(json!({
        "added_tokens": vocab.added_tokens(),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": config.or("tokenize_chinese_chars", true)?,
            "strip_accents": config.get::<bool>("strip_accents")?,
            "lowercase": config.or("do_lower_case", true)?,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": template.post_processor(),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": model,
    }))
}
