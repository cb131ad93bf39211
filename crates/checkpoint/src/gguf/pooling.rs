//! Converts GGUF's pooling keys, for embedding models and rerankers.

use ops::Result;
use serde_json::{Map, Value};

use super::config::ArchMetadata;
use crate::tensor::Tensor;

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

pub fn add_to_config(config: &mut Value, keys: &ArchMetadata, head: Option<&Tensor>) -> Result<()> {
    let pooling = pooling_type(keys, "pooling_type")?;
    config["pooling_type"] = pooling.into();
    if pooling != Some("RANK") {
        return Ok(());
    }
    let Some(head) = head.filter(|_| keys.architecture == "qwen3") else {
        let expected =
            "from 0 to 3: only a qwen3 file with the tensor cls.output can rank. Convert it again";
        return Err(keys.invalid("pooling_type", expected));
    };
    config["classifier_pooling_type"] = match pooling_type(keys, "classifier.pooling_type")? {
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
