//! `bench serve`: sends requests to a running server at a given rate, and times each stream.

mod client;
mod dataset;
mod report;

use std::sync::mpsc;
use std::time::{Duration, Instant};

pub use client::BenchClient;
use client::RequestTiming;
pub use dataset::Dataset;
use fastrand::Rng;
use ops::{Result, error};
pub use report::{GoodputSlo, LatencyMetric, ServeMetrics, ServeReport};
use serde_json::Value;

use crate::Progress;

/// Each in-flight request takes a thread.
const MAX_CONCURRENCY: usize = 4096;
const THREAD_STACK_BYTES: usize = 256 << 10;

pub struct ServeBench {
    pub client: BenchClient,
    pub dataset: Dataset,
    pub num_warmups: usize,
    /// Requests per second, which may be infinite.
    pub request_rate: f64,
    /// The shape of the gamma distribution of request intervals. 1 is a Poisson process.
    pub burstiness: f64,
    pub max_concurrency: Option<usize>,
    pub seed: u64,
    pub metrics: ServeMetrics,
}

impl ServeBench {
    pub fn run(mut self, progress: Progress) -> Result<ServeReport> {
        self.client.resolve_model()?;
        let mut rng = Rng::with_seed(self.seed);
        let requests = self
            .dataset
            .sample(&self.client, self.num_warmups, &mut rng)?;
        let (warmups, requests) = requests.split_at(self.num_warmups);
        for request in warmups {
            self.client.time(request)?;
        }
        let start = Instant::now();
        let results = self.send_all(requests, &mut rng, progress)?;
        ServeReport::new(self, results, start.elapsed().as_secs_f64())
    }

    fn send_all(
        &self,
        requests: &[Value],
        rng: &mut Rng,
        progress: Progress,
    ) -> Result<Vec<Result<RequestTiming>>> {
        let max_concurrency = self.max_concurrency.unwrap_or(MAX_CONCURRENCY);
        let (sender, finished) = mpsc::channel();
        let mut results = Vec::new();
        let mut wait_for_one = || {
            if let Ok(result) = finished.recv() {
                results.push(result);
                progress("requests", results.len(), requests.len());
            }
        };
        let start = Instant::now();
        let mut arrival_seconds = 0.0;
        std::thread::scope(|scope| {
            for (index, request) in requests.iter().enumerate() {
                if index >= max_concurrency {
                    wait_for_one();
                }
                let arrival = Duration::from_secs_f64(arrival_seconds);
                std::thread::sleep(arrival.saturating_sub(start.elapsed()));
                arrival_seconds +=
                    sample_gamma(self.burstiness, rng) / (self.burstiness * self.request_rate);
                let sender = sender.clone();
                let send = move || {
                    sender.send(self.client.time(request)).ok();
                };
                std::thread::Builder::new()
                    .stack_size(THREAD_STACK_BYTES)
                    .spawn_scoped(scope, send)
                    .map_err(|cause| {
                        error!(
                            "out-of-threads",
                            "cannot start a thread ({cause}); lower --max-concurrency"
                        )
                    })?;
            }
            for _ in 0..max_concurrency.min(requests.len()) {
                wait_for_one();
            }
            Ok(())
        })?;
        Ok(results)
    }
}

/// Samples Gamma(`shape`, 1) by Marsaglia and Tsang's method (2000).
fn sample_gamma(shape: f64, rng: &mut Rng) -> f64 {
    // The method needs a shape of at least 1.
    if shape < 1.0 {
        let factor = rng.f64().powf(shape.recip());
        return sample_gamma(shape + 1.0, rng) * factor;
    }
    let d = shape - 1.0 / 3.0;
    loop {
        let x = sample_normal(rng);
        let v = (1.0 + x / (9.0 * d).sqrt()).powi(3);
        if v > 0.0 && rng.f64().ln() < x * x / 2.0 + d * (1.0 - v + v.ln()) {
            return d * v;
        }
    }
}

/// The Box-Muller transform.
fn sample_normal(rng: &mut Rng) -> f64 {
    let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
    let angle = std::f64::consts::TAU * rng.f64();
    radius * angle.cos()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::stats::{mean, std_dev};

    #[test]
    fn gamma_samples_have_the_mean_and_variance_of_their_shape() {
        for shape in [0.3, 1.0, 4.0] {
            let mut rng = Rng::with_seed(1);
            let samples: Vec<f64> = (0..40_000).map(|_| sample_gamma(shape, &mut rng)).collect();
            let variance = std_dev(&samples).powi(2);
            assert!((mean(&samples) / shape - 1.0).abs() < 0.03, "{shape}");
            assert!((variance / shape - 1.0).abs() < 0.08, "{shape}");
        }
    }
}
