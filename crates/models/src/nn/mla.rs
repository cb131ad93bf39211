//! Multi-head latent attention (MLA; DeepSeek-V2, arXiv:2405.04434), with weight absorption.
//!
//! The cache keeps one vector a token: the RoPE dimensions and the compressed KV. Keys and values
//! are never expanded from it. Instead each head's half of `kv_b_proj` for keys is applied to its
//! query, and its half for values to its output, so that attention sees a single KV head.

use std::sync::{Arc, OnceLock};

use ops::{
    Epilogue, Float, Form, Heads, KvSource, MAX_HEAD_DIM, QueryScale, Result, Role, Rope, Stored,
};

use super::AttentionConfig;
use crate::graph::{
    Affine, Attention, Builder, Gemm, GemmWeights, HeadSplit, Input, Linear, Module, NormConfig,
    Opaque, PerHead, SelectedKeys, Value, Weight, check_heads,
};
use crate::rope::interleaved_index;

const LOW_RANK: Role = Role::Sensitive { is_small: true };

#[derive(Clone, Copy)]
pub struct MlaConfig {
    pub num_heads: usize,
    pub q_lora_rank: Option<usize>,
    pub kv_lora_rank: usize,
    pub qk_nope_head_dim: usize,
    pub qk_rope_head_dim: usize,
    pub v_head_dim: usize,
    /// Whether the two dimensions of each RoPE pair are stored side by side.
    pub rope_interleave: bool,
    pub attention_bias: bool,
    /// GGUF has `k_b_proj`, with each head's matrix transposed, and `v_b_proj`.
    pub kv_b_proj_is_split: bool,
    pub scale: f32,
    /// Of `q_a_layernorm` and `kv_a_layernorm`.
    pub epsilon: f32,
    pub query_scale: Option<QueryScale>,
}

/// Up to `o_proj`.
pub fn mla(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    config: MlaConfig,
    rope: Option<Arc<Rope>>,
) -> Result<Value> {
    let q_input = config.compress_queries(b, module, x);
    sparse_mla(b, module, x, &q_input, config, rope, None)
}

/// The same, for a caller whose indexer also reads [`MlaConfig::compress_queries`].
pub fn sparse_mla(
    b: &mut Builder,
    module: &Module,
    x: &Input,
    q_input: &Input,
    config: MlaConfig,
    rope: Option<Arc<Rope>>,
    selected: Option<SelectedKeys>,
) -> Result<Value> {
    let MlaConfig {
        num_heads,
        kv_lora_rank,
        qk_nope_head_dim,
        qk_rope_head_dim,
        v_head_dim,
        ..
    } = config;
    let heads = Heads {
        query: num_heads,
        kv: 1,
        dim: qk_rope_head_dim + kv_lora_rank,
    };
    let widest = Heads {
        dim: heads.dim.max(qk_nope_head_dim).max(v_head_dim),
        ..heads
    };
    check_heads(
        widest,
        "num_attention_heads",
        "num_attention_heads",
        MAX_HEAD_DIM,
    )?;
    let qk_head_dim = qk_nope_head_dim + qk_rope_head_dim;
    let norm = NormConfig::rms(config.epsilon);

    let q_proj = module.linear(if config.q_lora_rank.is_some() {
        "q_b_proj"
    } else {
        "q_proj"
    });
    let q_proj = q_proj.weight(num_heads * qk_head_dim, q_input.width());
    let by_head = HeadSplit::Query {
        heads,
        rows: qk_head_dim,
    };
    let q = b.gemm(Gemm::by_heads(vec![(q_proj, by_head)], 0), q_input);

    let (k_b_proj, v_b_proj) = config.up_projections(module);
    let qkv = b.gemm(config.absorb_keys(k_b_proj, heads), q);

    let kv_a_proj = config
        .low_rank(module, "kv_a_proj_with_mqa")
        .weight(heads.dim, x.width());
    let rope_first = kv_a_proj.gather(heads.dim, move |row| {
        match row.checked_sub(qk_rope_head_dim) {
            None => kv_lora_rank + config.stored_rope_index(row),
            Some(compressed) => compressed,
        }
    });
    b.gemm_into(
        Gemm::by_heads(
            vec![(rope_first, HeadSplit::Replicated)],
            heads.key_column(0),
        ),
        x,
        qkv,
    );

    let mut attention = Attention {
        kv_source: KvSource::Mla,
        k_norm: Some(norm.at(module.at("kv_a_layernorm"), kv_lora_rank)),
        scale: config.scale,
        rope,
        ..AttentionConfig::new(heads).op(module)
    };
    attention.options.query_scale = config.query_scale;
    let latent = b.sparse_attention(attention, qkv, selected)?;
    Ok(b.gemm(config.expand_values(v_b_proj, heads), latent))
}

