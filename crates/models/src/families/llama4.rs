//! Llama 4: chunked attention with RoPE in most layers, and full attention with no positions (NoPE)
//! in the rest. A router's weight multiplies its expert's input.

use checkpoint::Config;
use ops::{QueryScale, Result, ScoringFunc};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::text_part;
use crate::Architecture;
use crate::config_keys::{layer_types, nope_layers};
use crate::nn::{MoeConfig, MoeKeys, QkNorm, SharedExpert};

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, read_text)
}

fn read_text(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 202048, "hidden_size": 5120, "intermediate_size": 8192,
        "num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8,
        "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "attention_chunk_size": 8192, "num_local_experts": 16,
        "num_experts_per_tok": 1, "attn_temperature_tuning": true,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.nope_layers = nope_layers(config, c.num_layers)?;
    c.attention.rope_interleave = true;
    let is_chunked = layer_types(config, c.num_layers, "chunked_attention", |layer| {
        !c.nope_layers[layer]
    })?;
    let chunk_size = config.get("attention_chunk_size")?;
    let has_qk_norm = config.or("use_qk_norm", true)?;
    let attn_scale = config.or("attn_scale", 0.1f64)? as f32;
    if !attn_scale.is_finite() {
        return Err(config.invalid("attn_scale", "a number that float32 holds"));
    }
    let temperature = QueryScale {
        beta: attn_scale,
        period: config.or("floor_scale", 8192)?,
        offset: 1,
    };
    let temperature = config
        .is_on("attn_temperature_tuning")
        .then_some(temperature);
    c.mlp_module = &["feed_forward"];
    read_experts(config, &mut c)?;

    c.build(|b, layer, x, c| {
        let mut attention = c.attention_of(layer);
        attention.options.chunk_size = chunk_size.filter(|_| is_chunked[layer.index]);
        if attention.rope.is_none() {
            attention.options.query_scale = temperature;
        } else if has_qk_norm {
            attention.qk_norm = QkNorm::per_head(c.norm.without_weight());
            attention.options.norms_after_rope = true;
        }
        llama::attention_block(b, layer, x, c, &attention)?;

        let Some(moe) = &c.moes[layer.index] else {
            return Ok(llama::mlp_block(b, layer, x, c));
        };
        let module = layer.at("feed_forward");
        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        let mut op = moe.op(&module, x.width);
        op.routing.weights_input = true;
        let routed = b.moe(op, &h, &h);
        moe.add_shared(b, &module, &h, x);
        Ok(b.add(routed, x))
    })
}

fn read_experts(config: &Config, c: &mut LlamaConfig) -> Result<()> {
    let moe = MoeConfig {
        router: &["router"],
        scoring_func: ScoringFunc::Sigmoid,
        norm_topk_prob: false,
        shared: SharedExpert::new(&["shared_expert"], c.mlp, c.mlp.intermediate_size),
        ..MoeConfig::read(config, MoeKeys::MIXTRAL, c.mlp.activation)?
    };
    c.mlp.intermediate_size = config.or("intermediate_size_mlp", 16384)?;
    let listed = config.get::<Vec<u32>>("moe_layers")?;
    let step: usize = config.or("interleave_moe_layer_step", 1)?;
    c.read_sparse_layers(config, moe, |layer| match &listed {
        Some(layers) => layers.contains(&(layer as u32)),
        None => (layer + 1) % step == 0,
    })
}
