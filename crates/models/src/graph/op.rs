//! The nodes of a graph, and the values that pass between them.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use ops::{
    Activation, AttentionOptions, Conv1dShape, DeltaGates, Epilogue, GatedDeltaHeads, HeadRotation,
    Heads, Indexer, KeyPooling, KvSource, Mamba2Heads, MambaShape, NgramHash, Result, Rope,
    RopeStyle, Routing, RowwiseOp, ShortConvShape, StateSpec, StreamMix,
};

use super::{Affine, Finder, HeadSplit, Module, Norm, Opaque, Vector, Weight};

/// A matrix of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value {
    pub id: usize,
    pub width: usize,
    pub rows: Rows,
}

/// What a value has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Rows {
    /// Each token of the step, or each patch of an image.
    Tokens,
    /// Each run of this many patches.
    Merged(usize),
    /// Each token whose logits are being computed.
    Logits,
}

/// A value as an operation reads it, perhaps through a fused norm.
#[derive(Clone, Debug)]
pub struct Input {
    pub value: Value,
    pub norm: Option<Norm>,
}

impl Value {
    pub fn normed(self, norm: Norm) -> Input {
        Input {
            value: self,
            norm: Some(norm),
        }
    }
}

impl From<Value> for Input {
    fn from(value: Value) -> Self {
        Self { value, norm: None }
    }
}

impl From<&Input> for Input {
    fn from(input: &Input) -> Self {
        input.clone()
    }
}

impl Input {
    pub fn width(&self) -> usize {
        self.value.width
    }
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub inputs: Vec<Input>,
    /// A new value or, for an operation that works in place, an earlier one.
    pub output: Value,
    /// Values that only this node uses.
    pub workspace: Vec<Value>,
}

impl Node {
    pub fn new(op: Op, inputs: Vec<Input>, output: Value) -> Self {
        Self {
            op,
            inputs,
            output,
            workspace: Vec::new(),
        }
    }

    /// All that it reads or writes.
    pub fn values(&self) -> impl Iterator<Item = Value> {
        let inputs = self.inputs.iter().map(|input| input.value);
        inputs
            .chain([self.output])
            .chain(self.workspace.iter().copied())
    }
}

/// Each is one call of [`ops::Backend`], apart from attention, which first writes the KV cache.
#[derive(Clone, Debug)]
pub enum Op {
    Embed {
        table: Arc<Gemm>,
        ids: Ids,
        scale: f32,
    },
    EmbedNgrams {
        table: Arc<Gemm>,
        hash: Arc<NgramHash<Vector>>,
    },
    /// Copies image embeddings over the rows of their placeholder tokens.
    ScatterMmEmbeddings,
    Linear(Arc<Gemm>),
    /// Applies its input's norm, and concatenates every `merge` rows.
    Norm {
        merge: usize,
    },
    NormColumns(Vec<(Range<usize>, Norm)>),
    Add,
    Scale(Vector),
    Rowwise(Arc<RowwiseOp<Vector>>),
    /// Its inputs are the streams, and then any weights.
    MixStreams(StreamMix<Vector>),
    RotateHeads {
        rope: Arc<Rope>,
        rotation: HeadRotation,
    },
    /// Caches entries made from its output, which it leaves as it is.
    Compress(Arc<Compressor>),
    /// Its inputs are the queries, and then any weights.
    SelectKeys(Indexer),
    /// Keeps the rows that the [`super::ForwardContext`] selects.
    SelectRows,
    SelectColumns {
        columns: Range<usize>,
        selects_rows: bool,
    },
    /// Its inputs are `qkv`, and then any selection.
    Attention {
        attention: Arc<Attention>,
        cache: usize,
    },
    Recurrent {
        mixer: Arc<Recurrent>,
        cache: usize,
    },
    Moe(Arc<Moe>),
}

