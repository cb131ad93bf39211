//! `vllm bench serve`: requests arrive at a running server at some rate, and each stream is timed.

mod client;
mod prompts;
mod report;

use std::sync::{Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

pub use client::Client;
use ops::{Result, error};
pub use prompts::Prompts;
pub use report::{LATENCIES, LoadReport};

use crate::Progress;

/// A thread serves each open request.
const MOST_OPEN: usize = 4096;

pub struct Load {
    pub client: Client,
    pub prompts: Prompts,
    pub warm_ups: usize,
    /// Requests a second, which may be infinite.
    pub rate: f64,
    /// The shape of the gamma distribution of the gaps between them. 1 is a Poisson process.
    pub burstiness: f64,
    pub max_concurrency: Option<usize>,
    pub seed: u64,
}

impl Load {
    pub fn run(mut self, progress: Progress) -> Result<LoadReport> {
        self.client.find_model()?;
        let mut random = fastrand::Rng::with_seed(self.seed);
        let requests = self
            .prompts
            .draw(&self.client, self.warm_ups, &mut random)?;
        let (warm_ups, requests) = requests.split_at(self.warm_ups);
        warm_ups
            .iter()
            .try_for_each(|request| self.client.time(request).map(drop))?;
        let most = self.max_concurrency.unwrap_or(MOST_OPEN);
        let results = Mutex::new(Vec::new());
        let began = Instant::now();
        let (ended, endings) = mpsc::channel();
        let mut due = 0.0;
        let mut done = 0;
        std::thread::scope(|scope| {
            let mut await_one = || {
                endings.recv().ok();
                done += 1;
                progress("requests", done, requests.len());
            };
            for (index, request) in requests.iter().enumerate() {
                if index >= most {
                    await_one();
                }
                std::thread::sleep(Duration::from_secs_f64(due).saturating_sub(began.elapsed()));
                due += gamma(self.burstiness, &mut random) / (self.burstiness * self.rate);
                let client = &self.client;
                let results = &results;
                let ended = ended.clone();
                let run = move || {
                    let result = client.time(request);
                    results
                        .lock()
                        .unwrap_or_else(PoisonError::into_inner)
                        .push(result);
                    ended.send(()).ok();
                };
                let thread = std::thread::Builder::new()
                    .stack_size(256 << 10)
                    .spawn_scoped(scope, run);
                thread.map_err(|cause| {
                    error!(
                        "out-of-threads",
                        "cannot start a thread ({cause}); lower --max-concurrency"
                    )
                })?;
            }
            (0..most.min(requests.len())).for_each(|_| await_one());
            Ok(())
        })?;
        LoadReport::new(
            &self,
            results.into_inner().unwrap_or_else(PoisonError::into_inner),
            began.elapsed().as_secs_f64(),
        )
    }
}

/// A draw with this shape and a scale of 1, by Marsaglia and Tsang's method.
fn gamma(shape: f64, random: &mut fastrand::Rng) -> f64 {
    let boost = if shape < 1.0 {
        random.f64().powf(shape.recip())
    } else {
        1.0
    };
    let size = if shape < 1.0 { shape + 1.0 } else { shape } - 1.0 / 3.0;
    loop {
        let normal = (-2.0 * (1.0 - random.f64()).ln()).sqrt()
            * (std::f64::consts::TAU * random.f64()).cos();
        let cube = (1.0 + normal / (9.0 * size).sqrt()).powi(3);
        if cube > 0.0 && random.f64().ln() < normal * normal / 2.0 + size * (1.0 - cube + cube.ln())
        {
            return size * cube * boost;
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn gaps_have_the_mean_and_variance_of_their_shape() {
        for shape in [0.3, 1.0, 4.0] {
            let mut random = fastrand::Rng::with_seed(1);
            let draws: Vec<f64> = (0..40_000)
                .map(|_| super::gamma(shape, &mut random))
                .collect();
            let moment = |power| {
                draws
                    .iter()
                    .map(|draw| (draw - shape).powi(power))
                    .sum::<f64>()
                    / 40_000.0
            };
            assert!(
                moment(1).abs() < 0.03 * shape && (moment(2) / shape - 1.0).abs() < 0.08,
                "{shape}"
            );
        }
    }
}
