//! Multi-head and grouped-query attention (GQA; Ainslie et al., arXiv:2305.13245).

use std::ops::Range;
use std::sync::Arc;

use ops::{
    Activation, AttentionOptions, Heads, KvSource, MAX_HEAD_DIM, Result, Role, Rope, RowwiseOp,
};

use crate::graph::{
    Attention, Builder, Gemm, HeadSplit, Input, Linear, Module, Norm, NormConfig, SelectedKeys,
    Value, Vector, Weight, check_heads,
};
use crate::rope::interleaved_order;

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
    /// Whether the checkpoint's RoPE rotates neighbouring dimensions.
    pub rope_interleave: bool,
    pub qkv_bias: bool,
    pub qk_norm: Option<QkNorm>,
    pub clip_qkv: Option<f32>,
    /// What ALiBi's usual slopes are multiplied by, if there is ALiBi.
    pub alibi: Option<f32>,
    /// The name of the attention sinks, if it has them.
    pub sinks: Option<&'static str>,
    pub output_gate: Option<OutputGate>,
    pub options: AttentionOptions,
}

#[derive(Clone, Copy)]
pub struct QkNorm {
    pub config: NormConfig,
    pub scope: QkNormScope,
    /// Of the queries' norm and of the keys'.
    pub names: [&'static str; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QkNormScope {
    /// Each head by itself, and all with one weight.
    Head,
    /// Each head by itself, with its own row of the weight.
    HeadWithOwnWeight,
    /// Each head by itself, with its own module in `norms`.
    HeadWithOwnModule,
    AllHeads,
}

impl QkNorm {
    pub fn new(config: NormConfig, scope: QkNormScope) -> Self {
        Self {
            config,
            scope,
            names: ["q_norm", "k_norm"],
        }
    }

    pub fn per_head(config: NormConfig) -> Option<Self> {
        Some(Self::new(config, QkNormScope::Head))
    }

    pub fn named(config: NormConfig, names: [&'static str; 2]) -> Option<Self> {
        Some(Self {
            names,
            ..Self::new(config, QkNormScope::Head)
        })
    }
}

/// Gated attention (Qiu et al., arXiv:2505.06708): a projection of the input multiplies the output.
#[derive(Clone, Copy)]
pub struct OutputGate {
    pub name: &'static str,
    pub activation: Activation,
    /// Whether it has one number for each head, and not one for each dimension.
    pub is_per_head: bool,
}

impl OutputGate {
    pub fn sigmoid(name: &'static str, is_per_head: bool) -> Self {
        Self {
            name,
            activation: Activation::Sigmoid,
            is_per_head,
        }
    }

    pub fn apply(
        self,
        b: &mut Builder,
        module: &Module,
        x: &Input,
        num_heads: usize,
        attended: Value,
    ) -> Value {
        let linear = module.linear(self.name);
        if self.is_per_head {
            let weight = linear.with_role(Role::Exact).weight(num_heads, x.width());
            b.gate_heads(weight, self.activation, x, attended)
        } else {
            b.gate(
                linear.weight(attended.width, x.width()),
                self.activation,
                x,
                attended,
            )
        }
    }
}

/// Attention with Llama's names, up to `o_proj`.
pub fn attention(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    config: &AttentionConfig,
) -> Result<Value> {
    config.attend(b, module, Qkv::separate(module, x.width(), config), x, None)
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
            rope_interleave: false,
            qkv_bias: false,
            qk_norm: None,
            clip_qkv: None,
            alibi: None,
            sinks: None,
            output_gate: None,
            options: AttentionOptions::default(),
        }
    }

    /// Attention from these weights, up to `o_proj`.
    pub fn attend(
        &self,
        b: &mut Builder,
        module: &Module,
        mut qkv: Qkv,
        x: &Input,
        selected: Option<SelectedKeys>,
    ) -> Result<Value> {
        check_heads(
            self.heads,
            "num_attention_heads",
            "num_key_value_heads",
            MAX_HEAD_DIM,
        )?;
        if let Some(source) = self.stored_index() {
            qkv.q = qkv.q.gather(qkv.q.outputs, source);
            qkv.k = qkv.k.gather(qkv.k.outputs, source);
        }
        if let Some(rotary_dim) = self.biased_key_dims() {
            qkv.k = qkv.k.with_bias_only_in(rotary_dim, self.heads.dim);
        }
        let qkv = qkv.project(b, x);
        let norms = self.column_norms(module);
        if !norms.is_empty() {
            // These read other ranks' heads too, so the builder adds an all-gather.
            b.norm_columns(norms, qkv);
        }
        if let Some(limit) = self.clip_qkv {
            b.rowwise(RowwiseOp::Clamp(limit), None, qkv);
        }
        let attended = b.sparse_attention(self.op(module), qkv, selected)?;
        Ok(match self.output_gate {
            Some(gate) => gate.apply(b, module, x, self.heads.query, attended),
            None => attended,
        })
    }