impl Op {
    /// The indices of the caches that it uses.
    pub fn caches(&self) -> impl Iterator<Item = usize> + use<> {
        let caches = match self {
            Self::Attention { attention, cache } => [Some(*cache), attention.compressed_cache],
            Self::Recurrent { cache, .. } => [Some(*cache), None],
            Self::Compress(compressor) => {
                let window = compressor
                    .pooling
                    .as_ref()
                    .map(|pooling| pooling.window_layer);
                [Some(compressor.cache), window]
            }
            Self::SelectKeys(indexer) => [Some(indexer.cache_layer), None],
            Self::EmbedNgrams { hash, .. } => [Some(hash.cache_layer), None],
            _ => [None, None],
        };
        caches.into_iter().flatten()
    }

    pub fn writes_cache(&self) -> bool {
        match self {
            Self::Attention { attention, .. } => attention.kv_source != KvSource::Shared,
            Self::SelectKeys(_) => false,
            _ => self.caches().next().is_some(),
        }
    }

    /// The heads that tensor-parallel ranks share out. Each rank reads only its own heads' columns.
    pub fn heads(&self) -> Option<Heads> {
        match self {
            Self::Attention { attention, .. } => Some(attention.heads),
            Self::Recurrent { mixer, .. } => Some(mixer.state().grouping()),
            _ => None,
        }
    }
}

/// What an embedding table is indexed by.
#[derive(Clone, Copy, Debug)]
pub enum Ids {
    Tokens,
    /// Those below `count`. Any other takes the first row.
    TokensBelow {
        count: usize,
    },
    Positions {
        offset: usize,
    },
    /// 1 in the second text of a pair, if the table has such a row, and otherwise 0.
    TokenTypes {
        count: usize,
    },
    /// Each patch's place in its image, in reading order.
    PatchPositions,
}

/// The weights of a linear node.
#[derive(Clone, Debug)]
pub struct Gemm {
    pub weights: GemmWeights,
    pub width: usize,
    pub epilogue: Epilogue,
    /// Whether ranks split the output columns evenly and all-gather them. Otherwise each computes
    /// only the columns of its own heads, and the output is sharded.
    pub gather_output: bool,
}

#[derive(Clone, Debug)]
pub enum GemmWeights {
    Merged(Vec<Segment>),
    PerHead(PerHead),
}

/// One weight of a merged linear layer.
#[derive(Clone, Debug)]
pub struct Segment {
    pub weight: Weight,
    /// Where its outputs begin.
    pub column: usize,
    pub split: HeadSplit,
}

/// A block-diagonal matrix: each head maps its own input columns to its own output columns.
#[derive(Clone, Debug)]
pub struct PerHead {
    pub weight: Weight,
    pub heads: usize,
    /// Of each head.
    pub outputs: usize,
    /// Head `i` reads from column `first_input + i * input_stride`.
    pub first_input: usize,
    pub input_stride: usize,
    pub block: Opaque<HeadBlock>,
}

/// Makes one head's block from the whole weight.
pub type HeadBlock = Arc<dyn Fn(&Affine, usize) -> Affine + Send + Sync>;

impl Gemm {
    /// Weights that all begin at the first column: one, or the two of a gate.
    pub fn column_parallel(weights: Vec<Weight>, epilogue: Epilogue) -> Self {
        let width = weights[0].outputs;
        let segment = |weight| Segment {
            weight,
            column: 0,
            split: HeadSplit::Replicated,
        };
        Self {
            weights: GemmWeights::Merged(weights.into_iter().map(segment).collect()),
            width,
            epilogue,
            gather_output: true,
        }
    }

    /// Weights side by side, from `first_column` on, each sharded by its heads.
    pub fn by_heads(weights: Vec<(Weight, HeadSplit)>, first_column: usize) -> Self {
        let mut segments = Vec::new();
        let mut column = first_column;
        for (weight, split) in weights {
            let next_column = column + weight.outputs;
            segments.push(Segment {
                weight,
                column,
                split,
            });
            column = next_column;
        }
        Self {
            weights: GemmWeights::Merged(segments),
            width: column,
            epilogue: Epilogue::Plain,
            gather_output: false,
        }
    }

    /// For one of several GEMMs that fill a value of this width.
    pub fn with_width(self, width: usize) -> Self {
        Self { width, ..self }
    }

