//! `bench throughput` and `bench latency`, on random tokens, with vLLM's output.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Instant;

use engine::{Engine, Error, Params, Result};
use fastrand::Rng;
use serde::Serialize;

use super::stats::{mean, percentile};
use super::workload::{Workload, random_tokens};

const PERCENTILES: [u32; 6] = [10, 25, 50, 75, 90, 99];

/// Times are in seconds.
#[derive(Serialize)]
pub struct ThroughputReport {
    elapsed_time: f64,
    num_requests: usize,
    total_num_tokens: usize,
    requests_per_second: f64,
    /// Counts prompt and output tokens.
    pub(crate) tokens_per_second: f64,
    #[serde(skip)]
    prompt_tokens: usize,
    #[serde(skip)]
    output_tokens: usize,
}

/// Times are in seconds.
#[derive(Serialize)]
pub struct LatencyReport {
    avg_latency: f64,
    latencies: Vec<f64>,
    percentiles: BTreeMap<u32, f64>,
}

impl Workload {
    /// Each seed gives different prompts, so that a run cannot hit the prefix cache of an earlier
    /// one.
    pub fn throughput(&self, engine: &Engine, seed: u64) -> Result<ThroughputReport> {
        let mut rng = Rng::with_seed(seed);
        let vocab_size = engine.vocabulary() as u32;
        let prefix = random_tokens(self.prefix_len, vocab_size, &mut rng);
        let mut requests = Vec::new();
        let mut prompt_tokens = 0;
        for _ in 0..self.num_prompts {
            let input_len = self.sample_len(self.input_len, &mut rng);
            let output_len = self.sample_len(self.output_len, &mut rng);
            let mut prompt = prefix.clone();
            prompt.extend(random_tokens(input_len, vocab_size, &mut rng));
            prompt_tokens += prompt.len();
            let params = Params {
                n: Some(self.n as i64),
                max_tokens: Some(output_len as i64),
                temperature: Some(1.0),
                top_p: Some(1.0),
                ignore_eos: true,
                ..Params::default()
            };
            let sequences = engine
                .requests(vec![prompt], &params)
                .map_err(|invalid| Error::new("bad-flag", invalid.message))?;
            requests.extend(sequences);
        }

        let start = Instant::now();
        let mut output_tokens = 0;
        engine.run(requests, |output| output_tokens += output.tokens.len())?;
        let elapsed_time = start.elapsed().as_secs_f64();
        let total_num_tokens = prompt_tokens + output_tokens;
        Ok(ThroughputReport {
            elapsed_time,
            num_requests: self.num_prompts,
            total_num_tokens,
            requests_per_second: self.num_prompts as f64 / elapsed_time,
            tokens_per_second: total_num_tokens as f64 / elapsed_time,
            prompt_tokens,
            output_tokens,
        })
    }

    pub fn latency(
        &self,
        engine: &Engine,
        num_warmups: usize,
        num_iters: usize,
    ) -> Result<LatencyReport> {
        let mut latencies = Vec::new();
        for iteration in 0..num_warmups + num_iters {
            let report = self.throughput(engine, iteration as u64)?;
            if iteration >= num_warmups {
                latencies.push(report.elapsed_time);
            }
        }
        let percentiles =
            PERCENTILES.map(|percent| (percent, percentile(&latencies, percent.into())));
        Ok(LatencyReport {
            avg_latency: mean(&latencies),
            latencies,
            percentiles: percentiles.into(),
        })
    }
}

impl fmt::Display for ThroughputReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Throughput: {:.2} requests/s, {:.2} total tokens/s, {:.2} output tokens/s",
            self.requests_per_second,
            self.tokens_per_second,
            self.output_tokens as f64 / self.elapsed_time
        )?;
        writeln!(f, "Total num prompt tokens:  {}", self.prompt_tokens)?;
        writeln!(f, "Total num output tokens:  {}", self.output_tokens)
    }
}

impl fmt::Display for LatencyReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Avg latency: {} seconds", self.avg_latency)?;
        for (percent, seconds) in &self.percentiles {
            writeln!(f, "{percent}% percentile latency: {seconds} seconds")?;
        }
        Ok(())
    }
}
