//! `bench race`: compares OpenAI-compatible servers on the same workloads. They take turns, so that
//! a drift in machine speed affects them equally.

mod server;
mod workload;

use std::fmt;
use std::time::Instant;

use fastrand::Rng;
use ops::{Bytes, Result};
use serde::Serialize;
pub use server::ServerCommand;
pub use workload::RaceWorkload;

use super::stats::median;
use super::workload::random_tokens;

const REPORT_VERSION: u32 = 1;

pub struct Race {
    /// The first is compared with the others.
    pub servers: Vec<ServerCommand>,
    pub workloads: Vec<RaceWorkload>,
    pub rounds: usize,
    /// Prompts are drawn from the token ids below this.
    pub vocab_size: u32,
}

#[derive(Serialize)]
pub struct RaceReport {
    version: u32,
    workloads: Vec<WorkloadResult>,
}

#[derive(Serialize)]
struct WorkloadResult {
    workload: RaceWorkload,
    /// The first server's throughput over the best of the others.
    ratio: Option<f64>,
    /// The medians over all rounds.
    servers: Vec<ServerResult>,
}

#[derive(Clone, Serialize)]
struct ServerResult {
    name: String,
    tokens_per_second: f64,
    /// From the start of the process.
    first_token_seconds: f64,
    peak_bytes: Option<u64>,
}

impl Race {
    pub fn run(self) -> Result<RaceReport> {
        let mut workloads = Vec::new();
        for &workload in &self.workloads {
            workloads.push(self.run_workload(workload)?);
        }
        Ok(RaceReport {
            version: REPORT_VERSION,
            workloads,
        })
    }

    fn run_workload(&self, workload: RaceWorkload) -> Result<WorkloadResult> {
        let num_servers = self.servers.len();
        let mut results = vec![Vec::new(); num_servers];
        for round in 0..self.rounds {
            for turn in 0..num_servers {
                // Each round starts with a different server.
                let index = (turn + round) % num_servers;
                let result = self.measure(&self.servers[index], workload, round as u64)?;
                tracing::info!(
                    "{workload}, round {}: {} {:.1} tokens/s",
                    round + 1,
                    result.name,
                    result.tokens_per_second
                );
                results[index].push(result);
            }
        }
        let servers: Vec<_> = results
            .iter()
            .map(|rounds| ServerResult::median(rounds))
            .collect();
        Ok(WorkloadResult {
            workload,
            ratio: throughput_ratio(&servers),
            servers,
        })
    }

    /// Starts a server, warms it up, times one batch, and stops it. Prefixes are neither timed nor
    /// counted.
    fn measure(
        &self,
        command: &ServerCommand,
        workload: RaceWorkload,
        seed: u64,
    ) -> Result<ServerResult> {
        let shape = workload.shape;
        let mut rng = Rng::with_seed(seed);
        let mut prompt = |len| random_tokens(len, self.vocab_size, &mut rng);
        let start = Instant::now();
        let server = command.start()?;
        let first_token_seconds = start.elapsed().as_secs_f64();
        server.complete(&prompt(shape.input_len.min(64)), shape.output_len.min(4))?;

        let mut prompts: Vec<_> = (0..shape.num_requests)
            .map(|_| prompt(workload.prefix_len))
            .collect();
        if workload.prefix_len > 0 {
            server.complete_all(&prompts, 1)?;
        }
        for tokens in &mut prompts {
            tokens.extend(prompt(shape.input_len));
        }
        let start = Instant::now();
        server.complete_all(&prompts, shape.output_len)?;
        let num_tokens = shape.num_requests * (shape.input_len + shape.output_len);
        Ok(ServerResult {
            name: command.name.clone(),
            tokens_per_second: num_tokens as f64 / start.elapsed().as_secs_f64(),
            first_token_seconds,
            peak_bytes: server.peak_bytes(),
        })
    }
}

impl ServerResult {
    fn median(rounds: &[Self]) -> Self {
        let median_of = |field: fn(&Self) -> f64| {
            let values: Vec<_> = rounds.iter().map(field).collect();
            median(&values)
        };
        let peaks: Option<Vec<f64>> = rounds
            .iter()
            .map(|round| Some(round.peak_bytes? as f64))
            .collect();
        Self {
            name: rounds[0].name.clone(),
            tokens_per_second: median_of(|round| round.tokens_per_second),
            first_token_seconds: median_of(|round| round.first_token_seconds),
            peak_bytes: peaks.map(|peaks| median(&peaks) as u64),
        }
    }
}

fn throughput_ratio(servers: &[ServerResult]) -> Option<f64> {
    let (first, others) = servers.split_first()?;
    let best = others
        .iter()
        .map(|other| other.tokens_per_second)
        .reduce(f64::max)?;
    Some(first.tokens_per_second / best)
}

impl fmt::Display for RaceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let servers = self.workloads.iter().flat_map(|result| &result.servers);
        let width = servers
            .map(|server| server.name.len())
            .fold("server".len(), usize::max);
        writeln!(
            f,
            "{:18}{:width$}  tokens/s  first token  peak memory  ratio",
            "workload", "server"
        )?;
        for result in &self.workloads {
            for (index, server) in result.servers.iter().enumerate() {
                let peak = match server.peak_bytes {
                    Some(bytes) => Bytes(bytes).to_string(),
                    None => "unknown".into(),
                };
                write!(
                    f,
                    "{:18}{:width$}{:10.1}{:11.2} s{peak:>13}",
                    result.workload,
                    server.name,
                    server.tokens_per_second,
                    server.first_token_seconds
                )?;
                if index == 0
                    && let Some(ratio) = result.ratio
                {
                    write!(f, "{ratio:7.2}")?;
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
