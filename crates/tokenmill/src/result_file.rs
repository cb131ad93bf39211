//! The JSON reports of `eval` and `bench`.

use std::fmt::Display;
use std::io::{self, BufRead};
use std::path::PathBuf;

use output::{Inputs, Kind, OutputFile};
use serde_json::Value;

use crate::{Outcome, terminal};

const REPORT: Kind = Kind {
    name: "a report of eval or bench",
    recognizes,
};

/// The keys of `eval`'s report. Any other is the user's.
const EVAL_KEYS: [&str; 9] = [
    "format_version",
    "model",
    "baseline",
    "weights",
    "activations",
    "max_model_len",
    "results",
    "counts",
    "samples",
];
/// The first keys of the reports of `bench throughput`, `latency`, `serve` and `race`.
const FIRST_KEYS: [&[&str]; 4] = [
    &[
        "elapsed_time",
        "num_requests",
        "total_num_tokens",
        "requests_per_second",
        "tokens_per_second",
        "model_id",
    ],
    &["avg_latency", "latencies", "percentiles", "model_id"],
    &[
        "model_id",
        "num_prompts",
        "request_rate",
        "burstiness",
        "max_concurrency",
    ],
    &["version", "workloads"],
];

fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let keys = lab::report_keys(file)?;
    let keys = Vec::from_iter(keys.iter().map(String::as_str));
    let is_of_eval = keys.len() >= 4 && EVAL_KEYS.starts_with(&keys);
    Ok(is_of_eval || FIRST_KEYS.iter().any(|first| keys.starts_with(first)))
}

/// A file for a long job's figures, if one was asked for. It is claimed before the job, so that no
/// work is lost.
pub struct ResultFile(Option<OutputFile>);

impl ResultFile {
    pub fn new(path: Option<PathBuf>, inputs: &Inputs) -> engine::Result<Self> {
        path.map(|path| OutputFile::claim(&path, REPORT, inputs))
            .transpose()
            .map(Self)
    }

    /// Writes the figures and prints the text. A full disk does not cost the text, nor a closed
    /// pipe the file.
    pub fn report(self, json: &Value, text: impl Display) -> Outcome {
        let written = self
            .0
            .map_or(Ok(()), |file| file.write(format!("{json:#}\n").as_bytes()));
        terminal::print(text);
        Ok(written?)
    }
}