    /// None, if it is block-diagonal.
    pub fn segments(&self) -> &[Segment] {
        match &self.weights {
            GemmWeights::Merged(segments) => segments,
            GemmWeights::PerHead(_) => &[],
        }
    }
}

/// The settings and parameters of [`ops::Attention`].
#[derive(Clone, Debug)]
pub struct Attention {
    /// Where the scales of an FP8 KV cache are stored, if there are any.
    pub module: Module,
    pub heads: Heads,
    pub scale: f32,
    pub sliding_window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub rope: Option<Arc<Rope>>,
    pub kv_source: KvSource,
    pub q_norm: Option<Norm>,
    pub k_norm: Option<Norm>,
    pub v_norm: Option<Norm>,
    pub sinks: Option<Vector>,
    pub alibi_slopes: Option<Vector>,
    pub compressed_cache: Option<usize>,
    pub options: AttentionOptions,
}

/// The settings and parameters of [`ops::Compressor`].
#[derive(Debug)]
pub struct Compressor {
    pub cache: usize,
    pub pooling: Option<KeyPooling<Vector>>,
    pub norm: Option<Norm>,
    pub rope: Option<Arc<Rope>>,
    pub rope_style: RopeStyle,
}

/// A layer with a recurrent state. Each has the fields of its namesake in [`ops`].
#[derive(Debug)]
pub enum Recurrent {
    GatedDeltaNet {
        heads: GatedDeltaHeads,
        conv_weight: Vector,
        decay_rate: Vector,
        dt_bias: Vector,
        norm: Norm,
        gates: DeltaGates,
    },
    Mamba2 {
        heads: Mamba2Heads,
        conv_weight: Vector,
        conv_bias: Option<Vector>,
        decay_rate: Vector,
        dt_bias: Vector,
        dt_limit: RangeInclusive<f32>,
        skip: Vector,
        is_gated: bool,
    },
    /// Its inputs are `x`, `dt`, and one that ends in `B` and `C`.
    Mamba {
        shape: MambaShape,
        decay_rate: Vector,
        skip: Vector,
    },
    CausalConv1d {
        shape: Conv1dShape,
        weight: Vector,
        bias: Option<Vector>,
    },
    ShortConv {
        shape: ShortConvShape,
        conv_weight: Vector,
        conv_bias: Option<Vector>,
    },
}

impl Recurrent {
    pub fn state(&self) -> StateSpec {
        match self {
            Self::GatedDeltaNet { heads, .. } => StateSpec::GatedDeltaNet(*heads),
            Self::Mamba2 { heads, .. } => StateSpec::Mamba2(*heads),
            Self::Mamba { shape, .. } => StateSpec::Mamba(*shape),
            Self::CausalConv1d { shape, .. } => StateSpec::CausalConv1d(*shape),
            Self::ShortConv { shape, .. } => StateSpec::ShortConv(*shape),
        }
    }
}

/// The settings and parameters of [`ops::Moe`].
#[derive(Debug)]
pub struct Moe {
    pub router: Weight,
    pub router_soft_cap: Option<f32>,
    pub routing: Routing<Vector>,
    pub top_k: usize,
    pub norm_topk_prob: bool,
    pub expert_scales: Option<Vector>,
    pub experts: Experts,
}

#[derive(Debug)]
pub struct Experts {
    /// The block that holds them, with their router.
    pub module: Module,
    pub count: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub activation: Activation,
    pub is_gated: bool,
    /// Knows how the family's checkpoints store them.
    pub find: Opaque<FindExperts>,
}

pub type FindExperts = fn(&Finder, &Experts) -> Result<Vec<ExpertWeights>>;

pub struct ExpertWeights {
    /// `gate_proj` and `up_proj`, or only the latter.
    pub up: Vec<Affine>,
    pub down: Affine,
}

impl Experts {
    pub fn weights(&self, finder: &Finder) -> Result<Vec<ExpertWeights>> {
        (self.find.0)(finder, self)
    }

    pub fn epilogue(&self) -> Epilogue {
        if self.is_gated {
            Epilogue::Gate(self.activation)
        } else {
            Epilogue::Activate(self.activation)
        }
    }
}
