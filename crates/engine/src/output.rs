use ops::{Logprobs, Result, bail};
use serde_json::Value;

/// What one request has produced since its last output: all of it, unless it streams.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The request's place among those submitted with it.
    pub index: usize,
    pub text: String,
    pub tokens: Vec<u32>,
    /// One for each token, if asked for.
    pub logprobs: Vec<Logprobs>,
    /// In the first output, if asked for: one for each prompt token but the first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// From a model that pools: the embedding, or the labels' scores.
    pub vector: Vec<f32>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Set in the last output.
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    Length,
    EndOfSequence,
    StopToken(u32),
    StopString(String),
    /// The model's logits were not numbers.
    NotFinite,
    /// Its grammar could not go on, for this reason.
    GrammarFailed(String),
}

impl Finish {
    /// Fails if the sequence did.
    pub fn check(&self) -> Result<()> {
        match self {
            Self::NotFinite => bail!(
                "not-finite",
                "the model's logits are not numbers; `tokenmill check --deep` finds damaged weights"
            ),
            Self::GrammarFailed(cause) => {
                bail!("bad-grammar", "the output's grammar could not go on ({cause}); simplify it")
            }
            _ => Ok(()),
        }
    }

    /// The caller's own token or string that ended it, or null.
    pub fn stop_reason(&self) -> Value {
        match self {
            Self::StopToken(token) => (*token).into(),
            Self::StopString(stop) => stop.as_str().into(),
            _ => Value::Null,
        }
    }

    /// OpenAI's word for it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Length => "length",
            Self::EndOfSequence | Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::NotFinite | Self::GrammarFailed(_) => "error",
        }
    }
}
