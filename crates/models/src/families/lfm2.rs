//! LFM2 (arXiv:2511.23404): gated short convolutions in most layers, and GQA in the rest. LFM3 adds
//! sliding windows, a gate for each head, and sandwich norms.

use checkpoint::Config;
use ops::{Activation, MAX_CONV_KERNEL_SIZE, Result, ScoringFunc};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::config_keys::{choose_by_layer, count_or, epsilon, factor, layer_types, spelling};
use crate::graph::Linear;
use crate::nn::{self, MlpConfig, MlpNames, MoeConfig, MoeKeys, OutputGate, QkNorm};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2560, "intermediate_size": 12288, "block_ffn_dim_multiplier": 1.0,
    }));
    let mut c = read_config(config)?;
    c.mlp.intermediate_size = intermediate_size(config)?;
    build(config, &c, &conv_layers(config, c.num_layers)?, false)
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "hidden_size": 2048, "intermediate_size": 7168, "num_experts": 32,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1792,
    }));
    let mut c = read_config(config)?;
    let moe = MoeConfig {
        scoring_func: ScoringFunc::Sigmoid,
        correction_bias: config
            .or("use_expert_bias", true)?
            .then_some(&["expert_bias"]),
        norm_topk_prob: config.or("norm_topk_prob", true)?,
        routed_scaling_factor: factor(config, "routed_scaling_factor", 1.0)?,
        ..MoeConfig::read(config, MoeKeys::QWEN, c.mlp.activation)?
    };
    let num_dense = count_or(config, "num_dense_layers", 2)?;
    c.read_sparse_layers(config, moe, |layer| layer >= num_dense)?;
    build(config, &c, &conv_layers(config, c.num_layers)?, false)
}

pub fn read_lfm3(config: &Config) -> Result<Architecture> {
    let config = &with_lfm3_rope(config)?.with_defaults(json!({
        "vocab_size": 128000, "hidden_size": 2048, "intermediate_size": 7680,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 4,
        "head_dim": 128, "max_position_embeddings": 128000, "conv_L_cache": 7,
        "sliding_window": 256,
    }));
    let mut c = read_config(config)?;
    c.norm.epsilon = epsilon(config, "rms_norm_eps", c.norm.epsilon.into())?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    if config.or("use_attention_gate", true)? {
        c.attention.output_gate = Some(OutputGate::sigmoid("gate_proj", true));
    }
    let choices = ["conv", "sliding_attention", "full_attention"].map(|name| (name, name));
    let by_default = |layer: usize| match layer % 4 {
        2 => "full_attention",
        0 if layer > 0 => "sliding_attention",
        _ => "conv",
    };
    let types = choose_by_layer(config, "layer_types", c.num_layers, &choices, by_default)?;
    let window = config.get("sliding_window")?;
    c.sliding_windows = types
        .iter()
        .map(|&name| window.filter(|_| name == "sliding_attention"))
        .collect();
    c.read_sliding_rope(config, 1e6)?;
    let is_conv = Vec::from_iter(types.iter().map(|&name| name == "conv"));
    build(config, &c, &is_conv, config.or("use_sandwich_norm", true)?)
}

/// In LFM3, a partial RoPE is always of the proportional kind.
fn with_lfm3_rope(config: &Config) -> Result<Config> {
    let defaults = json!({
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_theta": 1e6, "partial_rotary_factor": 0.5},
    });
    let config = rope::with_default_parameters(config, defaults);
    let mut by_type = json!({});
    for layer_type in ["sliding_attention", "full_attention"] {
        let mut parameters = rope::parameters(&config, layer_type)?;
        let rope_type = parameters.raw(spelling(&parameters, &["rope_type", "type"]));
        if rope_type.is_none_or(|name| name == "default") {
            parameters.set("rope_type", json!("proportional"));
        }
        by_type[layer_type] = json!(parameters.entries());
    }
    Ok(rope::with_parameters(&config, by_type))
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 65536, "num_key_value_heads": 8, "max_position_embeddings": 128000,
        "rope_theta": 1e6, "tie_word_embeddings": true,
    })))?;
    c.norm.epsilon = epsilon(config, "norm_eps", 1e-5)?;
    c.tie_word_embeddings = config.or("tie_embedding", c.tie_word_embeddings)?;
    c.attention.qkv_bias = false;
    c.attention.qk_norm = QkNorm::named(c.norm, ["q_layernorm", "k_layernorm"]);
    c.mlp_module = &["feed_forward"];
    c.mlp = MlpConfig {
        names: MlpNames::W1_W3_W2,
        ..MlpConfig::new(c.mlp.intermediate_size, Activation::Silu)
    };
    Ok(c)
}

fn conv_layers(config: &Config, num_layers: usize) -> Result<Vec<bool>> {
    let full_attention = config.get::<Vec<u32>>("full_attn_idxs")?;
    layer_types(config, num_layers, "conv", |layer| {
        full_attention
            .as_ref()
            .is_some_and(|layers| !layers.contains(&(layer as u32)))
    })
}

fn build(
    config: &Config,
    c: &LlamaConfig,
    is_conv: &[bool],
    is_sandwich: bool,
) -> Result<Architecture> {
    let conv_bias = config.or("conv_bias", false)?;
    let conv_kernel_size = config.or("conv_L_cache", 3)?;
    if !(2..=MAX_CONV_KERNEL_SIZE).contains(&conv_kernel_size) {
        return Err(config.invalid("conv_L_cache", &format!("from 2 to {MAX_CONV_KERNEL_SIZE}")));
    }
    c.build_with_norm("embedding_norm", |b, layer, x, c| {
        let norm = |name: &str, value| c.norm.apply(layer.at(name), value);
        let h = norm("operator_norm", x);
        let (h, out_proj) = if is_conv[layer.index] {
            let conv = layer.at("conv");
            (
                nn::short_conv(b, &conv, &h, conv_kernel_size, conv_bias)?,
                conv.linear("out_proj").with_bias(conv_bias),
            )
        } else {
            let self_attn = layer.at("self_attn");
            (
                nn::attention(b, &self_attn, &h, &c.attention_of(layer))?,
                Linear::from(self_attn.at_any(&["out_proj", "o_proj"])),
            )
        };
        if !is_sandwich {
            b.linear_add(out_proj, h, x);
            return Ok(c.add_mlp(b, layer, &norm("ffn_norm", x), x));
        }
        let h = b.linear(out_proj, h, x.width);
        b.add(norm("post_operator_norm", h), x);
        let h = c.mlp(b, layer, &norm("ffn_norm", x));
        Ok(b.add(norm("post_ffn_norm", h), x))
    })
}

/// The config may give the width of an MLP with no gate, which is then cut to two thirds.
fn intermediate_size(config: &Config) -> Result<usize> {
    let size: usize = config.or("block_ff_dim", config.require("intermediate_size")?)?;
    if !config.or("block_auto_adjust_ff_dim", true)? {
        return Ok(size);
    }
    let mut adjusted = 2 * size / 3;
    if let Some(multiplier) = config.positive("block_ffn_dim_multiplier")? {
        if multiplier > 64.0 {
            return Err(config.invalid("block_ffn_dim_multiplier", "at most 64"));
        }
        adjusted = ((multiplier * adjusted as f64) as usize)
            .next_multiple_of(config.or("block_multiple_of", 256)?);
    }
    if adjusted == 0 {
        return Err(config.invalid("block_ff_dim", "large enough to leave the MLP a width"));
    }
    Ok(adjusted)
}
