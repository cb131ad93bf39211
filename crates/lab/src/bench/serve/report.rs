//! The results of `bench serve`, with vLLM's labels and JSON keys.

use std::collections::HashMap;
use std::fmt;
use std::time::Instant;

use ops::{Result, bail};
use serde_json::{Value, json};

use super::arrivals::MAX_BURSTINESS;
use super::client::RequestTiming;
use super::{RequestRate, ServeBench};
use crate::bench::stats::{mean, median, percentile, std_dev};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LatencyMetric {
    Ttft,
    Tpot,
    Itl,
    E2el,
}

/// A request counts toward goodput only if this metric is at most `max_ms`.
#[derive(Clone, Copy)]
pub struct GoodputSlo {
    pub metric: LatencyMetric,
    pub max_ms: f64,
}

/// What to report beside the throughput.
pub struct ServeMetrics {
    pub latencies: Vec<LatencyMetric>,
    pub percentiles: Vec<f64>,
    pub goodput_slos: Vec<GoodputSlo>,
    /// Whether the JSON lists each request.
    pub is_detailed: bool,
}

pub struct ServeReport {
    bench: ServeBench,
    /// In the order of the requests.
    results: Vec<Result<RequestTiming>>,
    start: Instant,
    seconds: f64,
}

/// A line of the table, and an entry of the JSON.
struct Statistic {
    label: String,
    key: String,
    value: Value,
}

impl Statistic {
    fn new(label: &str, key: &str, value: impl Into<Value>) -> Self {
        Self {
            label: label.into(),
            key: key.into(),
            value: value.into(),
        }
    }
}

impl LatencyMetric {
    pub const ALL: [Self; 4] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2el];

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|metric| metric.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Itl => "itl",
            Self::E2el => "e2el",
        }
    }

    fn title(self) -> &'static str {
        match self {
            Self::Ttft => "Time to First Token",
            Self::Tpot => "Time per Output Token (excl. 1st token)",
            Self::Itl => "Inter-token Latency",
            Self::E2el => "End-to-end Latency",
        }
    }

    /// One request's values of this metric.
    fn milliseconds(self, timing: &RequestTiming) -> Vec<f64> {
        let first = timing.token_times[0];
        let last = timing.latency();
        let seconds = match self {
            Self::Ttft => vec![first],
            Self::Tpot if timing.output_tokens <= 1 => Vec::new(),
            Self::Tpot => vec![(last - first) / (timing.output_tokens - 1) as f64],
            Self::Itl => timing.inter_token_latencies(),
            Self::E2el => vec![last],
        };
        seconds.into_iter().map(|seconds| seconds * 1e3).collect()
    }
}

impl GoodputSlo {
    fn is_met_by(&self, timing: &RequestTiming) -> bool {
        let values = self.metric.milliseconds(timing);
        values.iter().all(|&ms| ms <= self.max_ms)
    }
}

impl ServeReport {
    pub(super) fn new(
        bench: ServeBench,
        results: Vec<Result<RequestTiming>>,
        start: Instant,
    ) -> Result<Self> {
        let seconds = start.elapsed().as_secs_f64();
        let errors = Vec::from_iter(results.iter().filter_map(|result| result.as_ref().err()));
        if let Some(first) = errors.first() {
            if errors.len() == results.len() {
                bail!("bench-failed", "every request failed: {first}");
            }
            tracing::warn!(
                "{} requests failed, the first because {first}",
                errors.len()
            );
        }
        Ok(Self {
            bench,
            results,
            start,
            seconds,
        })
    }

    /// Of the requests that succeeded.
    fn timings(&self) -> impl Iterator<Item = &RequestTiming> {
        self.results.iter().flatten()
    }

    /// Seconds into the run.
    fn start_time(&self, timing: &RequestTiming) -> f64 {
        timing.start.duration_since(self.start).as_secs_f64()
    }

    /// The most output tokens in one second of the run. A chunk may hold several.
    fn peak_output_tokens(&self) -> f64 {
        let mut tokens_by_second = HashMap::<u64, f64>::new();
        for timing in self.timings() {
            let tokens_per_chunk = timing.output_tokens as f64 / timing.token_times.len() as f64;
            for time in &timing.token_times {
                let second = (self.start_time(timing) + time) as u64;
                *tokens_by_second.entry(second).or_default() += tokens_per_chunk;
            }
        }
        tokens_by_second.into_values().fold(0.0, f64::max)
    }

    /// The most requests that were open at one moment.
    fn peak_concurrency(&self) -> i64 {
        let mut changes = Vec::new();
        for timing in self.timings() {
            let start = self.start_time(timing);
            changes.extend([(start, 1), (start + timing.latency(), -1)]);
        }
        changes.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut num_open = 0;
        let mut peak = 0;
        for (_, change) in changes {
            num_open += change;
            peak = peak.max(num_open);
        }
        peak
    }

