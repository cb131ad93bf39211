//! The datasets of `bench serve`: synthetic prompts, ShareGPT, or a custom file.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use ops::{Result, bail};
use serde::Serialize;
use serde_json::Value;

use super::{BenchClient, SyntheticDataset};
use crate::data::{self, Data, DataSpec, Record};

/// For a record with no `output_tokens`.
const DEFAULT_OUTPUT_LEN: usize = 256;

const WANTED: DataSpec = DataSpec {
    columns: &["prompt", "output_tokens"],
    takes_text: false,
    keeps_blank_rows: false,
};

pub enum Dataset {
    Synthetic(SyntheticDataset),
    File(DatasetFile),
}

/// ShareGPT's conversations, or records with a `prompt`.
pub struct DatasetFile {
    pub path: PathBuf,
    pub num_prompts: usize,
    /// Overrides the file's output lengths.
    pub output_len: Option<usize>,
    pub shuffles: bool,
    /// Whether the records repeat, if there are fewer than `num_prompts`.
    pub oversamples: bool,
}

pub(super) struct Sample {
    pub warmups: Vec<SampleRequest>,
    pub timed: Vec<SampleRequest>,
}

#[derive(Clone, Serialize)]
#[serde(untagged)]
pub(super) enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Clone)]
pub(super) struct SampleRequest {
    /// Never empty.
    pub prompts: Vec<Prompt>,
    pub output_len: usize,
    pub adapter: Option<String>,
}

impl SampleRequest {
    pub fn new(prompts: Vec<Prompt>, output_len: usize) -> Self {
        Self {
            prompts,
            output_len,
            adapter: None,
        }
    }
}

impl Dataset {
    pub(super) fn sample(
        &self,
        client: &BenchClient,
        num_warmups: usize,
        rng: &mut Rng,
    ) -> Result<Sample> {
        match self {
            Self::Synthetic(dataset) => Ok(dataset.sample(client, num_warmups, rng)),
            Self::File(file) => file.sample(num_warmups, rng),
        }
    }
}

impl DatasetFile {
    fn sample(&self, num_warmups: usize, rng: &mut Rng) -> Result<Sample> {
        let mut requests = read_requests(&self.path, self.output_len)?;
        if self.shuffles {
            rng.shuffle(&mut requests);
        }
        let num_timed = if self.oversamples {
            self.num_prompts
        } else {
            self.num_prompts.min(requests.len())
        };
        let mut requests = requests.iter().cycle().cloned();
        let timed = requests.by_ref().take(num_timed).collect();
        let warmups = requests.take(num_warmups).collect();
        Ok(Sample { warmups, timed })
    }
}

fn read_requests(path: &Path, output_len: Option<usize>) -> Result<Vec<SampleRequest>> {
    let records = match data::read(path, &WANTED)? {
        Data::Records(records) => records,
        Data::Text(_) => Vec::new(),
    };
    let mut requests = Vec::new();
    for record in &records {
        if let Some(prompt) = record.text("prompt") {
            let output_len = match output_len {
                Some(len) => len,
                None => output_tokens(record, path)?,
            };
            requests.push(SampleRequest::new(
                vec![Prompt::Text(prompt.into())],
                output_len,
            ));
        } else if let Some(mut request) = sharegpt_request(record) {
            request.output_len = output_len.unwrap_or(request.output_len);
            requests.push(request);
        }
    }
    if requests.is_empty() {
        bail!(
            "bad-data",
            "{} has no record with a prompt, or with ShareGPT's conversations",
            path.display()
        );
    }
    Ok(requests)
}

fn output_tokens(record: &Record, path: &Path) -> Result<usize> {
    const KEY: &str = "output_tokens";
    let is_missing = record.fields.get(KEY).is_none_or(Value::is_null);
    let is_blank = record.text(KEY).is_some_and(|text| text.trim().is_empty());
    if is_missing || is_blank {
        return Ok(DEFAULT_OUTPUT_LEN);
    }
    record.integer(KEY).ok_or_else(|| {
        record.missing_fields_error(
            path,
            "a whole number as output_tokens, with no thousands separator",
        )
    })
}

/// The first turn of a ShareGPT conversation, if it is within vLLM's length limits. There is no
/// tokenizer here, so lengths are estimated from bytes.
fn sharegpt_request(record: &Record) -> Option<SampleRequest> {
    const BYTES_PER_TOKEN: usize = 4;
    let turns = record.fields.get("conversations")?;
    let prompt = turns[0]["value"].as_str()?;
    let reply = turns[1]["value"].as_str()?;
    let input_len = prompt.len() / BYTES_PER_TOKEN;
    let output_len = reply.len() / BYTES_PER_TOKEN;
    let fits = (4..=1024).contains(&input_len) && output_len >= 4 && input_len + output_len <= 2048;
    fits.then(|| SampleRequest::new(vec![Prompt::Text(prompt.into())], output_len))
}
