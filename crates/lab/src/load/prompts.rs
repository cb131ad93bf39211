//! The requests of a load: random ones, or those of a file.

use std::path::PathBuf;

use fastrand::Rng;
use ops::{Result, bail};
use serde_json::{Value, json};

use super::Client;
use crate::Workload;
use crate::data::{self, Data, Record, Wanted};

/// With a space before it, each is one token in nearly every vocabulary.
const WORDS: &str = "the of and to in is that for it as with was on be by at this have from or \
                     one had not but what all were when we there can an your which their said if \
                     do will each about how up out them then she many some so";

const WANTED: Wanted = Wanted {
    columns: &["prompt", "output_tokens"],
    takes_text: false,
    keeps_blank_rows: false,
};

pub enum Prompts {
    Random(Workload),
    /// ShareGPT's conversations, or records with a `prompt`. Without `output_len`, a reply is about
    /// as long as the file's.
    File {
        path: PathBuf,
        count: usize,
        output_len: Option<usize>,
    },
}

impl Prompts {
    /// The bodies of the requests, with `extra` more before them.
    pub(super) fn draw(
        &self,
        client: &Client,
        extra: usize,
        random: &mut Rng,
    ) -> Result<Vec<Value>> {
        let drawn = match self {
            Self::Random(workload) => {
                random_prompts(workload, workload.prompts + extra, client, random)
            }
            Self::File {
                path,
                count,
                output_len,
            } => {
                let mut all = file_prompts(path, *output_len)?;
                random.shuffle(&mut all);
                all.into_iter().cycle().take(count + extra).collect()
            }
        };
        let body = |(prompt, output_len)| match client.is_chat() {
            true => {
                json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": output_len})
            }
            false => json!({"prompt": prompt, "max_tokens": output_len}),
        };
        Ok(drawn.into_iter().map(body).collect())
    }
}

/// Token ids have exact lengths, so they are used where the server can say which exist.
fn random_prompts(
    workload: &Workload,
    count: usize,
    client: &Client,
    random: &mut Rng,
) -> Vec<(Value, usize)> {
    let question =
        json!({"model": client.fields["model"], "prompt": WORDS, "add_special_tokens": false});
    let ids = (!client.is_chat()).then(|| {
        client.call("/tokenize", Some(question)).ok()?["tokens"]
            .as_array()
            .cloned()
    });
    let ids = ids.flatten().filter(|ids| !ids.is_empty());
    let words = WORDS.split(' ').map(Value::from).collect();
    let pool: &Vec<Value> = ids.as_ref().unwrap_or(&words);
    let some = |random: &mut Rng, len| {
        (0..len)
            .map(|_| &pool[random.usize(..pool.len())])
            .collect::<Vec<_>>()
    };
    let prefix = some(random, workload.prefix_len);
    let prompt = |_| {
        let [input_len, output_len] = workload.lengths(random);
        let all = prefix.iter().copied().chain(some(random, input_len));
        (
            if ids.is_some() {
                all.cloned().collect()
            } else {
                all.filter_map(Value::as_str)
                    .collect::<Vec<_>>()
                    .join(" ")
                    .into()
            },
            output_len,
        )
    };
    (0..count).map(prompt).collect()
}

fn file_prompts(path: &std::path::Path, output_len: Option<usize>) -> Result<Vec<(Value, usize)>> {
    let records = match data::read(path, &WANTED)? {
        Data::Records(records) => records,
        Data::Text(_) => Vec::new(),
    };
    let mut prompts = Vec::new();
    for record in &records {
        if let Some(prompt) = record.text("prompt") {
            let len = match output_len {
                Some(len) => len,
                None => output_tokens(record, path)?,
            };
            prompts.push((prompt.into(), len));
        } else if let Some((prompt, len)) = first_exchange(record) {
            prompts.push((prompt.into(), output_len.unwrap_or(len)));
        }
    }
    if prompts.is_empty() {
        bail!(
            "bad-data",
            "{} has no record with a prompt, or with ShareGPT's conversations",
            path.display()
        );
    }
    Ok(prompts)
}

fn output_tokens(record: &Record, path: &std::path::Path) -> Result<usize> {
    const KEY: &str = "output_tokens";
    if record.fields.get(KEY).is_none_or(Value::is_null)
        || record.text(KEY).is_some_and(|text| text.trim().is_empty())
    {
        return Ok(256);
    }
    record.count(KEY).ok_or_else(|| {
        record.refusal(
            path,
            "a whole number as output_tokens, with no thousands separator",
        )
    })
}

/// A ShareGPT conversation's prompt, and about the tokens of its reply.
fn first_exchange(record: &Record) -> Option<(&str, usize)> {
    const BYTES_A_TOKEN: usize = 4;
    let turn = |index: usize| record.fields.get("conversations")?[index]["value"].as_str();
    let prompt = turn(0)?;
    let reply = turn(1)?;
    // vLLM's bounds, by a guess at the tokens.
    let [input, output] = [prompt, reply].map(|text| text.len() / BYTES_A_TOKEN);
    ((4..=1024).contains(&input) && output >= 4 && input + output <= 2048)
        .then_some((prompt, output))
}
