//! Evaluation tasks: their data, the token windows that they score, and their metrics.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use checkpoint::HubSettings;
use ops::{Error, Result, bail, error};
use serde::Serialize;

use super::metric::Metric;
use super::{wikitext, winogrande};
use crate::data::{self, Data, DataSpec};
use crate::layerwise::Layerwise;

const TASKS: [&TaskSpec; 2] = [&wikitext::SPEC, &winogrande::SPEC];

pub struct TaskSpec {
    pub name: &'static str,
    pub dataset: HubDataset,
    pub wanted: DataSpec,
    pub parse_items: fn(Data, &Path) -> Result<Vec<Item>>,
    /// Takes the items, and the logprob of each of their texts.
    pub metrics: fn(&[Item], &[Vec<f64>]) -> Vec<Metric>,
}

pub struct HubDataset {
    pub repo: &'static str,
    pub config: &'static str,
    pub split: &'static str,
}

#[derive(Debug, Hash)]
pub enum Item {
    /// The harness's `loglikelihood_rolling`. Words and bytes are counted before detokenizing.
    Document {
        text: String,
        words: usize,
        bytes: usize,
    },
    /// The harness's `multiple_choice`, with one continuation that is scored after each context.
    Choice {
        contexts: Vec<String>,
        continuation: String,
        answer: usize,
    },
}

/// What `--log-samples` reports for an item.
#[derive(Serialize)]
#[serde(untagged)]
pub enum LoggedSample {
    Document {
        logprob: f64,
        words: usize,
        bytes: usize,
    },
    Choice {
        logprobs: Vec<f64>,
        choice: usize,
        answer: usize,
    },
}

/// A sequence whose last `scored` tokens are scored, each given the tokens before it.
pub struct Window {
    pub tokens: Vec<u32>,
    pub scored: usize,
    pub item_index: usize,
    /// Which of the item's texts this belongs to.
    pub text_index: usize,
}

#[derive(Clone)]
pub struct Task {
    pub(crate) spec: &'static TaskSpec,
    /// Overrides the dataset on the Hub.
    pub file: Option<PathBuf>,
}

impl FromStr for Task {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let Some(spec) = TASKS.into_iter().find(|spec| spec.name == name.trim()) else {
            let names = TASKS.map(|spec| spec.name).join(", ");
            bail!("bad-flag", "{name:?} is not a task; choose from {names}");
        };
        Ok(Self { spec, file: None })
    }
}

impl Task {
    pub fn all() -> Vec<Self> {
        TASKS.map(|spec| Self { spec, file: None }).into()
    }

    pub fn name(&self) -> &'static str {
        self.spec.name
    }

    pub(crate) fn load_items(&self, limit: Option<usize>, hub: &HubSettings) -> Result<Vec<Item>> {
        let paths = match &self.file {
            Some(file) => vec![file.clone()],
            None => self.download(hub)?,
        };
        let mut items = Vec::new();
        for path in &paths {
            let data = data::read(path, &self.spec.wanted)?;
            items.extend((self.spec.parse_items)(data, path)?);
        }
        if items.is_empty() {
            bail!(
                "bad-data",
                "{} has nothing to score for {}; check the file",
                paths[0].display(),
                self.name()
            );
        }
        items.truncate(limit.unwrap_or(usize::MAX));
        Ok(items)
    }

    fn download(&self, hub: &HubSettings) -> Result<Vec<PathBuf>> {
        let name = self.name();
        let dataset = &self.spec.dataset;
        let files = checkpoint::dataset_files(dataset.repo, dataset.config, dataset.split, hub);
        files.map_err(|error| {
            // Keep the cause, and replace the fix, which is meant for models.
            let message = error.message.as_str();
            let cause_and_fix = message.split_once("; ").or(message.split_once(". "));
            let cause = cause_and_fix.map_or(message, |(cause, _)| cause);
            let message = format!(
                "cannot download the data of {name}: {cause}. Give a file with --data {name}=FILE"
            );
            Error::new(error.code, message)
        })
    }
}

impl Item {
    pub fn num_texts(&self) -> usize {
        match self {
            Self::Document { .. } => 1,
            Self::Choice { contexts, .. } => contexts.len(),
        }
    }

    /// Cuts the item into windows as lm-evaluation-harness does.
    pub fn windows(
        &self,
        item_index: usize,
        model: &Layerwise,
        max_model_len: usize,
    ) -> Result<Vec<Window>> {
        // The last token is only predicted, so a window holds one more than the model reads.
        let truncate_left = |tokens: &[u32], scored: usize, text_index: usize| {
            let tokens = tokens[tokens.len().saturating_sub(max_model_len + 1)..].to_vec();
            Window {
                scored: scored.min(tokens.len() - 1),
                tokens,
                item_index,
                text_index,
            }
        };
        let mut windows = Vec::new();
        match self {
            Self::Document { text, .. } => {
                let mut tokens = vec![prefix_token(model)?];
                tokens.extend(model.encode(text, true)?);
                for start in (1..tokens.len()).step_by(max_model_len) {
                    let end = tokens.len().min(start + max_model_len);
                    windows.push(truncate_left(&tokens[..end], end - start, 0));
                }
            }
            Self::Choice {
                contexts,
                continuation,
                ..
            } => {
                for (text_index, context) in contexts.iter().enumerate() {
                    let mut tokens = model.encode(context.trim_end(), true)?;
                    let whole = model.encode(&format!("{context} {continuation}"), true)?;
                    let continuation_tokens = whole.get(tokens.len()..).unwrap_or_default();
                    if tokens.is_empty() {
                        tokens.push(prefix_token(model)?);
                    }
                    tokens.extend(continuation_tokens);
                    windows.push(truncate_left(
                        &tokens,
                        continuation_tokens.len(),
                        text_index,
                    ));
                }
            }
        }
        Ok(windows)
    }

    pub fn logged_sample(&self, logprobs: &[f64]) -> LoggedSample {
        match *self {
            Self::Document { words, bytes, .. } => LoggedSample::Document {
                logprob: logprobs[0],
                words,
                bytes,
            },
            Self::Choice { answer, .. } => LoggedSample::Choice {
                logprobs: logprobs.to_vec(),
                choice: argmax(logprobs),
                answer,
            },
        }
    }
}

/// The BOS or EOS token that a text with no context is scored after.
fn prefix_token(model: &Layerwise) -> Result<u32> {
    let vocab_size = model.architecture().vocab_size;
    let token = model.tokenizer().bos_or_eos_id();
    token.filter(|&token| (token as usize) < vocab_size).ok_or_else(|| {
        error!(
            "bad-tokenizer",
            "a text is scored after the bos_token or eos_token, and tokenizer_config.json names \
             neither; add one"
        )
    })
}

/// A tie goes to the first.
pub fn argmax(logprobs: &[f64]) -> usize {
    let mut best = 0;
    for (index, &logprob) in logprobs.iter().enumerate() {
        if logprob > logprobs[best] {
            best = index;
        }
    }
    best
}
