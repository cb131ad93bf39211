//! WinoGrande (Sakaguchi et al., 2019): which of two options for a blank makes the rest of the
//! sentence likelier.

use std::path::Path;

use ops::{Result, bail};

use super::metric::{Metric, RatioOfSums};
use super::task::{HubDataset, Item, TaskSpec, argmax};
use crate::data::{Data, DataSpec, Record};

pub const SPEC: TaskSpec = TaskSpec {
    name: "winogrande",
    dataset: HubDataset {
        repo: "allenai/winogrande",
        config: "winogrande_xl",
        split: "validation",
    },
    wanted: WANTED,
    parse_items,
    metrics,
};

const WANTED: DataSpec = DataSpec {
    columns: &["sentence", "option1", "option2", "answer"],
    takes_text: false,
    keeps_blank_rows: false,
};

const FIELDS: &str = "a sentence with a _, option1, option2 and an answer of 1 or 2 (or \
                     context_options, continuation and gold)";

fn parse_items(data: Data, path: &Path) -> Result<Vec<Item>> {
    let Data::Records(records) = data else {
        bail!(
            "bad-data",
            "{} must be JSON Lines, Parquet or a table with a header, in which each record has \
             {FIELDS}",
            path.display()
        );
    };
    records
        .iter()
        .map(|record| {
            from_original_layout(record)
                .or_else(|| from_mosaic_layout(record))
                .ok_or_else(|| record.missing_fields_error(path, FIELDS))
        })
        .collect()
}

/// A sentence with `_` for the blank, and two options.
fn from_original_layout(record: &Record) -> Option<Item> {
    let text = |key| {
        let text = record.text(key)?;
        if record.is_table_row {
            Some(text.trim()).filter(|text| !text.is_empty())
        } else {
            Some(text)
        }
    };
    let (before, after) = text("sentence")?.split_once('_')?;
    let contexts = vec![
        format!("{before}{}", text("option1")?),
        format!("{before}{}", text("option2")?),
    ];
    let answer = match record.integer("answer")? {
        1 => 0,
        2 => 1,
        _ => return None,
    };
    Some(Item::Choice {
        contexts,
        continuation: after.trim().into(),
        answer,
    })
}

/// MosaicML's layout, in which the contexts are already filled in.
fn from_mosaic_layout(record: &Record) -> Option<Item> {
    let mut contexts = Vec::new();
    for context in record.fields.get("context_options")?.as_array()? {
        contexts.push(context.as_str()?.to_owned());
    }
    let answer = record
        .integer("gold")
        .filter(|&gold| gold < contexts.len())?;
    Some(Item::Choice {
        contexts,
        continuation: record.text("continuation")?.trim().into(),
        answer,
    })
}

fn metrics(items: &[Item], logprobs: &[Vec<f64>]) -> Vec<Metric> {
    let mut accuracy = RatioOfSums::new(items.len());
    for (index, item) in items.iter().enumerate() {
        let choice = argmax(&logprobs[index]);
        let is_correct = matches!(*item, Item::Choice { answer, .. } if answer == choice);
        accuracy.add(index, if is_correct { 1.0 } else { 0.0 }, 1.0);
    }
    vec![accuracy.metric("acc")]
}
