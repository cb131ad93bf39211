//! Writes `tokenizer.json` straight from the vocabulary. A `Value` for each token and merge would
//! take longer than loading the weights from the cache.

use ops::{Result, error};
use serde::{Serialize, Serializer};
use serde_json::Value;

use crate::gguf::tokens::GgufVocab;
use crate::tokenizer::merges::Merge;

#[derive(Serialize)]
struct File<'a> {
    #[serde(flatten)]
    steps: &'a Value,
    model: Model<'a>,
}

#[derive(Serialize)]
struct Model<'a> {
    #[serde(flatten)]
    settings: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    vocab: Option<Ids<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    merges: Option<&'a [Merge<'a>]>,
}

/// In the order of the ids, so that a file always gives the same text.
struct Ids<'a>(&'a GgufVocab);

impl Serialize for Ids<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let GgufVocab { tokens, ids, .. } = self.0;
        let all_differ = ids.len() == tokens.len();
        let entries = tokens.iter().map(|token| &token.text).zip(0usize..);
        serializer.collect_map(entries.filter(|&(text, id)| all_differ || ids[text] == id))
    }
}

/// `steps` and `model` are objects. A `model` without a `vocab` gets each token's id.
pub fn write(
    steps: &Value,
    model: &Value,
    vocab: &GgufVocab,
    merges: Option<&[Merge]>,
) -> Result<String> {
    let model = Model {
        settings: model,
        vocab: model.get("vocab").is_none().then_some(Ids(vocab)),
        merges,
    };
    serde_json::to_string(&File { steps, model })
        .map_err(|cause| error!("internal", "the tokenizer cannot be written: {cause}"))
}
