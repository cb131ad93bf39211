use clap::Args;
use engine::Params;

#[derive(Args)]
#[command(next_help_heading = "Sampling (the defaults are the model's)")]
pub struct SamplingFlags {
    /// The most tokens to generate
    #[arg(long, value_name = "N")]
    max_tokens: Option<i64>,
    /// 0 always takes the likeliest token
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Sample from the fewest tokens that hold this much probability
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// Sample from this many of the likeliest tokens
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    top_k: Option<i64>,
    /// Leave out tokens less likely than this share of the likeliest
    #[arg(long, value_name = "P")]
    min_p: Option<f64>,
    /// Above 1, makes tokens that have appeared less likely
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f64>,
    /// Stop at this text; may be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
}

impl SamplingFlags {
    pub fn params(self) -> Params {
        let Self {
            max_tokens,
            temperature,
            top_p,
            top_k,
            min_p,
            repetition_penalty,
            stop,
        } = self;
        Params {
            max_tokens,
            temperature,
            top_p,
            top_k,
            min_p,
            repetition_penalty,
            stop,
            stream: true,
            ..Params::default()
        }
    }
}
