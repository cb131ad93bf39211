//! The files that hold the JSON reports of `eval` and `bench`.

use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::path::{Path, PathBuf};

use output::{Inputs, Kind, OutputFile};
use serde::Serialize;
use serde_json::Value;

use crate::{CommandResult, terminal};

const REPORT: Kind = Kind {
    name: "a report of eval or bench",
    recognizes,
};

const APPENDED_REPORTS: Kind = Kind {
    name: "results of bench serve",
    recognizes: recognizes_appended,
};

/// The keys of `eval`'s report, in order. A file with another key has been edited by the user.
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
const BENCH_KEYS: [&[&str]; 4] = [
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

/// Whether a file is an earlier report, and so may be overwritten.
fn recognizes(file: &mut dyn BufRead) -> io::Result<bool> {
    let keys = lab::report_keys(file)?;
    let keys: Vec<_> = keys.iter().map(String::as_str).collect();
    let is_eval_report = keys.len() >= 4 && EVAL_KEYS.starts_with(&keys);
    let is_bench_report = BENCH_KEYS.iter().any(|first| keys.starts_with(first));
    Ok(is_eval_report || is_bench_report)
}

/// Whether a file holds only results of `bench serve`, ours or vLLM's.
fn recognizes_appended(file: &mut dyn BufRead) -> io::Result<bool> {
    let mut reports = serde_json::Deserializer::from_reader(file).into_iter::<Value>();
    Ok(reports.all(|report| report.is_ok_and(|report| report.get("request_throughput").is_some())))
}

/// The optional output file of a long job. It is claimed before the job starts, so that a bad path
/// loses no work.
pub struct ResultFile {
    file: Option<OutputFile>,
    /// What the file holds already, if the report is added to it as one line.
    kept: Option<String>,
}

impl ResultFile {
    pub fn claim(path: Option<PathBuf>, inputs: &Inputs) -> engine::Result<Self> {
        let file = path.map(|path| OutputFile::claim(&path, REPORT, inputs));
        Ok(Self {
            file: file.transpose()?,
            kept: None,
        })
    }

    pub fn claim_to_append(path: &Path, inputs: &Inputs) -> engine::Result<Self> {
        let file = OutputFile::claim(path, APPENDED_REPORTS, inputs)?;
        let mut kept = String::new();
        if let Some(mut earlier) = file.earlier() {
            earlier.read_to_string(&mut kept).map_err(|cause| {
                engine::Error::new(
                    "bad-data",
                    format!("cannot read {}: {cause}", path.display()),
                )
            })?;
        }
        if !kept.is_empty() && !kept.ends_with('\n') {
            kept.push('\n');
        }
        Ok(Self {
            file: Some(file),
            kept: Some(kept),
        })
    }

    /// Writes `report` as JSON and prints `text`. Each happens even if the other fails.
    pub fn write_and_print(self, report: &impl Serialize, text: impl Display) -> CommandResult {
        let json = match self.kept {
            Some(kept) => kept + &serde_json::to_string(report)? + "\n",
            None => serde_json::to_string_pretty(report)? + "\n",
        };
        let written = match self.file {
            Some(file) => file.write(json.as_bytes()),
            None => Ok(()),
        };
        terminal::print(text);
        Ok(written?)
    }
}
