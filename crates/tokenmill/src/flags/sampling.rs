//! Sampling parameters for `chat` and `complete`.

use clap::Args;
use engine::Params;

#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's)")]
pub struct SamplingFlags {
    /// The maximum number of tokens to generate
    #[arg(long, value_name = "N")]
    max_tokens: Option<i64>,
    /// The sampling temperature. 0 is greedy decoding
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Nucleus sampling: keep the likeliest tokens whose probabilities sum to P
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Keep the K likeliest tokens
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Drop tokens whose probability is below P times the likeliest token's
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Values above 1 penalize tokens that have already appeared
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// A stop string. May be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
}

impl SamplingFlags {
    pub fn params(self) -> Params {
        Params {
            max_tokens: self.max_tokens,
            temperature: self.temperature,
            top_p: self.top_p,
            top_k: self.top_k,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            stop: self.stop,
            stream: true,
            ..Params::default()
        }
    }
}
