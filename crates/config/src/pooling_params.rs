//! A request's pooling parameters, as vLLM's `PoolingParams`.

/// Unchecked. `None` takes the model's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolingParams {
    /// Truncates a Matryoshka embedding to this size, before it is normalized.
    pub dimensions: Option<i64>,
    /// Whether an embedding is normalized, or scores become probabilities.
    pub use_activation: Option<bool>,
    /// Whether each token gets a vector, in place of one for the prompt.
    pub per_token: bool,
}
