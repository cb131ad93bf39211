//! The flags of `bench serve` that say when requests are sent.

use clap::Args;
use lab::{Arrivals, RequestRate};
use serde_json::{Value, json};

use super::positive;
use crate::flags::values::count;

#[derive(Args)]
#[command(next_help_heading = "Load")]
pub struct LoadFlags {
    /// Requests per second. inf sends all at once
    #[arg(long, value_name = "RATE", default_value_t = f64::INFINITY, value_parser = positive)]
    request_rate: f64,
    /// The shape of the gamma distribution of request intervals. 1 is a Poisson process, lower is
    /// burstier, and higher is more even
    #[arg(long, value_name = "SHAPE", default_value_t = 1.0, value_parser = positive)]
    burstiness: f64,
    /// The maximum number of concurrent requests
    #[arg(long, value_name = "N", value_parser = count::<4096>)]
    pub max_concurrency: Option<usize>,
    /// The number of untimed warmup requests
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub num_warmups: u16,
    /// Raise the request rate during the run, instead of keeping to --request-rate
    #[arg(long, value_name = "CURVE", value_parser = ["linear", "exponential"])]
    #[arg(requires_all = ["ramp_up_start_rps", "ramp_up_end_rps"], conflicts_with = "request_rate")]
    ramp_up_strategy: Option<String>,
    /// The rate at the first request
    #[arg(long, value_name = "RATE", requires = "ramp_up_strategy", value_parser = finite_rate)]
    ramp_up_start_rps: Option<f64>,
    /// The rate at the last request
    #[arg(long, value_name = "RATE", requires = "ramp_up_strategy", value_parser = finite_rate)]
    ramp_up_end_rps: Option<f64>,
}

fn finite_rate(text: &str) -> Result<f64, &'static str> {
    match positive(text) {
        Ok(rate) if rate <= 1e9 => Ok(rate),
        _ => Err("expected a finite number of at least 0.0001"),
    }
}

impl LoadFlags {
    /// The strategy, and the first and last rates.
    fn ramp_up(&self) -> Option<(&str, [f64; 2])> {
        let rates = [self.ramp_up_start_rps?, self.ramp_up_end_rps?];
        Some((self.ramp_up_strategy.as_deref()?, rates))
    }

    pub fn arrivals(&self) -> Arrivals {
        Arrivals {
            rate: match self.ramp_up() {
                Some(("linear", rates)) => RequestRate::Linear(rates),
                Some((_, rates)) => RequestRate::Exponential(rates),
                None => RequestRate::Constant(self.request_rate),
            },
            burstiness: self.burstiness,
        }
    }

    /// As in the names of vLLM's result files.
    pub fn describe(&self) -> String {
        let rate = match self.ramp_up() {
            Some((strategy, [start, end])) => format!("ramp-up-{strategy}-{start}qps-{end}qps"),
            None => format!("{:?}qps", self.request_rate),
        };
        match self.max_concurrency {
            Some(count) => format!("{rate}-concurrency{count}"),
            None => rate,
        }
    }

    pub fn add_ramp_up(&self, json: &mut Value) {
        if let Some((strategy, [start, end])) = self.ramp_up() {
            json["ramp_up_strategy"] = json!(strategy);
            json["ramp_up_start_rps"] = json!(start);
            json["ramp_up_end_rps"] = json!(end);
        }
    }
}
