//! `vllm bench throughput` and `vllm bench latency`, on random tokens.

use std::fmt;
use std::time::Instant;

use engine::{Engine, Error, Params, Result};
use serde_json::{Value, json};

const PERCENTILES: [u32; 6] = [10, 25, 50, 75, 90, 99];

#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub prompts: usize,
    /// Tokens that all prompts begin with, before their own.
    pub prefix_len: usize,
    pub input_len: usize,
    pub output_len: usize,
    /// Each length is drawn evenly from within this share of itself.
    pub range_ratio: f64,
    /// Samples of each prompt.
    pub n: usize,
}

pub struct Throughput {
    seconds: f64,
    requests: usize,
    prompt_tokens: usize,
    output_tokens: usize,
}

pub struct Latency {
    seconds: Vec<f64>,
}

impl Workload {
    /// The most tokens that a request has.
    pub fn longest(&self) -> usize {
        self.prefix_len
            + self.input_len
            + self.spread(self.input_len)
            + self.output_len
            + self.spread(self.output_len)
    }

    fn spread(&self, len: usize) -> usize {
        (len as f64 * self.range_ratio) as usize
    }

    /// Draws one request's input and output lengths.
    pub(crate) fn lengths(&self, random: &mut fastrand::Rng) -> [usize; 2] {
        [self.input_len, self.output_len]
            .map(|len| random.usize(len - self.spread(len)..=len + self.spread(len)))
    }

    /// Each seed gives other prompts, so that no run finds an earlier one's in the prefix cache.
    pub fn throughput(&self, engine: &Engine, seed: u64) -> Result<Throughput> {
        let mut random = fastrand::Rng::with_seed(seed);
        let tokens = |random: &mut fastrand::Rng, len| {
            (0..len)
                .map(|_| random.u32(..engine.vocabulary() as u32))
                .collect::<Vec<_>>()
        };
        let prefix = tokens(&mut random, self.prefix_len);
        let mut requests = Vec::new();
        let mut prompt_tokens = 0;
        for _ in 0..self.prompts {
            let [input, output] = self.lengths(&mut random);
            let prompt = [prefix.clone(), tokens(&mut random, input)].concat();
            prompt_tokens += prompt.len();
            let params = Params {
                n: Some(self.n as i64),
                max_tokens: Some(output as i64),
                temperature: Some(1.0),
                top_p: Some(1.0),
                ignore_eos: true,
                ..Params::default()
            };
            requests.extend(
                engine
                    .requests(vec![prompt], &params)
                    .map_err(|invalid| Error::new("bad-flag", invalid.message))?,
            );
        }
        let began = Instant::now();
        let mut output_tokens = 0;
        engine.run(requests, |output| output_tokens += output.tokens.len())?;
        Ok(Throughput {
            seconds: began.elapsed().as_secs_f64(),
            requests: self.prompts,
            prompt_tokens,
            output_tokens,
        })
    }

    pub fn latency(&self, engine: &Engine, warm_ups: usize, runs: usize) -> Result<Latency> {
        let seconds =
            (0..warm_ups + runs).map(|run| Ok(self.throughput(engine, run as u64)?.seconds));
        Ok(Latency {
            seconds: seconds.collect::<Result<Vec<_>>>()?.split_off(warm_ups),
        })
    }
}

impl Throughput {
    fn rate(&self, count: usize) -> f64 {
        count as f64 / self.seconds
    }

    /// Counting prompts and output.
    pub fn tokens_per_second(&self) -> f64 {
        self.rate(self.prompt_tokens + self.output_tokens)
    }

    pub fn json(&self) -> Value {
        let tokens = self.prompt_tokens + self.output_tokens;
        json!({
            "elapsed_time": self.seconds,
            "num_requests": self.requests,
            "total_num_tokens": tokens,
            "requests_per_second": self.rate(self.requests),
            "tokens_per_second": self.rate(tokens),
        })
    }
}

impl fmt::Display for Throughput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [requests, total, output] = [
            self.requests,
            self.prompt_tokens + self.output_tokens,
            self.output_tokens,
        ]
        .map(|count| self.rate(count));
        writeln!(
            f,
            "Throughput: {requests:.2} requests/s, {total:.2} total tokens/s, {output:.2} output \
             tokens/s"
        )?;
        writeln!(f, "Total num prompt tokens:  {}", self.prompt_tokens)?;
        writeln!(f, "Total num output tokens:  {}", self.output_tokens)
    }
}

impl Latency {
    fn mean(&self) -> f64 {
        self.seconds.iter().sum::<f64>() / self.seconds.len() as f64
    }

    pub fn json(&self) -> Value {
        let percentiles: Value = PERCENTILES
            .iter()
            .map(|&percent| (percent.to_string(), percentile(&self.seconds, percent)))
            .collect();
        json!({"avg_latency": self.mean(), "latencies": self.seconds, "percentiles": percentiles})
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Avg latency: {} seconds", self.mean())?;
        PERCENTILES.iter().try_for_each(|&percent| {
            writeln!(
                f,
                "{percent}% percentile latency: {} seconds",
                percentile(&self.seconds, percent)
            )
        })
    }
}

/// Interpolates between the two nearest values.
pub fn percentile(values: &[f64], percent: impl Into<f64>) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let at = percent.into() / 100.0 * (sorted.len() - 1) as f64;
    sorted[at as usize] + at.fract() * (sorted[at.ceil() as usize] - sorted[at as usize])
}