impl MlaConfig {
    /// What the queries are projected from.
    pub fn compress_queries(self, b: &mut Builder, module: &Module, x: &Input) -> Input {
        let Some(rank) = self.q_lora_rank else {
            return x.clone();
        };
        let compressed = b.linear(self.low_rank(module, "q_a_proj"), x, rank);
        NormConfig::rms(self.epsilon).apply(module.at("q_a_layernorm"), compressed)
    }

    fn low_rank(self, module: &Module, name: &str) -> Linear {
        module
            .linear(name)
            .with_role(LOW_RANK)
            .with_bias(self.attention_bias)
    }

    /// Where a RoPE dimension is stored, given its index with the two of a pair half the width
    /// apart.
    fn stored_rope_index(self, index: usize) -> usize {
        if self.rope_interleave {
            interleaved_index(index, self.qk_rope_head_dim, self.qk_rope_head_dim / 2)
        } else {
            index
        }
    }

    /// The modules that expand the compressed KV into keys and into values.
    fn up_projections(self, module: &Module) -> (Weight, Weight) {
        let weight = |name, rows: usize, inputs| {
            let linear = module.linear(name).with_role(Role::Exact);
            linear.weight(self.num_heads * rows, inputs)
        };
        let rank = self.kv_lora_rank;
        if self.kv_b_proj_is_split {
            return (
                weight("k_b_proj", rank, self.qk_nope_head_dim),
                weight("v_b_proj", self.v_head_dim, rank),
            );
        }
        let both = weight("kv_b_proj", self.qk_nope_head_dim + self.v_head_dim, rank);
        (both.clone(), both)
    }

    /// Turns each head's query into one for the cached vector. The output has room for that vector.
    fn absorb_keys(self, kv_b_proj: Weight, heads: Heads) -> Gemm {
        let stride = kv_b_proj.outputs / self.num_heads;
        let rows = if self.kv_b_proj_is_split {
            self.kv_lora_rank
        } else {
            self.qk_nope_head_dim
        };
        let block = move |kv_b_proj: &Affine, head: usize| {
            let w_uk = kv_b_proj.weight.rows(head * stride..head * stride + rows);
            Affine {
                weight: self.absorbed(w_uk),
                bias: None,
            }
        };
        Gemm {
            weights: GemmWeights::PerHead(PerHead {
                weight: kv_b_proj,
                heads: heads.query,
                outputs: heads.dim,
                first_input: 0,
                input_stride: self.qk_nope_head_dim + self.qk_rope_head_dim,
                block: Opaque(Arc::new(block)),
            }),
            width: heads.key_column(1),
            epilogue: Epilogue::Plain,
            gather_output: false,
        }
    }

    /// A matrix that passes the RoPE dimensions through, and applies `w_uk` transposed to the
    /// others.
    fn absorbed(self, w_uk: Stored) -> Stored {
        let Self {
            kv_lora_rank,
            qk_nope_head_dim,
            qk_rope_head_dim,
            ..
        } = self;
        let inputs = qk_nope_head_dim + qk_rope_head_dim;
        let float = match w_uk.spec.form {
            Form::Dense(float) => float,
            _ => Float::Bf16,
        };
        let (input_stride, column_stride) = if self.kv_b_proj_is_split {
            (1, qk_nope_head_dim)
        } else {
            (kv_lora_rank, 1)
        };
        let values = OnceLock::new();
        Stored::dense(
            [qk_rope_head_dim + kv_lora_rank, inputs],
            float,
            move |rows| {
                let w_uk = values
                    .get_or_init(|| w_uk.values())
                    .as_ref()
                    .map_err(Clone::clone)?;
                let value = |row: usize, input: usize| match row.checked_sub(qk_rope_head_dim) {
                    None if input == qk_nope_head_dim + self.stored_rope_index(row) => 1.0,
                    Some(column) if input < qk_nope_head_dim => {
                        w_uk[input * input_stride + column * column_stride]
                    }
                    _ => 0.0,
                };
                Ok(rows
                    .flat_map(|row| (0..inputs).map(move |input| value(row, input)))
                    .collect())
            },
        )
    }

    /// Turns each head's weighted sum of compressed KVs into its output.
    fn expand_values(self, kv_b_proj: Weight, heads: Heads) -> Gemm {
        let stride = kv_b_proj.outputs / self.num_heads;
        let block = move |kv_b_proj: &Affine, head: usize| {
            let end = (head + 1) * stride;
            kv_b_proj.rows(end - self.v_head_dim..end)
        };
        Gemm {
            weights: GemmWeights::PerHead(PerHead {
                weight: kv_b_proj,
                heads: heads.query,
                outputs: self.v_head_dim,
                first_input: self.qk_rope_head_dim,
                input_stride: heads.dim,
                block: Opaque(Arc::new(block)),
            }),
            width: heads.query * self.v_head_dim,
            epilogue: Epilogue::Plain,
            gather_output: true,
        }
    }
}
