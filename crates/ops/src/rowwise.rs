//! Small operations that change each row in place, some with the same row of another tensor.

use crate::{Activation, Result};

#[derive(Clone, Debug)]
pub enum RowwiseOp<V> {
    /// Multiplies each head's columns by that head's column of the other tensor.
    GateHeads,
    /// Multiplies each column by its own factor.
    ScaleColumns(V),
    /// Limits each value to ± this.
    Clamp(f32),
    /// Apertus's activation (Huang and Schlag, arXiv:2411.13010). Each parameter is one number, as
    /// it is stored: the alphas have yet to pass a softplus.
    Xielu {
        alpha_p: V,
        alpha_n: V,
        beta: V,
        eps: V,
    },
    /// Gemma 3n's activation sparsity: `activation(relu(x - mean - std_multiplier * std))`.
    GaussianTopk {
        std_multiplier: f32,
        activation: Activation,
    },
    /// Scales the row to the root mean square of the other.
    MatchRms,
    /// Turns logits into the weights of manifold-constrained hyper-connections (mHC; Xie et al.,
    /// arXiv:2512.24880): `pre`, and then, if the row goes on, `post` and `comb`. Sinkhorn's
    /// iterations make `comb` doubly stochastic, and it is left transposed, as a
    /// [`crate::StreamMix`] reads it.
    HyperConnection {
        streams: usize,
        /// One for each of the row's parts.
        scale: V,
        base: V,
        iterations: usize,
        eps: f32,
    },
    /// Column `i` becomes the sigmoid of the signed square root of `x[i] · other[i] / √width`, for
    /// each stream `i`: how well an n-gram's key agrees with it.
    StreamAgreement { streams: usize },
}

impl<V> RowwiseOp<V> {
    /// The same operation, with `load` applied to its vectors.
    pub fn map<W>(&self, mut load: impl FnMut(&V) -> Result<W>) -> Result<RowwiseOp<W>> {
        Ok(match *self {
            Self::GateHeads => RowwiseOp::GateHeads,
            Self::ScaleColumns(ref factors) => RowwiseOp::ScaleColumns(load(factors)?),
            Self::Clamp(limit) => RowwiseOp::Clamp(limit),
            Self::Xielu {
                ref alpha_p,
                ref alpha_n,
                ref beta,
                ref eps,
            } => RowwiseOp::Xielu {
                alpha_p: load(alpha_p)?,
                alpha_n: load(alpha_n)?,
                beta: load(beta)?,
                eps: load(eps)?,
            },
            Self::GaussianTopk {
                std_multiplier,
                activation,
            } => RowwiseOp::GaussianTopk {
                std_multiplier,
                activation,
            },
            Self::MatchRms => RowwiseOp::MatchRms,
            Self::HyperConnection {
                streams,
                ref scale,
                ref base,
                iterations,
                eps,
            } => RowwiseOp::HyperConnection {
                streams,
                scale: load(scale)?,
                base: load(base)?,
                iterations,
                eps,
            },
            Self::StreamAgreement { streams } => RowwiseOp::StreamAgreement { streams },
        })
    }
}
