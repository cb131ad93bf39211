//! Multi-head and grouped-query attention (GQA; Ainslie et al., arXiv:2305.13245).

use std::sync::Arc;

use ops::{Heads, KvSource, Result, Role, Rope};

use crate::graph::{
    Attention, Builder, Gemm, HeadSplit, Input, Linear, Module, NormConfig, Value, Weight,
};

/// `v_proj`, and then `k_proj`, count as small while they are at most a fifteenth of their layer.
/// At 8 bits, with the rest at 4.25, that keeps the layer within 4.5 bits a weight.
const SMALL_SHARE: usize = 15;

#[derive(Clone)]
pub struct AttentionConfig {
    pub heads: Heads,
    pub scale: f32,
    pub sliding_window: Option<usize>,
    pub soft_cap: Option<f32>,
    pub rope: Option<Arc<Rope>>,
    pub qkv_bias: bool,
    /// That of `q_norm` and `k_norm`, which apply to each head.
    pub qk_norm: Option<NormConfig>,
}

/// Attention with Llama's names, up to `o_proj`.
pub fn attention(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    config: &AttentionConfig,
) -> Result<Value> {
    let qkv = Qkv::separate(module, x.width(), config).project(b, x);
    b.attention(config.op(module), qkv)
}

impl AttentionConfig {
    /// Full attention, with no RoPE and no bias.
    pub fn new(heads: Heads) -> Self {
        Self {
            heads,
            scale: (heads.dim as f32).sqrt().recip(),
            sliding_window: None,
            soft_cap: None,
            rope: None,
            qkv_bias: false,
            qk_norm: None,
        }
    }

    pub fn op(&self, module: &Module) -> Attention {
        let head_norm = |name| {
            self.qk_norm
                .map(|norm| norm.at(module.at(name), self.heads.dim))
        };
        Attention {
            module: module.clone(),
            heads: self.heads,
            scale: self.scale,
            sliding_window: self.sliding_window,
            soft_cap: self.soft_cap,
            rope: self.rope.clone(),
            kv_source: KvSource::Own,
            q_norm: head_norm("q_norm"),
            k_norm: head_norm("k_norm"),
            v_norm: None,
            sinks: None,
        }
    }
}

/// The weights of vLLM's `QKVParallelLinear`.
pub struct Qkv {
    heads: Heads,
    pub q: Weight,
    pub k: Weight,
    pub v: Weight,
}

impl Qkv {
    pub fn separate(module: &Module, hidden_size: usize, config: &AttentionConfig) -> Self {
        Self::named(module, ["q_proj", "k_proj", "v_proj"], hidden_size, config)
    }

    pub fn named(
        module: &Module,
        [q, k, v]: [&str; 3],
        hidden_size: usize,
        config: &AttentionConfig,
    ) -> Self {
        let heads = config.heads;
        let weight = |name, count: usize| {
            let linear = module.linear(name).with_bias(config.qkv_bias);
            linear
                .with_role(Role::Sensitive { is_small: false })
                .weight(count * heads.dim, hidden_size)
        };
        let mut qkv = Self {
            heads,
            q: weight(q, heads.query),
            k: weight(k, heads.kv),
            v: weight(v, heads.kv),
        };
        let kv_size = qkv.k.outputs.saturating_mul(hidden_size);
        qkv.k.small_from_layer_size = Some(kv_size.saturating_mul(2 * SMALL_SHARE));
        qkv.v.small_from_layer_size = Some(kv_size.saturating_mul(SMALL_SHARE));
        qkv
    }

    /// From one module with the rows of all three, in that order.
    pub fn fused(module: Module, hidden_size: usize, config: &AttentionConfig) -> Self {
        let heads = config.heads;
        let keys = heads.key_column(0);
        let values = heads.value_column(0);
        let width = heads.value_column(heads.kv);
        let fused = Linear::from(module)
            .with_bias(config.qkv_bias)
            .weight(width, hidden_size);
        Self {
            heads,
            q: fused.rows(0..keys),
            k: fused.rows(keys..values),
            v: fused.rows(values..width),
        }
    }

    /// For a checkpoint whose RoPE rotates neighbouring dimensions, as GPT-J's does. The kernels
    /// rotate `i` with `i + pairs`, so each head's rows are put in that order.
    pub fn deinterleave_rope(&mut self, pairs: usize) {
        let head_dim = self.heads.dim;
        let source_row = move |row: usize| {
            let index = row % head_dim;
            if index < 2 * pairs {
                row - index + index % pairs * 2 + index / pairs
            } else {
                row
            }
        };
        self.q = self.q.gather(self.q.outputs, source_row);
        self.k = self.k.gather(self.k.outputs, source_row);
    }

    pub fn project(self, b: &mut Builder, x: &Input) -> Value {
        let Self { heads, q, k, v } = self;
        let query = HeadSplit::Query {
            heads,
            rows: heads.dim,
        };
        let kv = HeadSplit::Kv {
            heads,
            rows: heads.dim,
        };
        b.gemm(Gemm::by_heads(vec![(q, query), (k, kv), (v, kv)], 0), x)
    }

    /// For a layer that shares another's KV cache. The result still has columns for keys and
    /// values.
    pub fn project_queries(self, b: &mut Builder, x: &Input) -> Value {
        let Self { heads, q, .. } = self;
        let queries = Gemm::by_heads(
            vec![(
                q,
                HeadSplit::Query {
                    heads,
                    rows: heads.dim,
                },
            )],
            0,
        );
        b.gemm(
            Gemm {
                width: heads.value_column(heads.kv),
                ..queries
            },
            x,
        )
    }
}
