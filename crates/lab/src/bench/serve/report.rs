//! The results of `bench serve`, with vLLM's labels and JSON keys.

use std::fmt;

use ops::{Result, bail};
use serde_json::{Value, json};

use super::ServeBench;
use super::client::RequestTiming;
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
}

pub struct ServeReport {
    bench: ServeBench,
    /// Of the requests that succeeded.
    timings: Vec<RequestTiming>,
    num_failed: usize,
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
        let times = &timing.token_times;
        let first = times[0];
        let last = times[times.len() - 1];
        let seconds = match self {
            Self::Ttft => vec![first],
            Self::Tpot if timing.output_tokens <= 1 => Vec::new(),
            Self::Tpot => vec![(last - first) / (timing.output_tokens - 1) as f64],
            Self::Itl => times.windows(2).map(|pair| pair[1] - pair[0]).collect(),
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
        seconds: f64,
    ) -> Result<Self> {
        let mut timings = Vec::new();
        let mut errors = Vec::new();
        for result in results {
            match result {
                Ok(timing) => timings.push(timing),
                Err(error) => errors.push(error),
            }
        }
        let num_failed = errors.len();
        if let Some(first) = errors.first() {
            if timings.is_empty() {
                bail!("bench-failed", "every request failed: {first}");
            }
            tracing::warn!("{num_failed} requests failed, the first because {first}");
        }
        Ok(Self {
            bench,
            timings,
            num_failed,
            seconds,
        })
    }

    fn totals(&self) -> Vec<Statistic> {
        let completed = self.timings.len();
        let input: usize = self.timings.iter().map(|timing| timing.prompt_tokens).sum();
        let output: usize = self.timings.iter().map(|timing| timing.output_tokens).sum();
        let rate = |count: usize| count as f64 / self.seconds;
        let mut totals = Vec::new();
        let mut add = |label, key, value: Value| totals.push(Statistic::new(label, key, value));
        add("Successful requests", "completed", completed.into());
        add("Failed requests", "failed", self.num_failed.into());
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
            rate(completed).into(),
        );
        let slos = &self.bench.metrics.goodput_slos;
        if !slos.is_empty() {
            let meets_slos = |timing: &&RequestTiming| slos.iter().all(|slo| slo.is_met_by(timing));
            let num_good = self.timings.iter().filter(meets_slos).count();
            add(
                "Request goodput (req/s)",
                "request_goodput",
                rate(num_good).into(),
            );
        }
        add(
            "Output token throughput (tok/s)",
            "output_throughput",
            rate(output).into(),
        );
        add(
            "Total token throughput (tok/s)",
            "total_token_throughput",
            rate(input + output).into(),
        );
        totals
    }

    /// Empty if the metric was not asked for, or has no values.
    fn latency_statistics(&self, metric: LatencyMetric) -> Vec<Statistic> {
        let wanted = &self.bench.metrics;
        let values: Vec<f64> = self
            .timings
            .iter()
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
        let request_rate = if bench.request_rate.is_finite() {
            json!(bench.request_rate)
        } else {
            json!("inf")
        };
        let mut json = json!({
            "model_id": bench.client.fields["model"],
            "num_prompts": self.timings.len() + self.num_failed,
            "request_rate": request_rate,
            "burstiness": bench.burstiness,
            "max_concurrency": bench.max_concurrency,
        });
        let mut statistics = self.totals();
        for metric in LatencyMetric::ALL {
            statistics.extend(self.latency_statistics(metric));
        }
        for statistic in statistics {
            json[statistic.key] = statistic.value;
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
