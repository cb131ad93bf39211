//! The datasets of `bench serve`: random prompts, ShareGPT, or a custom file.

use std::path::{Path, PathBuf};

use fastrand::Rng;
use ops::{Result, bail};
use serde_json::{Value, json};

use super::BenchClient;
use crate::Workload;
use crate::data::{self, Data, DataSpec, Record};

/// With a leading space, each word is one token in nearly every vocabulary.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or \
                     one had not but what all were when we there can an your which their said if \
                     do will each about how up out them then she many some so";

/// For a record with no `output_tokens`.
const DEFAULT_OUTPUT_LEN: usize = 256;

const WANTED: DataSpec = DataSpec {
    columns: &["prompt", "output_tokens"],
    takes_text: false,
    keeps_blank_rows: false,
};

pub enum Dataset {
    Random(Workload),
    /// ShareGPT's conversations, or records with a `prompt`.
    File {
        path: PathBuf,
        num_prompts: usize,
        /// Overrides the file's output lengths.
        output_len: Option<usize>,
    },
}

#[derive(Clone)]
struct SampleRequest {
    /// Text, or a list of token ids.
    prompt: Value,
    output_len: usize,
}

impl Dataset {
    /// The request bodies: `num_warmups` for the warmup, and then the timed ones.
    pub(super) fn sample(
        &self,
        client: &BenchClient,
        num_warmups: usize,
        rng: &mut Rng,
    ) -> Result<Vec<Value>> {
        let requests = match self {
            Self::Random(workload) => {
                random_requests(workload, workload.num_prompts + num_warmups, client, rng)
            }
            Self::File {
                path,
                num_prompts,
                output_len,
            } => {
                let mut requests = read_requests(path, *output_len)?;
                rng.shuffle(&mut requests);
                requests
                    .into_iter()
                    .cycle()
                    .take(num_prompts + num_warmups)
                    .collect()
            }
        };
        let to_body = |request: SampleRequest| {
            if client.is_chat() {
                let message = json!({"role": "user", "content": request.prompt});
                json!({"messages": [message], "max_tokens": request.output_len})
            } else {
                json!({"prompt": request.prompt, "max_tokens": request.output_len})
            }
        };
        Ok(requests.into_iter().map(to_body).collect())
    }
}

/// The token ids of [`WORDS`], if the route takes token ids and the server has `/tokenize`.
fn tokenize_words(client: &BenchClient) -> Option<Vec<Value>> {
    if client.is_chat() {
        return None;
    }
    let model = &client.fields["model"];
    let body = json!({"model": model, "prompt": WORDS, "add_special_tokens": false});
    let reply = client.fetch_json("/tokenize", Some(body)).ok()?;
    reply["tokens"]
        .as_array()
        .filter(|ids| !ids.is_empty())
        .cloned()
}

/// Prompts are token ids where possible, because those have exact lengths, and otherwise words.
fn random_requests(
    workload: &Workload,
    count: usize,
    client: &BenchClient,
    rng: &mut Rng,
) -> Vec<SampleRequest> {
    let token_ids = tokenize_words(client);
    let uses_token_ids = token_ids.is_some();
    let pool = token_ids.unwrap_or_else(|| WORDS.split(' ').map(Value::from).collect());
    let draw = |len: usize, rng: &mut Rng| -> Vec<&Value> {
        (0..len).map(|_| &pool[rng.usize(..pool.len())]).collect()
    };
    let prefix = draw(workload.prefix_len, rng);
    let mut requests = Vec::new();
    for _ in 0..count {
        let input_len = workload.sample_len(workload.input_len, rng);
        let output_len = workload.sample_len(workload.output_len, rng);
        let tokens = prefix.iter().copied().chain(draw(input_len, rng));
        let prompt = if uses_token_ids {
            tokens.cloned().collect()
        } else {
            let words: Vec<_> = tokens.filter_map(Value::as_str).collect();
            words.join(" ").into()
        };
        requests.push(SampleRequest { prompt, output_len });
    }
    requests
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
            requests.push(SampleRequest {
                prompt: prompt.into(),
                output_len,
            });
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
    fits.then(|| SampleRequest {
        prompt: prompt.into(),
        output_len,
    })
}
