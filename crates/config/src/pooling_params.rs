//! What a request may set about pooling.

/// Unchecked. What is `None` takes the model's default.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolingParams {
    /// Keeps only the first of an embedding's numbers, before it is normalized.
    pub dimensions: Option<i64>,
    /// Whether an embedding is normalized, or scores become probabilities.
    pub use_activation: Option<bool>,
}
