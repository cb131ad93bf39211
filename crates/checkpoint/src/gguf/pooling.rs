//! Converts GGUF's pooling keys, for embedding models and rerankers.

use ops::Result;
use serde_json::{Map, Value};

use super::metadata::ArchMetadata;

/// llama.cpp's pooling types, by their numbers.
const POOLING_TYPES: [&str; 5] = ["NONE", "MEAN", "CLS", "LAST", "RANK"];

fn pooling_type(keys: &ArchMetadata, key: &str) -> Result<Option<&'static str>> {
    match keys.get::<i64>(key)? {
        // "Unspecified", signed and unsigned.
        None | Some(-1 | 0xffff_ffff) => Ok(None),
        Some(number @ 0..5) => Ok(Some(POOLING_TYPES[number as usize])),
        Some(_) => Err(keys.invalid(key, "from 0 to 4")),
    }
}

pub fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let head = keys.tensor("cls.output.weight");
    let is_bert = keys.architecture == "bert";
    // The converter gives no pooling type to a BERT that ranks.
    let pooling = pooling_type(keys, "pooling_type")?.or(head.filter(|_| is_bert).map(|_| "RANK"));
    config["pooling_type"] = pooling.into();
    if pooling != Some("RANK") {
        return Ok(());
    }
    let Some(head) = head.filter(|_| is_bert || keys.architecture == "qwen3") else {
        let expected = "from 0 to 3: only a bert or qwen3 file with the tensor cls.output can rank. Convert it again";
        return Err(keys.invalid("pooling_type", expected));
    };
    config["classifier_pooling_type"] = match pooling_type(keys, "classifier.pooling_type")? {
        None | Some("CLS") if is_bert => "CLS".into(),
        None | Some("LAST") => "LAST".into(),
        Some("MEAN") => "MEAN".into(),
        Some(_) => {
            return Err(keys.invalid(
                "classifier.pooling_type",
                "1 for the mean, or 3 for the last token",
            ));
        }
    };
    let num_labels = if head.shape.len() == 1 {
        1
    } else {
        head.shape[0]
    };
    if is_bert && num_labels != 1 {
        let expected = "one label: a BERT with more must be in safetensors";
        return Err(keys.invalid("classifier.output_labels", expected));
    }
    config["num_labels"] = num_labels.into();
    let labels = keys
        .get::<Vec<String>>("classifier.output_labels")?
        .unwrap_or_default();
    let labels = labels
        .into_iter()
        .enumerate()
        .map(|(id, label)| (id.to_string(), label.into()));
    config["id2label"] = Map::from_iter(labels).into();
    config["rerank_template"] = keys
        .metadata
        .get::<String>("tokenizer.chat_template.rerank")?
        .into();
    Ok(())
}
