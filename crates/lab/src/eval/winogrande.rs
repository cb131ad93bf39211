//! WinoGrande: which of two words in a blank makes the rest of the sentence likelier.

use std::path::Path;

use ops::{Result, bail};

use super::task::{Item, Kind, Metric, ratio};
use crate::data::{Data, Record, Wanted};

pub const KIND: Kind = Kind {
    name: "winogrande",
    hub: ["allenai/winogrande", "winogrande_xl", "validation"],
    wanted: WANTED,
    items,
    metrics,
};

const WANTED: Wanted = Wanted {
    columns: &["sentence", "option1", "option2", "answer"],
    takes_text: false,
    keeps_blank_rows: false,
};

const NEEDS: &str = "a sentence with a _, option1, option2 and an answer of 1 or 2 (or \
                     context_options, continuation and gold)";

fn items(data: Data, path: &Path) -> Result<Vec<Item>> {
    let Data::Records(records) = data else {
        bail!(
            "bad-data",
            "{} must be JSON Lines, Parquet or a table with a header, in which each record has \
             {NEEDS}",
            path.display()
        );
    };
    records
        .iter()
        .map(|record| {
            with_blank(record)
                .or_else(|| already_split(record))
                .ok_or_else(|| record.refusal(path, NEEDS))
        })
        .collect()
}

fn with_blank(record: &Record) -> Option<Item> {
    let text = |key| match record.is_row {
        true => record
            .text(key)
            .map(str::trim)
            .filter(|text| !text.is_empty()),
        false => record.text(key),
    };
    let (before, after) = text("sentence")?.split_once('_')?;
    let contexts = vec![
        format!("{before}{}", text("option1")?),
        format!("{before}{}", text("option2")?),
    ];
    let answer = record
        .count("answer")
        .filter(|answer| matches!(answer, 1 | 2))?
        - 1;
    Some(Item::Choice {
        contexts,
        continuation: after.trim().into(),
        answer,
    })
}

/// MosaicML's layout.
fn already_split(record: &Record) -> Option<Item> {
    let contexts = record
        .fields
        .get("context_options")?
        .as_array()?
        .iter()
        .map(|context| context.as_str().map(String::from));
    let contexts: Vec<String> = contexts.collect::<Option<_>>()?;
    let answer = record.count("gold").filter(|&gold| gold < contexts.len())?;
    Some(Item::Choice {
        contexts,
        continuation: record.text("continuation")?.trim().into(),
        answer,
    })
}

/// The first of the likeliest.
pub fn choice(logprobs: &[f64]) -> usize {
    (0..logprobs.len()).fold(0, |best, at| {
        if logprobs[at] > logprobs[best] {
            at
        } else {
            best
        }
    })
}

fn metrics(items: &[Item], logprobs: &[Vec<f64>]) -> Vec<Metric> {
    let is_right = |(item, logprobs): (&Item, &Vec<f64>)| matches!(*item, Item::Choice { answer, .. } if answer == choice(logprobs));
    let (value, stderr) = ratio(
        &items
            .iter()
            .zip(logprobs)
            .map(|pair| (f64::from(is_right(pair)), 1.0))
            .collect::<Vec<_>>(),
    );
    vec![Metric {
        name: "acc",
        value,
        stderr,
    }]
}
