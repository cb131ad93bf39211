//! What a model may need and a back end may lack.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    Alibi,
    AltUp,
    ChunkedAttention,
    ClampedSwiglu,
    ClipQkv,
    CompressedKv,
    CausalConv1d,
    /// A sigmoid output gate, or a `beta` of up to 2.
    DeltaNetOptions,
    HashRouting,
    HeadGates,
    HyperConnections,
    KimiDeltaAttention,
    Mamba,
    Mamba2,
    NarrowValues,
    NgramEmbeddings,
    NormsAfterRope,
    /// A table with fewer rows than the vocabulary, whose first row stands for the rest.
    PartialEmbeddings,
    QueryScale,
    /// Any but a plain softmax, or sigmoids with a correction bias.
    RoutingOptions,
    RouterWeightOnInput,
    ScaledProjections,
    ShortConv,
    SoftplusGates,
    SparseAttention,
    StreamMix,
    Xielu,
}

impl Feature {
    /// As it follows "has" in a sentence.
    pub fn name(self) -> &'static str {
        match self {
            Self::Alibi => "ALiBi",
            Self::AltUp => "AltUp",
            Self::ChunkedAttention => "chunked attention",
            Self::ClampedSwiglu => "a clamped SwiGLU",
            Self::ClipQkv => "clip_qkv",
            Self::CompressedKv => "compressed KV",
            Self::CausalConv1d => "causal convolutions",
            Self::DeltaNetOptions => "a variant of Gated DeltaNet",
            Self::HashRouting => "hash routing",
            Self::HeadGates => "a gate for each head",
            Self::HyperConnections => "hyper-connections",
            Self::KimiDeltaAttention => "Kimi delta attention",
            Self::Mamba => "Mamba layers",
            Self::Mamba2 => "Mamba2 layers",
            Self::NarrowValues => "values narrower than keys",
            Self::NgramEmbeddings => "n-gram embeddings",
            Self::NormsAfterRope => "QK-norm after RoPE",
            Self::PartialEmbeddings => "embeddings for only part of the vocabulary",
            Self::QueryScale => "queries scaled by position",
            Self::RoutingOptions => "a variant of expert routing",
            Self::RouterWeightOnInput => "router weights on the experts' input",
            Self::ScaledProjections => "multipliers on projections",
            Self::ShortConv => "short convolution layers",
            Self::SoftplusGates => "softplus gates",
            Self::SparseAttention => "sparse attention",
            Self::StreamMix => "several residual streams",
            Self::Xielu => "the xIELU activation",
        }
    }
}
