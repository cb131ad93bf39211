use ops::Logprobs;

/// What one request has produced since its last output: all of it, unless it streams.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// The request's place among those submitted with it.
    pub index: usize,
    pub text: String,
    pub tokens: Vec<u32>,
    /// One for each token, if asked for.
    pub logprobs: Vec<Logprobs>,
    /// In the first output, if asked for: one for each prompt token but the first.
    pub prompt_logprobs: Vec<Logprobs>,
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Set in the last output.
    pub finish: Option<Finish>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Length,
    EndOfSequence,
    StopToken(u32),
    StopString(String),
    /// The model's logits were not numbers.
    NotFinite,
}
