//! Gemma 4: wider heads in full attention, and optional KV sharing, per-layer embeddings and
//! experts.

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use checkpoint::Config;
use ops::{Heads, NormKind, Result, Role};
use serde_json::json;

use super::llama::LlamaConfig;
use super::{gemma2, text_part};
use crate::graph::{Attention, Builder, Ids, Input, Layer, Module, Moe, NormConfig, Value, Vector};
use crate::nn::{AttentionConfig, MlpConfig, MoeConfig, MoeKeys, QkNorm, Qkv};
use crate::{Architecture, rope};

const MAX_PER_LAYER_INPUT: usize = 4096;

pub struct Gemma4Config {
    pub base: LlamaConfig,
    sliding: AttentionConfig,
    full: AttentionConfig,
    /// Whether `k_proj` also gives the values, in full attention.
    attention_k_eq_v: bool,
    /// For each layer, the earlier one whose KV cache it reads, if any.
    kv_sharing_targets: Vec<Option<usize>>,
    /// That of the layers which share a KV cache.
    sharing_mlp: MlpConfig,
    moe: Option<MoeConfig>,
    /// 0 if there are no per-layer embeddings.
    pub per_layer_size: usize,
    per_layer_vocab_size: usize,
}

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

/// The models with no vision tower, which also have no per-layer embeddings.
pub fn read_unified(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        read_text(&config.with_defaults(json!({
            "max_position_embeddings": 262144, "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        })))
    })
}

fn read_text(config: &Config) -> Result<Architecture> {
    let c = &Gemma4Config::read(config)?;
    let mut b = Builder::decoder(c.base.hidden_size);
    let per_layer_inputs = (c.per_layer_size > 0).then(|| embed_per_layer(&mut b, c));
    let x = b.layers("layers", c.base.num_layers, b.input(), |b, layer, x| {
        self::layer(b, layer, x, per_layer_inputs, c)
    })?;
    c.finish(config, b, x)
}

fn layer(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    per_layer_inputs: Option<Value>,
    c: &Gemma4Config,
) -> Result<Value> {
    let norm = |name: &str, value| c.base.norm.apply(layer.at(name), value);
    let h = attention(b, layer, &norm("input_layernorm", x), c)?;
    let h = b.linear(c.base.o_proj(&layer.at("self_attn")), h, x.width);
    b.add(norm("post_attention_layernorm", h), x);

    let shares_kv = c.kv_sharing_targets[layer.index].is_some();
    let mlp = if shares_kv {
        &c.sharing_mlp
    } else {
        &c.base.mlp
    };
    let dense_mlp =
        |b: &mut Builder| mlp.forward(b, &layer.at("mlp"), &norm("pre_feedforward_layernorm", x));
    let h = if let Some(moe) = &c.moe {
        let router_weight = layer
            .vector("router.scale", x.width)
            .scaled((x.width as f32).sqrt().recip());
        let router_input = x.normed(c.base.norm.with_weight(router_weight));
        let routed = b.moe(
            moe_op(layer, moe, x.width),
            router_input,
            norm("pre_feedforward_layernorm_2", x),
        );
        let routed = b.norm(norm("post_feedforward_layernorm_2", routed));
        let dense = dense_mlp(b);
        b.add(norm("post_feedforward_layernorm_1", dense), routed)
    } else {
        dense_mlp(b)
    };
    b.add(norm("post_feedforward_layernorm", h), x);

    if let Some(inputs) = per_layer_inputs {
        let h = per_layer_update(b, layer, x, inputs, c);
        b.add(h, x);
    }
    Ok(b.scale(layer.vector("layer_scalar", 1), x))
}

/// A layer's own embedding, gated by `x`.
pub fn per_layer_update(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    inputs: Value,
    c: &Gemma4Config,
) -> Input {
    let size = c.per_layer_size;
    let h = b.select_columns(inputs, layer.index * size..(layer.index + 1) * size);
    let gate = layer.linear("per_layer_input_gate").weight(size, x.width);
    b.gate(gate, c.base.mlp.activation, x, h);
    let h = b.linear(layer.linear("per_layer_projection"), h, x.width);
    c.base.norm.apply(layer.at("post_per_layer_input_norm"), h)
}

pub fn attention(b: &mut Builder, layer: &Layer, x: &Input, c: &Gemma4Config) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let sliding_window = c.base.sliding_windows[layer.index];
    let config = if sliding_window.is_some() {
        &c.sliding
    } else {
        &c.full
    };
    let attention = Attention {
        sliding_window,
        ..config.op(&self_attn)
    };
    let mut qkv = Qkv::separate(&self_attn, x.width(), config);

    if let Some(target) = c.kv_sharing_targets[layer.index] {
        let q = qkv.project_queries(b, x);
        return b.attention_to_layer(
            Attention {
                k_norm: None,
                ..attention
            },
            target,
            q,
        );
    }
    if c.attention_k_eq_v && sliding_window.is_none() {
        qkv.v = qkv.k.clone();
    }
    let v_norm = c.base.norm.with_weight(Vector::Constant {
        len: config.heads.dim,
        value: 1.0,
    });
    let qkv = qkv.project(b, x);
    b.attention(
        Attention {
            v_norm: Some(v_norm),
            ..attention
        },
        qkv,
    )
}

fn moe_op(layer: &Layer, config: &MoeConfig, hidden_size: usize) -> Moe {
    Moe {
        router: layer
            .linear("router.proj")
            .with_role(Role::Exact)
            .weight(config.num_experts, hidden_size),
        expert_scales: Some(layer.vector("router.per_expert_scale", config.num_experts)),
        ..config.op(layer, hidden_size)
    }
}

/// All layers' inputs side by side: `(table[token] + norm(projection(embedding))) / √2`.
pub fn embed_per_layer(b: &mut Builder, c: &Gemma4Config) -> Value {
    let model = Module::model();
    let size = c.per_layer_size;
    let width = c.base.num_layers * size;
    let table = model
        .linear("embed_tokens_per_layer")
        .with_role(Role::Vocabulary);
    let count = c.per_layer_vocab_size;
    let scale = (size as f32).sqrt() * FRAC_1_SQRT_2;
    let ids = if count < c.base.vocab_size {
        Ids::TokensBelow { count }
    } else {
        Ids::Tokens
    };
    let inputs = b.embed(table.weight(count, width), ids, scale);

    let projection = model
        .linear("per_layer_model_projection")
        .with_role(Role::Sensitive { is_small: true });
    let projected = b.linear(projection, b.input(), width);
    // This epsilon has the effect of first dividing the projection by the root of its inputs.
    let norm = NormConfig::rms(c.base.norm.epsilon * c.base.hidden_size as f32);
    let norm = norm.with_weight(
        model
            .vector("per_layer_projection_norm.weight", size)
            .scaled(FRAC_1_SQRT_2),
    );
    let norms = (0..width)
        .step_by(size)
        .map(|start| (start..start + size, norm.clone()));
    b.norm_columns(norms.collect(), projected);
    b.add(projected, inputs)
}

impl Gemma4Config {
    pub fn finish(&self, config: &Config, b: Builder, x: Value) -> Result<Architecture> {
        let mut model = self.base.finish(b, "norm", x);
        for (layer, target) in self.kv_sharing_targets.iter().enumerate() {
            if target.is_some() {
                let unused = ["k_", "v_"].map(|start| format!("layers.{layer}.self_attn.{start}"));
                model.unused_tensors.extend(unused);
            }
        }
        gemma2::finish(config, model)
    }

    fn read(config: &Config) -> Result<Self> {
        let config = &config.with_defaults(json!({
            "vocab_size": 262144, "num_hidden_layers": 30, "max_position_embeddings": 131072,
            "sliding_window": 512,
            "rope_parameters": {
                "sliding_attention": {"rope_theta": 1e4},
                "full_attention": {
                    "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6,
                },
            },
        }));
        if let Some(scaling) = config.section("rope_scaling")?
            && !scaling.entries().is_empty()
            && !scaling.mentions("full_attention")
        {
            let expected = "left out, or given for each type of layer: Gemma 4 has two ropes";
            return Err(config.invalid("rope_scaling", expected));
        }
        let mut base = gemma2::read_config(config, 6)?;
        base.norm.kind = NormKind::Rms;
        base.sliding_windows[base.num_layers - 1] = None;
        Self::with_base(config, base)
    }

    pub fn with_base(config: &Config, base: LlamaConfig) -> Result<Self> {
        let attention = |heads: Heads, layer_type| -> Result<_> {
            let (rope, _) = rope::read(config, heads.dim, layer_type)?;
            Ok(AttentionConfig {
                heads,
                scale: 1.0,
                rope: Some(Arc::new(rope)),
                qk_norm: QkNorm::per_head(base.norm),
                ..base.attention.clone()
            })
        };

        let mut sharing_mlp = base.mlp;
        if config.or("use_double_wide_mlp", false)? {
            sharing_mlp.intermediate_size *= 2;
        }
        let mut moe = None;
        if config.or("enable_moe_block", false)? {
            let keys = MoeKeys {
                num_experts: &["num_experts"],
                top_k: &["top_k_experts"],
                intermediate_size: "moe_intermediate_size",
            };
            moe = Some(MoeConfig::read(config, keys, base.mlp.activation)?);
        }
        let per_layer_size = config.or("hidden_size_per_layer_input", 256u32)? as usize;
        if per_layer_size > MAX_PER_LAYER_INPUT {
            let expected = format!("at most {MAX_PER_LAYER_INPUT}");
            return Err(config.invalid("hidden_size_per_layer_input", &expected));
        }
        Ok(Self {
            full: attention(full_attention_heads(config, &base)?, "full_attention")?,
            sliding: attention(base.attention.heads, "sliding_attention")?,
            attention_k_eq_v: config.or("attention_k_eq_v", false)?,
            kv_sharing_targets: kv_sharing_targets(config, &base.sliding_windows)?,
            sharing_mlp,
            moe,
            per_layer_size,
            per_layer_vocab_size: config.or("vocab_size_per_layer_input", 262_144)?,
            base,
        })
    }
}

fn full_attention_heads(config: &Config, base: &LlamaConfig) -> Result<Heads> {
    let sliding = base.attention.heads;
    let Some(per_layer_config) = config.section("per_layer_config")? else {
        let has_own_kv = config
            .raw("attention_k_eq_v")
            .is_none_or(|is_tied| is_tied == true);
        let kv = config
            .get("num_global_key_value_heads")?
            .filter(|_| has_own_kv);
        return Ok(Heads {
            kv: kv.unwrap_or(sliding.kv),
            dim: config.or("global_head_dim", 512)?,
            ..sliding
        });
    };

    // Newer configs give them layer by layer.
    let invalid = || {
        config.invalid(
            "per_layer_config",
            "one head_dim and num_key_value_heads for all full_attention layers",
        )
    };
    let mut heads = vec![sliding; base.num_layers];
    for key in per_layer_config.entries().keys() {
        let overrides = per_layer_config.section(key)?.unwrap_or_default();
        let layer = key
            .parse()
            .ok()
            .and_then(|layer: usize| heads.get_mut(layer))
            .ok_or_else(invalid)?;
        layer.kv = overrides.or("num_key_value_heads", sliding.kv)?;
        layer.dim = overrides.or("head_dim", sliding.dim)?;
    }
    let full = heads[base.num_layers - 1];
    for (heads, window) in heads.into_iter().zip(&base.sliding_windows) {
        if heads != if window.is_some() { sliding } else { full } {
            return Err(invalid());
        }
    }
    Ok(full)
}

/// Each of the last layers reads the KV cache of the last layer of its type that has one.
fn kv_sharing_targets(config: &Config, windows: &[Option<usize>]) -> Result<Vec<Option<usize>>> {
    let first_sharing = windows
        .len()
        .saturating_sub(config.or("num_kv_shared_layers", 0u32)? as usize);
    let (owners, sharing) = windows.split_at(first_sharing);
    let mut targets = vec![None; first_sharing];
    for window in sharing {
        let Some(target) = owners.iter().rposition(|owner| owner == window) else {
            let expected = "such that a layer of each kind comes before them";
            return Err(config.invalid("num_kv_shared_layers", expected));
        };
        targets.push(Some(target));
    }
    Ok(targets)
}
