//! The layers of a transformer, as plain data.

use ops::{
    Activation, AttentionSpec, GatedDeltaHeads, Heads, LayerCacheSpec, MAX_HEAD_DIM, NormKind,
    Result, Role, Rope, bail,
};

#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub hidden: usize,
    pub layers: Vec<LayerShape>,
    pub ropes: Vec<Rope>,
    /// Rows in the table of learned positions, if there is one.
    pub positions: Option<usize>,
    pub norm: NormKind,
    pub epsilon: f32,
    pub activation: Activation,
    pub attention_cap: Option<f32>,
    pub qk_norm: bool,
    /// An RMS norm with no weight, on each value head.
    pub value_norm: bool,
    pub has_sinks: bool,
    /// Whether each query head comes with a gate for its result.
    pub gates_attention: bool,
    /// Whether each layer ends by multiplying the stream by a number.
    pub scales_layers: bool,
    /// The width of the input that each layer gets from the token.
    pub per_layer: Option<usize>,
    pub encoder: Option<Encoder>,
    /// Whether the q, k and v, the attention output and the MLP projections must have biases. Any
    /// may.
    pub biases: [bool; 3],
    pub names: Names,
}

/// All of an encoder's tokens see each other. Its norms follow the sums into the stream, and the
/// "final" one comes first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Encoder {
    /// Rows in the table that tells a pair's second text from its first.
    pub types: usize,
    /// The first token's row among the positions.
    pub first_position: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerShape {
    pub mixing: Mixing,
    pub heads: Heads,
    pub window: Option<usize>,
    /// An index into the architecture's ropes.
    pub rope: usize,
    pub attention_scale: f32,
    /// Of its dense MLP, which may run beside experts.
    pub inner: usize,
    pub experts: Option<Routing>,
}

/// How a layer's tokens learn of each other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mixing {
    Attention,
    /// Attention whose keys and values come from one projection.
    TiedValues,
    /// Attention to this earlier layer's keys and values.
    Shared(usize),
    Latent(Latent),
    GatedDeltaNet(GatedDeltaHeads),
}

/// The widths in latent attention.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Latent {
    /// Between the two projections that make queries, if there are two.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The parts of a query or key that rope leaves alone and turns.
    pub unturned: usize,
    pub turned: usize,
    pub value: usize,
    /// Whether the numbers that turn together are stored side by side.
    pub is_interleaved: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing {
    pub count: usize,
    pub active: usize,
    pub normalize: bool,
    pub inner: usize,
    pub kind: Experts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Experts {
    Plain,
    /// With biases, and with a gate's rows and the others' taking turns.
    Interleaved,
    /// Beside a dense MLP that has a gate of one number.
    WithGatedMlp,
    /// Beside a dense MLP, each with norms of its own, as the router has.
    WithNormedMlp,
    /// Chosen within groups, and beside a dense MLP.
    Grouped {
        groups: usize,
        kept: usize,
        gain: f32,
    },
}

/// Where the tensors are. All but the head lie under one of `prefixes`, and those of a layer under
/// `layers` and its index.
#[derive(Clone, Debug)]
pub(crate) struct Names {
    pub prefixes: &'static [&'static str],
    pub embedding: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub mlp_norm: &'static str,
    /// Norms on the outputs of attention and of the MLP.
    pub output_norms: Option<[&'static str; 2]>,
    pub attention: &'static str,
    /// Three projections, or one with their rows in that order.
    pub qkv: &'static [&'static str],
    pub attention_out: &'static str,
    pub mlp: &'static str,
    pub up: Up,
    pub down: &'static str,
    /// Whether dense projections are stored `[inputs, outputs]`.
    pub transposed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Up {
    Gated([&'static str; 2]),
    /// The gate's rows, then the others.
    Fused(&'static str),
    Ungated(&'static str),
}

impl LayerShape {
    pub fn new(heads: Heads, inner: usize) -> Self {
        let attention_scale = (heads.dim as f32).sqrt().recip();
        Self {
            mixing: Mixing::Attention,
            heads,
            window: None,
            rope: 0,
            attention_scale,
            inner,
            experts: None,
        }
    }

    pub fn kept(&self) -> LayerCacheSpec {
        match self.mixing {
            Mixing::Attention | Mixing::TiedValues => {
                LayerCacheSpec::attention(self.heads, self.window)
            }
            Mixing::Shared(source) => LayerCacheSpec::Shared(source),
            Mixing::Latent(_) => LayerCacheSpec::Attention(AttentionSpec {
                heads: self.heads,
                window: None,
                is_mla: true,
            }),
            Mixing::GatedDeltaNet(heads) => {
                LayerCacheSpec::State(ops::StateSpec::GatedDeltaNet(heads))
            }
        }
    }

    /// The heads that ranks share out.
    pub fn shared_heads(&self) -> Heads {
        if let Mixing::GatedDeltaNet(heads) = self.mixing {
            heads.grouping()
        } else {
            self.heads
        }
    }

    fn check(&self) -> Result<()> {
        let Heads { query, kv, dim } = self.shared_heads();
        let (names, widths, most) = match self.mixing {
            Mixing::GatedDeltaNet(heads) => (
                ["linear_num_value_heads", "linear_num_key_heads"],
                [dim, heads.value_dim],
                256,
            ),
            Mixing::Latent(own) => (
                ["num_attention_heads"; 2],
                [dim, own.value.max(own.unturned)],
                MAX_HEAD_DIM,
            ),
            _ => (
                ["num_attention_heads", "num_key_value_heads"],
                [dim; 2],
                MAX_HEAD_DIM,
            ),
        };
        if query % kv != 0 {
            bail!(
                "bad-config",
                "config.json: {} ({query}) must be a multiple of {} ({kv})",
                names[0],
                names[1]
            );
        }
        if let Some(dim) = widths
            .into_iter()
            .find(|dim| !(1..=most).contains(dim) || query > 4096)
        {
            bail!(
                "bad-config",
                "config.json gives {query} attention heads of width {dim}; there may be 4096, and \
                 the width must be from 1 to {most}"
            );
        }
        Ok(())
    }
}

impl Blocks {
    /// With RMS norms, SiLU, and nothing optional.
    pub fn new(hidden: usize, layers: Vec<LayerShape>, names: Names) -> Self {
        Self {
            hidden,
            layers,
            ropes: Vec::new(),
            positions: None,
            norm: NormKind::Rms,
            epsilon: 1e-6,
            activation: Activation::Silu,
            attention_cap: None,
            qk_norm: false,
            value_norm: false,
            has_sinks: false,
            gates_attention: false,
            scales_layers: false,
            per_layer: None,
            encoder: None,
            biases: [false; 3],
            names,
        }
    }

    pub fn check(&self) -> Result<()> {
        self.layers.iter().try_for_each(LayerShape::check)
    }

    /// Values, and then keys, count as small while they are at most a fifteenth of a layer's
    /// weights. At 8 bits, with the rest at 4.25, that keeps the layer within 4.5 bits a weight.
    pub fn kv_roles(&self, layer: usize) -> [Role; 2] {
        let LayerShape {
            heads: Heads { query, kv, dim },
            inner,
            experts,
            ..
        } = self.layers[layer];
        let inner = experts.map_or(inner, |routing| routing.count * routing.inner);
        let mlp = if matches!(self.names.up, Up::Ungated(_)) {
            2
        } else {
            3
        } * inner;
        let is_small = |parts: usize| 15 * parts * kv * dim <= 2 * (query + kv) * dim + mlp;
        [2, 1].map(|parts| Role::Sensitive {
            is_small: is_small(parts),
        })
    }
}
