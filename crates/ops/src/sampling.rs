//! What the sampler is given for each row of logits, and what it returns.

use std::collections::HashMap;

/// The shape of the distribution that a token is drawn from. Applied in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    pub min_p: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Penalties {
    pub repetition: f32,
    pub frequency: f32,
    pub presence: f32,
}

impl Penalties {
    pub const NONE: Self = Self {
        repetition: 1.0,
        frequency: 0.0,
        presence: 0.0,
    };
}

/// What to do with one row of logits.
#[derive(serde::Serialize)]
pub struct SamplingMetadata<'a> {
    pub choice: Choice<'a>,
    /// Report the chosen token's logprob and this many of the likeliest, all from the raw logits.
    pub logprobs: Option<usize>,
}

#[derive(serde::Serialize)]
pub enum Choice<'a> {
    /// The next token is known: it is part of a prompt.
    Given(u32),
    Sample(SamplingInputs<'a>),
}

#[derive(serde::Serialize)]
pub struct SamplingInputs<'a> {
    pub sampling: Sampling,
    /// In `[0, 1)`. All randomness comes from here, so a device needs no generator.
    pub uniform: f64,
    /// If not empty, the only tokens that may be drawn, in rising order.
    pub allowed: &'a [u32],
    /// If not empty, a grammar's bitmask: a token may be drawn if its bit is set.
    pub mask: &'a [u32],
    pub banned: &'a [u32],
    /// `logit_bias`.
    pub bias: &'a [(u32, f32)],
    pub penalties: Penalties,
    /// Every token of the prompt and output, with its count in the output.
    pub seen: &'a HashMap<u32, u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Logprob {
    pub token: u32,
    pub logprob: f32,
    /// 1 for the likeliest token.
    pub rank: u32,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Logprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct SamplerOutput {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}
