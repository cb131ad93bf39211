//! DeepSeek-V3 (arXiv:2412.19437): MLA, and experts with grouped top-k routing beside shared ones.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use crate::config_keys::{count_or, spelling};
use crate::graph::{Builder, Layer, Value};
use crate::nn::{self, MlaConfig, MoeConfig, MoeKeys};
use crate::{Architecture, rope};

/// What the families with MLA and DeepSeek's experts have in common.
pub struct DeepseekConfig {
    /// Its attention has only MLA's RoPE to give.
    pub base: LlamaConfig,
    pub mla: MlaConfig,
}

pub fn read(config: &Config) -> Result<Architecture> {
    let c = read_config(&with_defaults(config))?;
    let num_layers = c.base.num_layers;
    Mtp::deepseek(num_layers).add_to(
        c.build()?,
        config,
        c.base.norm,
        num_layers - 1,
        |b, layer, x| c.layer(b, layer, x),
    )
}

pub fn with_defaults(config: &Config) -> Config {
    let mut config = config.with_defaults(json!({
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432,
        "num_hidden_layers": 61, "num_attention_heads": 128, "max_position_embeddings": 4096,
        "q_lora_rank": 1536, "n_shared_experts": 1, "n_routed_experts": 256,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "first_k_dense_replace": 3,
    }));
    for (key, default) in [
        ("n_group", 8.0),
        ("topk_group", 4.0),
        ("routed_scaling_factor", 2.5),
    ] {
        // These take their defaults even where they are null.
        if config.raw(key).is_none() {
            config.set(key, json!(default));
        }
    }
    config
}

/// The config must hold the family's defaults.
pub fn read_config(config: &Config) -> Result<DeepseekConfig> {
    expect_routing(config)?;
    read_any_routing(config)
}

/// The same, for a family that then changes the routing.
pub fn read_any_routing(config: &Config) -> Result<DeepseekConfig> {
    let mla = read_mla(config)?;
    let mut config = config.clone();
    let length_key = spelling(&config, &["model_max_length", "max_position_embeddings"]);
    if let Some(length) = config.get::<usize>(length_key)? {
        config.set("max_position_embeddings", json!(length));
    }
    // Mistral 4 gives RoPE's width as a share of the whole head.
    let is_share = rope::parameters(&config, "full_attention")?
        .positive("partial_rotary_factor")?
        .is_some_and(|share| share < 1.0);
    let head_dim = mla.qk_rope_head_dim + if is_share { mla.qk_nope_head_dim } else { 0 };
    config.set("head_dim", json!(head_dim.max(2)));
    let mut base = LlamaConfig::read(&config)?;
    if mla.qk_rope_head_dim == 0 {
        base.attention.rope = None;
    }
    if let Some(rope) = &base.attention.rope
        && 2 * rope.inv_freq.len() != mla.qk_rope_head_dim
    {
        let expected = "the width that partial_rotary_factor gives";
        return Err(config.invalid("qk_rope_head_dim", expected));
    }
    read_experts(&config, &mut base)?;
    Ok(DeepseekConfig { base, mla })
}

pub fn expect_routing(config: &Config) -> Result<()> {
    for key in [
        "scoring_func",
        "score_function",
        "moe_router_activation_func",
    ] {
        config.expect(key, "sigmoid")?;
    }
    config.expect("topk_method", "noaux_tc")
}

/// Gives experts to all layers but the first few.
pub fn read_experts(config: &Config, c: &mut LlamaConfig) -> Result<()> {
    config.expect("moe_layer_freq", 1)?;
    let moe = MoeConfig::read_grouped(config, MoeKeys::DEEPSEEK, c.mlp)?;
    let num_dense = count_or(config, "first_k_dense_replace", 0)?;
    c.read_sparse_layers(config, moe, |layer| layer >= num_dense)
}

impl DeepseekConfig {
    pub fn build(&self) -> Result<Architecture> {
        self.base.build(|b, layer, x, _| self.layer(b, layer, x))
    }

    fn layer(&self, b: &mut Builder, layer: &Layer, x: Value) -> Result<Value> {
        let c = &self.base;
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let h = nn::mla(b, &self_attn, &h, self.mla, c.attention.rope.clone())?;
        b.linear_add(c.o_proj(&self_attn), h, x);
        Ok(llama::mlp_block(b, layer, x, c))
    }
}

fn read_mla(config: &Config) -> Result<MlaConfig> {
    let qk_nope_head_dim: usize = config.or("qk_nope_head_dim", 128)?;
    let qk_rope_head_dim = count_or(config, "qk_rope_head_dim", 64)?;
    if !qk_rope_head_dim.is_multiple_of(2) {
        return Err(config.invalid("qk_rope_head_dim", "even"));
    }
    let scaling = rope::parameters(config, "full_attention")?;
    let mscale = rope::yarn_mscale(
        scaling.or("factor", 1.0)?,
        scaling.or("mscale_all_dim", 0.0)?,
    );
    Ok(MlaConfig {
        num_heads: config.or("num_attention_heads", 32)?,
        q_lora_rank: config.get("q_lora_rank")?,
        kv_lora_rank: config.or("kv_lora_rank", 512)?,
        qk_nope_head_dim,
        qk_rope_head_dim,
        v_head_dim: config.or("v_head_dim", 128)?,
        rope_interleave: config.or("rope_interleave", true)?,
        attention_bias: config.or("attention_bias", false)?,
        kv_b_proj_is_split: config.or("kv_b_proj_is_split", false)?,
        scale: (mscale.powi(2) / ((qk_nope_head_dim + qk_rope_head_dim) as f64).sqrt()) as f32,
        // Whatever the config says of the other norms.
        epsilon: 1e-6,
        query_scale: rope::read_query_scale(config)?,
    })
}
