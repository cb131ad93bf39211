//! What a request produces, and why it finishes.

use std::sync::Arc;

use ops::{Logprob, Logprobs, Result, bail};
use serde_json::Value;

/// Receives a call's outputs, on the engine's threads.
pub type OutputSink = Arc<dyn Fn(Output) + Send + Sync>;

/// What one request has produced since its last output: all of it, unless it streams.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The request's index among those submitted with it.
    pub index: usize,
    pub text: String,
    pub tokens: Vec<u32>,
    /// One for each token, if asked for.
    pub logprobs: Vec<Logprobs>,
    /// In the first output, if asked for: one for each prompt token but the first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// From a pooling model: the embedding, or the labels' scores. For a token-level task, those
    /// of each token in turn.
    pub vector: Vec<f32>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Set in the last output.
    pub finish: Option<Finish>,
}

impl Output {
    pub(crate) fn empty(index: usize) -> Self {
        Self {
            index,
            ..Self::default()
        }
    }

    /// What its request's budget is charged for it, until a reader refunds that. Its text is
    /// charged apart, and not refunded.
    pub fn memory_bytes(&self) -> usize {
        // A `Vec` may have twice the capacity that it uses.
        let logprob_bytes = |list: &[Logprobs]| {
            let num_top = list.first().map_or(0, |first| first.top.len());
            list.len() * 2 * (size_of::<Logprobs>() + num_top * size_of::<Logprob>())
        };
        2 * (size_of::<Self>() + size_of_val(&*self.tokens))
            + size_of_val(&*self.vector)
            + logprob_bytes(&self.logprobs)
            + logprob_bytes(&self.prompt_logprobs)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    Length,
    EndOfSequence,
    StopToken(u32),
    StopString(String),
    /// The model's logits were NaN or infinite.
    NotFinite,
    /// Its grammar could not go on, for this reason.
    GrammarFailed(String),
    /// Its request was denied the memory to go on, for this reason.
    OverBudget(String),
}

impl Finish {
    /// Fails if the request ended in an error.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::NotFinite => bail!(
                "not-finite",
                "the model's logits are not numbers; `tokenmill check --deep` finds damaged \
                 weights"
            ),
            Self::GrammarFailed(cause) => {
                bail!(
                    "bad-grammar",
                    "the output's grammar could not go on: {cause}"
                )
            }
            Self::OverBudget(cause) => bail!("over-budget", "the reply could not go on: {cause}"),
            _ => Ok(()),
        }
    }

    /// vLLM's `stop_reason`: the caller's stop token or stop string that ended it, or null.
    pub fn stop_reason(&self) -> Value {
        match self {
            Self::StopToken(token) => (*token).into(),
            Self::StopString(stop) => stop.as_str().into(),
            _ => Value::Null,
        }
    }

    /// OpenAI's `finish_reason`.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::EndOfSequence | Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::NotFinite | Self::GrammarFailed(_) | Self::OverBudget(_) => "error",
        }
    }
}
