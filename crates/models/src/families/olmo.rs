//! OLMo 2 (arXiv:2501.00656), with norms after each block and QK-norm across all heads, and its
//! relatives: Olmo 3 with sliding windows, Olmo Hybrid with Gated DeltaNet, and OLMoE.

use checkpoint::Config;
use ops::{DeltaGates, GatedDeltaHeads, Result};
use serde_json::json;

use super::layers;
use super::llama::{self, LlamaConfig};
use crate::config_keys::{expect_silu, layer_types, limit};
use crate::nn::{self, DeltaConfig, DeltaWeights, MoeConfig, MoeKeys, QkNorm, QkNormScope};
use crate::{Architecture, rope};

pub fn read_olmo2(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(layers::post_norm)
}

pub fn read_olmo3(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 2048, "rope_theta": 5e5, "sliding_window": 4096,
    }));
    let mut c = read_config(config)?;
    c.read_sliding_windows(config, |layer| (layer + 1) % 4 != 0)?;
    // As in transformers and vLLM, a top-level `rope_theta` is that of full attention alone.
    c.read_sliding_rope(config, 5e5)?;
    c.build(layers::post_norm)
}

/// OLMoE (arXiv:2409.02060) has its norms where Llama does.
pub fn read_olmoe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 16,
        "num_attention_heads": 16, "max_position_embeddings": 4096, "num_local_experts": 64,
        "num_experts_per_tok": 8,
    }));
    let mut c = read_config(config)?;
    c.attention.clip_qkv = limit(config, "clip_qkv")?;
    let mut moe = MoeConfig::read(config, MoeKeys::MIXTRAL, c.mlp.activation)?;
    moe.norm_topk_prob = config.or("norm_topk_prob", false)?;
    c.moes.fill(Some(moe));
    c.build(llama::layer)
}

/// Its linear layers have their norms before each block.
pub fn read_hybrid(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 100352, "hidden_size": 3840, "num_attention_heads": 30,
        "max_position_embeddings": 65536, "rms_norm_eps": 1e-6,
    }));
    expect_silu(config, "hidden_act")?;
    let mut c = read_config(config)?;
    let is_null =
        |place: &Config| place.mentions("rope_theta") && place.raw("rope_theta").is_none();
    let parameters = rope::parameters(config, "full_attention")?;
    if is_null(&parameters) || is_null(config) && !parameters.mentions("rope_theta") {
        c.attention.rope = None;
    }
    let delta = read_delta(config, &c)?;
    let last = c.num_layers - 1;
    let is_linear = layer_types(config, c.num_layers, "linear_attention", |layer| {
        layer % 4 != last.min(3)
    })?;

    c.build(|b, layer, x, c| {
        if !is_linear[layer.index] {
            return layers::post_norm(b, layer, x, c);
        }
        let linear_attn = layer.at("linear_attn");
        let h = c.norm.apply(
            layer.at_any(&["input_layernorm", "attention_layer_norm"]),
            x,
        );
        let weights = DeltaWeights::separate(&linear_attn, x.width, delta.heads, "a_proj");
        let h = nn::gated_delta_net(b, &linear_attn, &h, weights, &delta)?;
        b.linear_add(linear_attn.linear("o_proj"), h, x);
        let h = c.norm.apply(
            layer.at_any(&["post_attention_layernorm", "feedforward_layer_norm"]),
            x,
        );
        Ok(c.add_mlp(b, layer, &h, x))
    })
}

fn read_delta(config: &Config, c: &LlamaConfig) -> Result<DeltaConfig> {
    let key = config.or("linear_num_key_heads", c.attention.heads.query)?;
    let key_dim = config.or("linear_key_head_dim", (3 * c.hidden_size / 4 / key).max(1))?;
    let heads = GatedDeltaHeads {
        key,
        value: config.or("linear_num_value_heads", c.attention.heads.query)?,
        key_dim,
        value_dim: config.or("linear_value_head_dim", 2 * key_dim)?,
        conv_kernel_size: config.or("linear_conv_kernel_dim", 4)?,
        decays_by_channel: false,
    };
    let max_beta = if config.or("linear_allow_neg_eigval", true)? {
        2.0
    } else {
        1.0
    };
    DeltaConfig::new(
        heads,
        DeltaGates {
            max_beta,
            ..DeltaGates::default()
        },
        1e-5,
    )
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let config = config.with_defaults(json!({"vocab_size": 50304, "rms_norm_eps": 1e-5}));
    let mut c = LlamaConfig::read(&config)?;
    c.attention.qk_norm = Some(QkNorm::new(c.norm, QkNormScope::AllHeads));
    c.mlp.has_bias = false;
    Ok(c)
}
