//! What a task is: its data, the windows that it scores, and the metrics of their logprobs.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use checkpoint::HubSettings;
use ops::{Error, Result, bail, error};
use serde_json::Value;

use super::{wikitext, winogrande};
use crate::data::{self, Data, Wanted};
use crate::layerwise::Layerwise;

const KINDS: [&Kind; 2] = [&wikitext::KIND, &winogrande::KIND];

pub struct Kind {
    pub name: &'static str,
    /// The data set on the Hub, its configuration and its split.
    pub hub: [&'static str; 3],
    pub wanted: Wanted,
    pub items: fn(Data, &Path) -> Result<Vec<Item>>,
    /// Given each item's logprob for each of its texts.
    pub metrics: fn(&[Item], &[Vec<f64>]) -> Vec<Metric>,
}

#[derive(Debug, Hash)]
pub enum Item {
    /// Scored whole, and measured by the words and bytes that it had before it was cleaned.
    Document {
        text: String,
        words: usize,
        bytes: usize,
    },
    /// One continuation, scored after each context.
    Choice {
        contexts: Vec<String>,
        continuation: String,
        answer: usize,
    },
}

#[derive(Clone, Debug)]
pub struct Metric {
    pub name: &'static str,
    pub value: f64,
    /// Absent with a single item.
    pub stderr: Option<f64>,
}

/// Tokens of which the last `scored` are predicted, each from those before it.
pub struct Window {
    pub tokens: Vec<u32>,
    pub scored: usize,
    /// Its item, and its text within that.
    pub place: (usize, usize),
}

#[derive(Clone)]
pub struct Task {
    pub(crate) kind: &'static Kind,
    /// In place of the Hub's data.
    pub file: Option<PathBuf>,
}

impl FromStr for Task {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let kind = KINDS.into_iter().find(|kind| kind.name == name.trim());
        kind.map(|kind| Self { kind, file: None }).ok_or_else(|| {
            error!(
                "bad-flag",
                "{name:?} is not a task; choose from {}",
                KINDS.map(|kind| kind.name).join(", ")
            )
        })
    }
}

impl Task {
    pub fn all() -> Vec<Self> {
        KINDS.map(|kind| Self { kind, file: None }).into()
    }

    pub fn name(&self) -> &'static str {
        self.kind.name
    }

    pub(crate) fn items(&self, limit: Option<usize>, hub: &HubSettings) -> Result<Vec<Item>> {
        let name = self.name();
        let [repository, configuration, split] = self.kind.hub;
        let paths = match &self.file {
            Some(file) => vec![file.clone()],
            None => checkpoint::dataset_files(repository, configuration, split, hub).map_err(
                |Error { code, message }| {
                    let cause = message
                        .split_once("; ")
                        .or(message.split_once(". "))
                        .map_or(&*message, |(cause, _)| cause);
                    Error::new(
                        code,
                        format!(
                            "the data of {name} cannot be had: {cause}. Give a file with --data \
                             {name}=FILE"
                        ),
                    )
                },
            )?,
        };
        let mut items = Vec::new();
        for path in &paths {
            items.extend((self.kind.items)(
                data::read(path, &self.kind.wanted)?,
                path,
            )?);
        }
        if items.is_empty() {
            bail!(
                "bad-data",
                "{} has nothing to score for {name}; check the file",
                paths[0].display()
            );
        }
        items.truncate(limit.unwrap_or(usize::MAX));
        Ok(items)
    }
}

impl Item {
    pub fn texts(&self) -> usize {
        match self {
            Self::Document { .. } => 1,
            Self::Choice { contexts, .. } => contexts.len(),
        }
    }

    /// As lm-evaluation-harness cuts them, for a model that reads at most `length` tokens.
    pub fn windows(&self, index: usize, model: &Layerwise, length: usize) -> Result<Vec<Window>> {
        let opening = || {
            let token = model
                .tokenizer()
                .opening()
                .filter(|&token| (token as usize) < model.architecture().vocab_size);
            token.ok_or_else(|| {
                error!(
                    "bad-tokenizer",
                    "a text is scored after the bos_token or eos_token, and tokenizer_config.json \
                     names neither; add one"
                )
            })
        };
        let last = |tokens: &[u32], scored: usize, text: usize| {
            let tokens = tokens[tokens.len().saturating_sub(length + 1)..].to_vec();
            Window {
                scored: scored.min(tokens.len() - 1),
                tokens,
                place: (index, text),
            }
        };
        match self {
            Self::Document { text, .. } => {
                let tokens = [vec![opening()?], model.encode(text, true)?].concat();
                let ends = (1..tokens.len())
                    .step_by(length)
                    .map(|start| (start, tokens.len().min(start + length)));
                Ok(ends
                    .map(|(start, end)| last(&tokens[..end], end - start, 0))
                    .collect())
            }
            Self::Choice {
                contexts,
                continuation,
                ..
            } => {
                let window = |(text, context): (usize, &String)| {
                    let mut tokens = model.encode(context.trim_end(), true)?;
                    let whole = model.encode(&format!("{context} {continuation}"), true)?;
                    let rest = whole.get(tokens.len()..).unwrap_or_default();
                    if tokens.is_empty() {
                        tokens.push(opening()?);
                    }
                    tokens.extend(rest);
                    Ok(last(&tokens, rest.len(), text))
                };
                contexts.iter().enumerate().map(window).collect()
            }
        }
    }

    /// What is reported of one item.
    pub fn sample(&self, logprobs: &[f64]) -> Value {
        match self {
            Self::Document { words, bytes, .. } => {
                serde_json::json!({"logprob": logprobs[0], "words": words, "bytes": bytes})
            }
            Self::Choice { answer, .. } => {
                serde_json::json!({"logprobs": logprobs, "choice": winogrande::choice(logprobs), "answer": answer})
            }
        }
    }
}

/// The ratio of two sums over items, and its standard error with the items as independent draws.
pub fn ratio(pairs: &[(f64, f64)]) -> (f64, Option<f64>) {
    let count = pairs.len() as f64;
    let bottom = pairs.iter().map(|pair| pair.1).sum::<f64>().max(1.0);
    let value = pairs.iter().map(|pair| pair.0).sum::<f64>() / bottom;
    let squares: f64 = pairs
        .iter()
        .map(|(top, bottom)| (top - value * bottom).powi(2))
        .sum();
    (
        value,
        (count > 1.0).then(|| (squares * count / (count - 1.0)).sqrt() / bottom),
    )
}
