//! The layers of a transformer, as plain data.

use ops::{Activation, Heads, NormKind, Result, Role, Rope, bail};

/// The widest attention head that back ends are asked to run.
const MAX_HEAD_DIM: usize = 512;

#[derive(Clone, Debug)]
pub(crate) struct Blocks {
    pub hidden: usize,
    pub heads: Heads,
    pub layers: Vec<LayerShape>,
    pub ropes: Vec<Rope>,
    /// Rows in the table of learned positions, if there is one.
    pub positions: Option<usize>,
    pub norm: NormKind,
    pub epsilon: f32,
    pub activation: Activation,
    pub attention_cap: Option<f32>,
    pub qk_norm: bool,
    /// Whether the q, k and v, the attention output and the MLP projections must have biases. Any may.
    pub biases: [bool; 3],
    pub names: Names,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerShape {
    pub window: Option<usize>,
    /// An index into the architecture's ropes.
    pub rope: usize,
    pub attention_scale: f32,
    pub inner: usize,
    pub experts: Option<Routing>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing {
    pub count: usize,
    pub active: usize,
    pub normalize: bool,
}

/// Where the tensors are. All but the head lie under one of `prefixes`, and those of a layer under `layers` and its index.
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

impl Blocks {
    pub fn check(&self) -> Result<()> {
        let Heads { query, kv, dim } = self.heads;
        if query % kv != 0 {
            bail!(
                "bad-config",
                "config.json: num_attention_heads ({query}) must be a multiple of num_key_value_heads ({kv})"
            );
        }
        if !(1..=MAX_HEAD_DIM).contains(&dim) || query * dim > 1 << 24 {
            bail!(
                "bad-config",
                "config.json gives {query} attention heads of width {dim}; the width must be from 1 to {MAX_HEAD_DIM}"
            );
        }
        Ok(())
    }

    /// Values, and then keys, count as small while they are at most a fifteenth of a layer's weights. At 8 bits,
    /// with the rest at 4.25, that keeps the layer within 4.5 bits a weight.
    pub fn kv_roles(&self, layer: usize) -> [Role; 2] {
        let (Heads { query, kv, dim }, LayerShape { inner, experts, .. }) = (self.heads, self.layers[layer]);
        let mlp = if matches!(self.names.up, Up::Ungated(_)) { 2 } else { 3 }
            * inner
            * experts.map_or(1, |routing| routing.count);
        let is_small = |parts: usize| 15 * parts * kv * dim <= 2 * (query + kv) * dim + mlp;
        [2, 1].map(|parts| Role::Sensitive { is_small: is_small(parts) })
    }
}
