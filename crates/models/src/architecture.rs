//! A decoder-only transformer, as plain data.

use std::fmt;

use checkpoint::Config;
use ops::{Activation, CacheGroups, CacheSpec, Float, Heads, LengthRule, NormKind, Rank, Result, Role, Rope, bail};

use crate::families;

/// The widest attention head that back ends are asked to run.
const MAX_HEAD_DIM: usize = 512;

#[derive(Clone, Debug)]
pub struct Architecture {
    pub family: &'static str,
    pub vocabulary: usize,
    pub hidden: usize,
    pub heads: Heads,
    pub context: Context,
    pub(crate) layers: Vec<LayerShape>,
    pub(crate) ropes: Vec<Rope>,
    /// Rows in the table of learned positions, if there is one.
    pub(crate) positions: Option<usize>,
    pub(crate) norm: NormKind,
    pub(crate) epsilon: f32,
    pub(crate) activation: Activation,
    pub(crate) embedding_scale: f32,
    pub(crate) attention_cap: Option<f32>,
    pub(crate) logit_cap: Option<f32>,
    pub(crate) qk_norm: bool,
    pub tied_head: bool,
    /// Whether the q, k and v, the attention output and the MLP projections must have biases. Any may.
    pub(crate) biases: [bool; 3],
    pub(crate) names: Names,
}

/// The longest sequence that the model is made for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Context {
    pub length: usize,
    /// How that follows from the config, with any rope scaling.
    pub source: String,
    /// Whether positions past it cannot be computed at all.
    pub is_hard: bool,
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

impl Architecture {
    pub fn from_config(config: &Config) -> Result<Self> {
        let architecture = families::read(config)?;
        let Heads { query, kv, dim } = architecture.heads;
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
        Ok(architecture)
    }

    pub fn layer_count(&self) -> usize {
        self.layers.len()
    }

    pub fn cache(&self, rank: Rank, float: Float) -> CacheSpec {
        let windows: Vec<_> = self.layers.iter().map(|layer| layer.window).collect();
        CacheSpec {
            heads: self.heads.share(rank).1.len(),
            head_dim: self.heads.dim,
            float,
            groups: CacheGroups::new(&windows),
        }
    }

    /// Values, and then keys, count as sensitive while they are at most a fifteenth of a layer's weights. At 8 bits,
    /// with the rest at 4.25, that keeps the layer within 4.5 bits a weight.
    pub(crate) fn kv_roles(&self, layer: usize) -> [Role; 2] {
        let (Heads { query, kv, dim }, LayerShape { inner, experts, .. }) = (self.heads, self.layers[layer]);
        let mlp = if matches!(self.names.up, Up::Ungated(_)) { 2 } else { 3 }
            * inner
            * experts.map_or(1, |routing| routing.count);
        let is_small = |parts: usize| 15 * parts * kv * dim <= 2 * (query + kv) * dim + mlp;
        [2, 1].map(|parts| if is_small(parts) { Role::Sensitive } else { Role::Projection })
    }

    pub fn length_rule(&self) -> LengthRule {
        let mut rules = self.ropes.iter().map(|rope| &rope.rule);
        rules.find(|&rule| *rule != LengthRule::Fixed).cloned().unwrap_or(LengthRule::Fixed)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { family, hidden, layers, .. }, Heads { query, kv, dim }) = (self, self.heads);
        write!(f, "{family}, {} layers of {hidden}, {query} heads of {dim} ({kv} KV)", layers.len())?;
        if let Some(Routing { count, active, .. }) = layers.iter().find_map(|layer| layer.experts) {
            write!(f, ", {active} of {count} experts")?;
        }
        let windows: Vec<_> = layers.iter().filter_map(|layer| layer.window).collect();
        windows.first().map_or(Ok(()), |window| write!(f, ", a window of {window} in {} layers", windows.len()))
    }
}
