//! `bench serve`: sends requests to a running server at a given rate, and times each reply.

mod api;
mod arrivals;
mod client;
mod dataset;
mod report;
mod synthetic;

use std::sync::mpsc;
use std::time::{Duration, Instant};

pub use api::Api;
pub use arrivals::{Arrivals, RequestRate};
pub use client::BenchClient;
use client::RequestTiming;
use dataset::SampleRequest;
pub use dataset::{Dataset, DatasetFile};
use fastrand::Rng;
use ops::{Result, error};
pub use report::{GoodputSlo, LatencyMetric, ServeMetrics, ServeReport};
pub use synthetic::{PromptPattern, SyntheticDataset};

use crate::Progress;

/// Each in-flight request takes a thread.
const MAX_CONCURRENCY: usize = 4096;
const THREAD_STACK_BYTES: usize = 256 << 10;

pub struct ServeBench {
    pub client: BenchClient,
    pub dataset: Dataset,
    /// Each request names one of these in place of the model, if there are any.
    pub adapters: Vec<String>,
    /// Whether requests take the adapters in turn, or else at random.
    pub adapters_take_turns: bool,
    /// How long to wait for the server to start.
    pub ready_timeout: Duration,
    pub num_warmups: usize,
    pub arrivals: Arrivals,
    pub max_concurrency: Option<usize>,
    pub seed: u64,
    pub metrics: ServeMetrics,
}

impl ServeBench {
    pub fn run(mut self, progress: Progress) -> Result<ServeReport> {
        self.client.wait_until_ready(self.ready_timeout)?;
        self.client.resolve_model()?;
        let mut rng = Rng::with_seed(self.seed);
        let mut sample = self
            .dataset
            .sample(&self.client, self.num_warmups, &mut rng)?;
        self.assign_adapters(&mut sample.timed, &mut rng);
        self.assign_adapters(&mut sample.warmups, &mut rng);

        let at_once = vec![Duration::ZERO; sample.warmups.len()];
        for result in self.send_all("warmup", &sample.warmups, &at_once, &|_, _, _| {})? {
            result?;
        }
        let times = self.arrivals.times(sample.timed.len(), &mut rng);
        let start = Instant::now();
        let results = self.send_all("", &sample.timed, &times, progress)?;
        ServeReport::new(self, results, start)
    }

    fn assign_adapters(&self, requests: &mut [SampleRequest], rng: &mut Rng) {
        let mut turns = self.adapters.iter().cycle();
        for request in requests {
            request.adapter = if self.adapters_take_turns {
                turns.next().cloned()
            } else {
                rng.choice(&self.adapters).cloned()
            };
        }
    }

    /// Gives the results in the order of the requests. A request's id is `phase` and its index.
    fn send_all(
        &self,
        phase: &str,
        requests: &[SampleRequest],
        times: &[Duration],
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
        std::thread::scope(|scope| {
            for (index, (request, time)) in requests.iter().zip(times).enumerate() {
                if index >= max_concurrency {
                    wait_for_one();
                }
                std::thread::sleep(time.saturating_sub(start.elapsed()));
                let sender = sender.clone();
                let send = move || {
                    let timing = self.client.time(request, &format!("{phase}{index}"));
                    sender.send((index, timing)).ok();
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
        results.sort_by_key(|(index, _)| *index);
        Ok(results.into_iter().map(|(_, result)| result).collect())
    }
}
