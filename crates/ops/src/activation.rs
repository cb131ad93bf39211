//! Activation functions.

/// The activation function of an MLP or a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Identity,
    Silu,
    Gelu,
    GeluTanh,
    Relu,
    /// transformers' `relu2`.
    ReluSquared,
    Sigmoid,
    Softplus,
    /// DeepSeek-V4's SwiGLU, with `gate` at most `limit` and `up` within ±`limit`.
    SiluClamped {
        limit: f32,
    },
    /// Step's SwiGLU, with `silu(gate)` at most `limit` and `up` within ±`limit`.
    SwigluStep {
        limit: f32,
    },
    /// gpt-oss's clamped SwiGLU: `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most
    /// `limit` and `up` within ±`limit`.
    SwigluOai {
        alpha: f32,
        limit: f32,
    },
}

impl Activation {
    /// Whether a gated MLP clamps `up`, so that its output is not proportional to it.
    pub fn clamps_up(self) -> bool {
        matches!(
            self,
            Self::SiluClamped { .. } | Self::SwigluStep { .. } | Self::SwigluOai { .. }
        )
    }
}
