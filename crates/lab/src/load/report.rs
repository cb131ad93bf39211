//! A load's figures, under vLLM's names.

use std::fmt::Write;

use ops::{Error, Result, error};
use serde_json::{Value, json};

use super::Load;
use super::client::Timing;
use crate::bench::percentile;

/// Each one's name, and what it is.
pub const LATENCIES: [(&str, &str); 4] = [
    ("ttft", "Time to First Token"),
    ("tpot", "Time per Output Token (excl. 1st token)"),
    ("itl", "Inter-token Latency"),
    ("e2el", "End-to-end Latency"),
];

pub struct LoadReport {
    settings: Value,
    timings: Vec<Timing>,
    failures: Vec<Error>,
    seconds: f64,
    /// Which latencies are shown, and at which percentiles.
    pub latencies: Vec<String>,
    pub percentiles: Vec<f64>,
    /// The milliseconds within which each named latency must stay for a request to count as good.
    pub goals: Vec<(String, f64)>,
}

impl Timing {
    fn milliseconds(&self, latency: &str) -> Vec<f64> {
        let first = self.arrivals[0];
        let last = self.arrivals[self.arrivals.len() - 1];
        let seconds = match latency {
            "ttft" => vec![first],
            "tpot" => Vec::from_iter(
                (self.output_tokens > 1).then(|| (last - first) / (self.output_tokens - 1) as f64),
            ),
            "itl" => self
                .arrivals
                .windows(2)
                .map(|pair| pair[1] - pair[0])
                .collect(),
            _ => vec![last],
        };
        seconds.into_iter().map(|seconds| seconds * 1e3).collect()
    }
}

impl LoadReport {
    pub(super) fn new(load: &Load, results: Vec<Result<Timing>>, seconds: f64) -> Result<Self> {
        let mut timings = Vec::new();
        let mut failures = Vec::new();
        results.into_iter().for_each(|result| {
            result.map_or_else(|error| failures.push(error), |timing| timings.push(timing))
        });
        match failures.first() {
            Some(first) if timings.is_empty() => {
                return Err(error!("bench-failed", "every request failed: {first}"));
            }
            Some(first) => tracing::warn!(
                "{} requests failed, the first because {first}",
                failures.len()
            ),
            None => {}
        }
        let settings = json!({
            "model_id": load.client.fields["model"],
            "num_prompts": timings.len() + failures.len(),
            "request_rate": if load.rate.is_finite() { json!(load.rate) } else { json!("inf") },
            "burstiness": load.burstiness,
            "max_concurrency": load.max_concurrency,
        });
        Ok(Self {
            settings,
            timings,
            failures,
            seconds,
            latencies: Vec::new(),
            percentiles: Vec::new(),
            goals: Vec::new(),
        })
    }

    /// Each figure's label, key and value. One without a key is a heading.
    fn figures(&self) -> Vec<(String, String, Value)> {
        let [input, output] = [
            |timing: &Timing| timing.prompt_tokens,
            |timing: &Timing| timing.output_tokens,
        ]
        .map(|of| self.timings.iter().map(of).sum::<usize>());
        let rate = |count: usize| json!(count as f64 / self.seconds);
        let mut figures = Vec::new();
        let mut add =
            |label: &str, key: &str, value| figures.push((label.into(), key.into(), value));
        add(
            "Successful requests",
            "completed",
            self.timings.len().into(),
        );
        add("Failed requests", "failed", self.failures.len().into());
        add("Benchmark duration (s)", "duration", self.seconds.into());
        add("Total input tokens", "total_input_tokens", input.into());
        add(
            "Total generated tokens",
            "total_output_tokens",
            output.into(),
        );
        add(
            "Request throughput (req/s)",
            "request_throughput",
            rate(self.timings.len()),
        );
        if !self.goals.is_empty() {
            let is_good = |timing: &&Timing| {
                self.goals
                    .iter()
                    .all(|(name, most)| timing.milliseconds(name).iter().all(|time| time <= most))
            };
            add(
                "Request goodput (req/s)",
                "request_goodput",
                rate(self.timings.iter().filter(is_good).count()),
            );
        }
        add(
            "Output token throughput (tok/s)",
            "output_throughput",
            rate(output),
        );
        add(
            "Total token throughput (tok/s)",
            "total_token_throughput",
            rate(input + output),
        );
        for (name, title) in LATENCIES
            .into_iter()
            .filter(|(name, _)| self.latencies.iter().any(|shown| shown == name))
        {
            let times: Vec<f64> = self
                .timings
                .iter()
                .flat_map(|timing| timing.milliseconds(name))
                .collect();
            if times.is_empty() {
                continue;
            }
            let mean = times.iter().sum::<f64>() / times.len() as f64;
            let deviation = (times.iter().map(|time| (time - mean).powi(2)).sum::<f64>()
                / times.len() as f64)
                .sqrt();
            let usual = [
                ("Mean".into(), mean),
                ("Median".into(), percentile(&times, 50)),
                ("Std".into(), deviation),
            ];
            add(title, "", Value::Null);
            for (kind, value) in usual.into_iter().chain(
                self.percentiles
                    .iter()
                    .map(|&share| (format!("P{share}"), percentile(&times, share))),
            ) {
                add(
                    &format!("{kind} {} (ms)", name.to_uppercase()),
                    &format!("{}_{name}_ms", kind.to_lowercase()),
                    value.into(),
                );
            }
        }
        figures
    }

    pub fn json(&self) -> Value {
        let mut json = self.settings.clone();
        self.figures()
            .into_iter()
            .filter(|(_, key, _)| !key.is_empty())
            .for_each(|(_, key, value)| json[key] = value);
        json
    }

    pub fn table(&self) -> String {
        let mut table = format!("{:=^50}\n", " Serving Benchmark Result ");
        for (label, key, value) in self.figures() {
            _ = match value.as_f64().filter(|_| value.is_f64()) {
                _ if key.is_empty() => writeln!(table, "{label:-^50}"),
                Some(number) => writeln!(table, "{:<40} {number:.2}", label + ":"),
                None => writeln!(table, "{:<40} {value}", label + ":"),
            };
        }
        table + &"=".repeat(50) + "\n"
    }
}