    fn totals(&self) -> Vec<Statistic> {
        let completed = self.timings().count();
        let failed = self.results.len() - completed;
        let input: usize = self.timings().map(|timing| timing.prompt_tokens).sum();
        let output: usize = self.timings().map(|timing| timing.output_tokens).sum();
        let num_inputs: usize = self.timings().map(|timing| timing.num_inputs).sum();
        let generates = self.bench.client.api.generates();
        let rate = |count: usize| Value::from(count as f64 / self.seconds);
        let mut totals = Vec::new();
        let mut add = |label, key, value: Value| totals.push(Statistic::new(label, key, value));
        add("Successful requests", "completed", completed.into());
        add("Failed requests", "failed", failed.into());
        add("Benchmark duration (s)", "duration", self.seconds.into());
        add("Total input tokens", "total_input_tokens", input.into());
        if generates {
            add(
                "Total generated tokens",
                "total_output_tokens",
                output.into(),
            );
        } else {
            add("Total inputs", "total_input_sequences", num_inputs.into());
        }
        add(
            "Request throughput (req/s)",
            "request_throughput",
            rate(completed),
        );
        let slos = &self.bench.metrics.goodput_slos;
        if !slos.is_empty() {
            let meets_slos = |timing: &&RequestTiming| slos.iter().all(|slo| slo.is_met_by(timing));
            let num_good = self.timings().filter(meets_slos).count();
            add("Request goodput (req/s)", "request_goodput", rate(num_good));
        }
        if generates {
            add(
                "Output token throughput (tok/s)",
                "output_throughput",
                rate(output),
            );
            add(
                "Peak output token throughput (tok/s)",
                "max_output_tokens_per_s",
                self.peak_output_tokens().into(),
            );
        } else {
            add(
                "Input throughput (inputs/s)",
                "input_sequence_throughput",
                rate(num_inputs),
            );
        }
        add(
            "Peak concurrent requests",
            "max_concurrent_requests",
            self.peak_concurrency().into(),
        );
        add(
            "Total token throughput (tok/s)",
            "total_token_throughput",
            rate(input + output),
        );
        totals
    }

    /// A list for each key, with an entry for each request. Times are in seconds.
    fn add_details(&self, json: &mut Value) {
        let mut add = |key: &str, if_failed: Value, value: &dyn Fn(&RequestTiming) -> Value| {
            let results = self.results.iter();
            json[key] = results
                .map(|result| result.as_ref().map_or(if_failed.clone(), value))
                .collect();
        };
        add("input_lens", json!(0), &|timing| {
            timing.prompt_tokens.into()
        });
        add("start_times", json!(0.0), &|timing| {
            self.start_time(timing).into()
        });
        add("latencies", json!(0.0), &|timing| timing.latency().into());
        if self.bench.client.api.generates() {
            add("output_lens", json!(0), &|timing| {
                timing.output_tokens.into()
            });
            add("ttfts", json!(0.0), &|timing| timing.token_times[0].into());
            add("itls", json!([]), &|timing| {
                timing.inter_token_latencies().into()
            });
            add("generated_texts", json!(""), &|timing| {
                timing.text.as_str().into()
            });
        }
        let errors = self.results.iter().map(|result| result.as_ref().err());
        json["errors"] = errors
            .map(|error| error.map_or("", |error| &error.message))
            .collect();
    }

    /// Empty if the metric was not asked for, or has no values.
    fn latency_statistics(&self, metric: LatencyMetric) -> Vec<Statistic> {
        let wanted = &self.bench.metrics;
        let values: Vec<f64> = self
            .timings()
            .flat_map(|timing| metric.milliseconds(timing))
            .collect();
        if !wanted.latencies.contains(&metric) || values.is_empty() {
            return Vec::new();
        }
        let statistic = |kind: &str, value: f64| {
            let label = format!("{kind} {} (ms)", metric.name().to_uppercase());
            let key = format!("{}_{}_ms", kind.to_lowercase(), metric.name());
            Statistic::new(&label, &key, value)
        };
        let mut statistics = vec![
            statistic("Mean", mean(&values)),
            statistic("Median", median(&values)),
            statistic("Std", std_dev(&values)),
        ];
        for &percent in &wanted.percentiles {
            statistics.push(statistic(
                &format!("P{percent}"),
                percentile(&values, percent),
            ));
        }
        statistics
    }

    pub fn json(&self) -> Value {
        let bench = &self.bench;
        let request_rate = match bench.arrivals.rate {
            RequestRate::Constant(rate) if rate.is_finite() => json!(rate),
            _ => json!("inf"),
        };
        let mut json = json!({
            "model_id": bench.client.fields["model"],
            "num_prompts": self.results.len(),
            "request_rate": request_rate,
            "burstiness": bench.arrivals.burstiness.min(MAX_BURSTINESS),
            "max_concurrency": bench.max_concurrency,
        });
        let mut statistics = self.totals();
        for metric in LatencyMetric::ALL {
            statistics.extend(self.latency_statistics(metric));
        }
        for statistic in statistics {
            json[statistic.key] = statistic.value;
        }
        if bench.metrics.is_detailed {
            self.add_details(&mut json);
        }
        json
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<40} ", format!("{}:", self.label))?;
        match self.value.as_f64() {
            Some(number) if self.value.is_f64() => write!(f, "{number:.2}"),
            _ => write!(f, "{}", self.value),
        }
    }
}

impl fmt::Display for ServeReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:=^50}", " Serving Benchmark Result ")?;
        for statistic in self.totals() {
            writeln!(f, "{statistic}")?;
        }
        for metric in LatencyMetric::ALL {
            let statistics = self.latency_statistics(metric);
            if !statistics.is_empty() {
                writeln!(f, "{:-^50}", metric.title())?;
            }
            for statistic in statistics {
                writeln!(f, "{statistic}")?;
            }
        }
        writeln!(f, "{}", "=".repeat(50))
    }
}
