//! Servers take turns at the same workloads, so that a machine whose speed drifts treats them
//! alike.

mod contender;

use std::fmt;
use std::time::Instant;

pub use contender::Contender;
use ops::{Bytes, Error, Result, error};
use serde_json::{Value, json};

use crate::bench::percentile;

/// Requests that are sent at once, each with random tokens.
#[derive(Clone, Copy, Debug)]
pub struct Heat {
    pub(crate) requests: usize,
    pub(crate) input_len: usize,
    pub(crate) output_len: usize,
}

pub struct Race {
    /// The first is compared with the others.
    pub contenders: Vec<Contender>,
    pub heats: Vec<Heat>,
    pub rounds: usize,
    /// Prompts are drawn from the token ids below this.
    pub vocabulary: u32,
}

/// Medians, for each heat and each contender.
pub struct RaceReport {
    names: Vec<String>,
    heats: Vec<(Heat, Vec<Figures>)>,
}

#[derive(Clone, Copy)]
struct Figures {
    tokens_per_second: f64,
    first_token_seconds: f64,
    peak_bytes: Option<f64>,
}

impl std::str::FromStr for Heat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |text: &str, most| {
            text.parse()
                .ok()
                .filter(|number| (1..=most).contains(number))
        };
        let heat = text.split_once('x').and_then(|(requests, rest)| {
            let (input, output) = rest.split_once(':')?;
            Some(Self {
                requests: number(requests, 1024)?,
                input_len: number(input, 1 << 20)?,
                output_len: number(output, 1 << 20)?,
            })
        });
        heat.ok_or_else(|| {
            error!(
                "bad-flag",
                "expected REQUESTSxINPUT:OUTPUT, such as 8x1024:32, with at most 1024 requests"
            )
        })
    }
}

impl fmt::Display for Heat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{}x{}:{}",
            self.requests, self.input_len, self.output_len
        ))
    }
}

impl Race {
    pub fn run(self) -> Result<RaceReport> {
        let mut heats = Vec::new();
        for &heat in &self.heats {
            let mut runs = vec![Vec::new(); self.contenders.len()];
            for round in 0..self.rounds {
                // Nobody always runs on a machine that the same other has just left.
                for at in (0..runs.len()).map(|turn| (turn + round) % self.contenders.len()) {
                    let contender = &self.contenders[at];
                    let runs = &mut runs[at];
                    let figures = self.time(contender, heat, round as u64)?;
                    tracing::info!(
                        "{heat}, round {}: {} {:.1} tokens/s",
                        round + 1,
                        contender.name,
                        figures.tokens_per_second
                    );
                    runs.push(figures);
                }
            }
            heats.push((
                heat,
                runs.iter().map(|runs| Figures::median(runs)).collect(),
            ));
        }
        Ok(RaceReport {
            names: self
                .contenders
                .into_iter()
                .map(|contender| contender.name)
                .collect(),
            heats,
        })
    }

    fn time(&self, contender: &Contender, heat: Heat, seed: u64) -> Result<Figures> {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut prompt = |len| {
            (0..len)
                .map(|_| random.u32(..self.vocabulary))
                .collect::<Vec<_>>()
        };
        let began = Instant::now();
        let server = &contender.start()?;
        let first_token_seconds = began.elapsed().as_secs_f64();
        server.complete(&prompt(heat.input_len.min(64)), heat.output_len.min(4))?;
        let prompts = (0..heat.requests)
            .map(|_| prompt(heat.input_len))
            .collect::<Vec<_>>();
        let began = Instant::now();
        std::thread::scope(|scope| {
            let clients: Vec<_> = prompts
                .iter()
                .map(|prompt| scope.spawn(|| server.complete(prompt, heat.output_len)))
                .collect();
            clients.into_iter().try_for_each(|client| {
                client
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })?;
        let tokens_per_second = (heat.requests * (heat.input_len + heat.output_len)) as f64
            / began.elapsed().as_secs_f64();
        Ok(Figures {
            tokens_per_second,
            first_token_seconds,
            peak_bytes: server.peak_bytes(),
        })
    }
}

impl Figures {
    fn median(runs: &[Self]) -> Self {
        let median =
            |figure: fn(&Self) -> f64| percentile(&runs.iter().map(figure).collect::<Vec<_>>(), 50);
        Self {
            tokens_per_second: median(|run| run.tokens_per_second),
            first_token_seconds: median(|run| run.first_token_seconds),
            peak_bytes: runs
                .iter()
                .map(|run| run.peak_bytes)
                .collect::<Option<Vec<_>>>()
                .map(|peaks| percentile(&peaks, 50)),
        }
    }
}

/// The first contender's speed over the best of the others'.
fn ratio(figures: &[Figures]) -> Option<f64> {
    figures[1..]
        .iter()
        .map(|other| other.tokens_per_second)
        .reduce(f64::max)
        .map(|best| figures[0].tokens_per_second / best)
}

impl RaceReport {
    pub fn json(&self) -> Value {
        let server = |(name, figures): (&String, &Figures)| {
            json!({
                "name": name,
                "tokens_per_second": figures.tokens_per_second,
                "first_token_seconds": figures.first_token_seconds,
                "peak_bytes": figures.peak_bytes.map(|bytes| bytes as u64),
            })
        };
        let workload = |(heat, figures): &(Heat, Vec<Figures>)| {
            let servers: Value = self.names.iter().zip(figures).map(server).collect();
            json!({"workload": heat.to_string(), "ratio": ratio(figures), "servers": servers})
        };
        json!({"version": 1, "workloads": self.heats.iter().map(workload).collect::<Value>()})
    }
}

impl fmt::Display for RaceReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = self
            .names
            .iter()
            .map(String::len)
            .fold("server".len(), usize::max);
        writeln!(
            f,
            "{:16}{:width$}  tokens/s  first token  peak memory  ratio",
            "workload", "server"
        )?;
        for (heat, figures) in &self.heats {
            for (index, (name, own)) in self.names.iter().zip(figures).enumerate() {
                let peak = own
                    .peak_bytes
                    .map_or("unknown".into(), |bytes| Bytes(bytes as u64).to_string());
                write!(
                    f,
                    "{heat:16}{name:width$}{:10.1}{:11.2} s{peak:>13}",
                    own.tokens_per_second, own.first_token_seconds
                )?;
                ratio(figures)
                    .filter(|_| index == 0)
                    .map_or(Ok(()), |ratio| write!(f, "{ratio:7.2}"))?;
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