    /// The attention node alone.
    pub fn op(&self, module: &Module) -> Attention {
        let head_norm = |index: usize| {
            let norm = self
                .qk_norm
                .filter(|norm| norm.scope == QkNormScope::Head)?;
            Some(self.reordered(norm.config.at(module.at(norm.names[index]), self.heads.dim)))
        };
        Attention {
            module: module.clone(),
            heads: self.heads,
            scale: self.scale,
            sliding_window: self.sliding_window,
            soft_cap: self.soft_cap,
            rope: self.rope.clone(),
            kv_source: KvSource::Own,
            q_norm: head_norm(0),
            k_norm: head_norm(1),
            v_norm: None,
            sinks: self.sinks.map(|name| module.vector(name, self.heads.query)),
            alibi_slopes: self
                .alibi
                .map(|factor| alibi_slopes(self.heads.query, factor)),
            compressed_cache: None,
            options: self.options,
        }
    }

    /// A key's bias in dimensions that do not rotate adds the same to all of a query's scores, so
    /// it changes nothing. It is left out, as Pythia's is so large that a 16-bit cache would round
    /// the rest of the key away.
    fn biased_key_dims(&self) -> Option<usize> {
        let rotary_dim = 2 * self.rope.as_ref()?.inv_freq.len();
        let is_linear =
            self.qk_norm.is_none() && self.clip_qkv.is_none() && self.soft_cap.is_none();
        let leads = self.options.rope_style == ops::RopeStyle::Neox;
        (is_linear && leads && rotary_dim < self.heads.dim).then_some(rotary_dim)
    }

    /// Where the kernels' dimensions of queries and keys are stored, if not in the same order.
    fn stored_index(&self) -> Option<impl Fn(usize) -> usize + Copy + use<>> {
        let rope = self.rope.as_ref().filter(|_| self.rope_interleave)?;
        Some(interleaved_order(rope, self.heads.dim))
    }

    fn reordered(&self, norm: Norm) -> Norm {
        match self.stored_index() {
            Some(source) => norm.reordered(source),
            None => norm,
        }
    }

    /// The QK-norms that the attention kernel cannot apply itself.
    fn column_norms(&self, module: &Module) -> Vec<(Range<usize>, Norm)> {
        let Some(QkNorm {
            config,
            scope,
            names,
        }) = self.qk_norm
        else {
            return Vec::new();
        };
        let Heads { query, kv, dim } = self.heads;
        let mut norms = Vec::new();
        let mut next_column = 0;
        for (name, count) in names.into_iter().zip([query, kv]) {
            let module = module.at(name);
            let parts = match scope {
                QkNormScope::Head => return Vec::new(),
                QkNormScope::HeadWithOwnWeight => {
                    let grouped = config.grouped(module.vector("weight", count * dim), count, dim);
                    grouped.into_iter().map(|(_, norm)| norm).collect()
                }
                QkNormScope::HeadWithOwnModule => (0..count)
                    .map(|head| config.at(module.at("norms").at(head), dim))
                    .collect(),
                QkNormScope::AllHeads => vec![config.at(module, count * dim)],
            };
            let width = count * dim / parts.len();
            for norm in parts {
                norms.push((next_column..next_column + width, self.reordered(norm)));
                next_column += width;
            }
        }
        norms
    }
}

/// A geometric series for a power of two of heads. Any more heads take the slopes between those.
fn alibi_slopes(num_heads: usize, factor: f32) -> Vector {
    let power_of_two = 1 << num_heads.ilog2();
    let slope = |head: usize| {
        let step = match head.checked_sub(power_of_two) {
            None => head as f32 + 1.0,
            Some(extra) => extra as f32 + 0.5,
        };
        factor * (-8.0 * step / power_of_two as f32).exp2()
    };
    Vector::Computed((0..num_heads).map(slope).collect())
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

    /// From one module that has, for each KV head in turn, its queries, its key and its value.
    pub fn fused_by_heads(module: Module, hidden_size: usize, config: &AttentionConfig) -> Self {
        let heads = config.heads;
        let fused = Linear::from(module)
            .with_bias(config.qkv_bias)
            .weight(heads.value_column(heads.kv), hidden_size);
        let key = heads.queries_per_kv() * heads.dim;
        let value = key + heads.dim;
        Self {
            heads,
            q: fused.rows_of_groups(heads.kv, 0..key),
            k: fused.rows_of_groups(heads.kv, key..value),
            v: fused.rows_of_groups(heads.kv, value..value + heads.dim),
        }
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
