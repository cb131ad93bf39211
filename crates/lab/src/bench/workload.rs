//! Synthetic workloads: how many requests there are, and how long they are.

use std::fmt;
use std::str::FromStr;

use fastrand::Rng;
use ops::{Error, Result, error};
use serde::{Serialize, Serializer};

/// The parameters of vLLM's `random` dataset.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub num_prompts: usize,
    /// The length of a prefix that all prompts share, in addition to `input_len`.
    pub prefix_len: usize,
    pub input_len: usize,
    pub output_len: usize,
    /// Each length is drawn uniformly from `len * (1 ± range_ratio)`.
    pub range_ratio: f64,
    /// The number of sequences for each prompt.
    pub n: usize,
}

impl Workload {
    /// The maximum of prompt plus output tokens in one request.
    pub fn max_request_len(&self) -> usize {
        let max_input_len = self.input_len + spread(self.input_len, self.range_ratio);
        let max_output_len = self.output_len + spread(self.output_len, self.range_ratio);
        self.prefix_len + max_input_len + max_output_len
    }

    /// Draws a length around `len`.
    pub(super) fn sample_len(&self, len: usize, rng: &mut Rng) -> usize {
        sample_len(len, self.range_ratio, rng)
    }
}

fn spread(len: usize, range_ratio: f64) -> usize {
    (len as f64 * range_ratio) as usize
}

/// Draws uniformly from `len * (1 ± range_ratio)`.
pub(super) fn sample_len(len: usize, range_ratio: f64, rng: &mut Rng) -> usize {
    let spread = spread(len, range_ratio);
    rng.usize(len - spread..=len + spread)
}

pub fn random_tokens(len: usize, vocab_size: u32, rng: &mut Rng) -> Vec<u32> {
    (0..len).map(|_| rng.u32(..vocab_size)).collect()
}

/// Concurrent requests of equal length, written `REQUESTSxINPUT:OUTPUT`.
#[derive(Clone, Copy, Debug)]
pub struct BatchShape {
    pub(crate) num_requests: usize,
    pub(crate) input_len: usize,
    pub(crate) output_len: usize,
}

impl BatchShape {
    fn parse(text: &str) -> Option<Self> {
        let number = |text: &str, max: usize| {
            let number = text.parse().ok()?;
            (1..=max).contains(&number).then_some(number)
        };
        let (num_requests, lengths) = text.split_once('x')?;
        let (input_len, output_len) = lengths.split_once(':')?;
        Some(Self {
            num_requests: number(num_requests, 1024)?,
            input_len: number(input_len, 1 << 20)?,
            output_len: number(output_len, 1 << 20)?,
        })
    }

    /// Shortens the requests to fit a context length, the longer of input and output first.
    pub(crate) fn fit_to(self, max_model_len: usize) -> Self {
        let excess = (self.input_len + self.output_len).saturating_sub(max_model_len);
        let mut output_len = self.output_len;
        if output_len > self.input_len {
            output_len = output_len.saturating_sub(excess);
        }
        let output_len = output_len.min(max_model_len.saturating_sub(1)).max(1);
        let max_input_len = max_model_len.saturating_sub(output_len);
        let input_len = self.input_len.min(max_input_len).max(1);
        Self {
            input_len,
            output_len,
            ..self
        }
    }

    pub(crate) fn workload(self) -> Workload {
        Workload {
            num_prompts: self.num_requests,
            prefix_len: 0,
            input_len: self.input_len,
            output_len: self.output_len,
            range_ratio: 0.0,
            n: 1,
        }
    }
}

impl FromStr for BatchShape {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            error!(
                "bad-flag",
                "expected REQUESTSxINPUT:OUTPUT, such as 8x1024:32, with at most 1024 requests"
            )
        })
    }
}

impl fmt::Display for BatchShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!(
            "{}x{}:{}",
            self.num_requests, self.input_len, self.output_len
        ))
    }
}

impl Serialize for BatchShape {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
