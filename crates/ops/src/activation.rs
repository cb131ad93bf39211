//! Activation functions.

/// The activation function of an MLP or a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    /// transformers' `relu2`.
    ReluSquared,
    Sigmoid,
    /// gpt-oss's clamped SwiGLU: `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most
    /// `limit` and `up` within ±`limit`.
    SwigluOai {
        alpha: f32,
        limit: f32,
    },
}
