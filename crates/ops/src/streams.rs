//! Several residual streams, side by side in a row: hyper-connections (Zhu et al.,
//! arXiv:2409.19606) and AltUp (Baykal et al., arXiv:2301.13310).

/// The most residual streams.
pub const MAX_STREAMS: usize = 16;

/// Output stream `j` is the sum over input streams `i` of `weights[j * inputs + i] * x[i]`.
#[derive(Clone, Debug)]
pub struct StreamMix<V> {
    pub inputs: usize,
    pub outputs: usize,
    /// Whether the sums are added to the output.
    pub accumulates: bool,
    pub weights: MixWeights<V>,
}

#[derive(Clone, Debug)]
pub enum MixWeights<V> {
    Constant(V),
    /// Each token has its own, in a tensor.
    PerToken {
        first_column: usize,
    },
}
