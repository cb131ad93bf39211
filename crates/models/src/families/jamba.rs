//! Jamba (arXiv:2403.19887): Mamba in most layers and attention with no positions (NoPE) in the
//! rest, with experts in some.

use checkpoint::Config;
use ops::{MambaShape, Result};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mamba::dt_rank;
use crate::Architecture;
use crate::config_keys::{count_or, expect_silu};
use crate::nn::{self, MambaConfig, MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 65536, "intermediate_size": 14336, "num_key_value_heads": 8,
        "max_position_embeddings": 262144, "num_experts": 16, "num_experts_per_tok": 2,
    }));
    expect_silu(config, "hidden_act")?;
    let mut c = LlamaConfig::read(config)?;
    c.attention.rope = None;
    c.set_biases(false);
    c.mlp_module = &["feed_forward"];
    if config.require::<usize>("num_experts")? > 1 {
        let keys = MoeKeys {
            intermediate_size: "intermediate_size",
            ..MoeKeys::QWEN
        };
        let moe = MoeConfig {
            router: &["router"],
            norm_topk_prob: false,
            ..MoeConfig::read(config, keys, c.mlp.activation)?
        };
        c.read_sparse_layers(config, moe, periodic(config, "expert", 2, 1)?)?;
    }
    let has_attention = periodic(config, "attn", 8, 4)?;
    let mamba_config = MambaConfig {
        shape: MambaShape {
            channels: config.or("mamba_expand", 2usize)? * c.hidden_size,
            state_size: config.or("mamba_d_state", 16)?,
        },
        conv_kernel_size: config.or("mamba_d_conv", 4)?,
        dt_rank: dt_rank(config, "mamba_dt_rank", c.hidden_size)?,
        use_bias: config.or("mamba_proj_bias", false)?,
        use_conv_bias: config.or("mamba_conv_bias", true)?,
        norm: c.norm,
    };

    c.build_with_norm("final_layernorm", |b, layer, x, c| {
        if has_attention(layer.index) {
            llama::attention_block(b, layer, x, c, &c.attention)?;
        } else {
            let mamba = layer.at("mamba");
            let h = c.norm.apply(layer.at("input_layernorm"), x);
            let h = nn::mamba(b, &mamba, &h, &mamba_config)?;
            let out_proj = mamba.linear("out_proj").with_bias(mamba_config.use_bias);
            b.linear_add(out_proj, h, x);
        }
        Ok(c.add_mlp(b, layer, &c.norm.apply(layer.at("pre_ff_layernorm"), x), x))
    })
}

/// Whether a layer is one of those that `NAME_layer_period` and `NAME_layer_offset` choose.
fn periodic(
    config: &Config,
    name: &str,
    period: usize,
    offset: usize,
) -> Result<impl Fn(usize) -> bool + use<>> {
    let period = config.or(&format!("{name}_layer_period"), period)?;
    let offset = count_or(config, &format!("{name}_layer_offset"), offset)?;
    Ok(move |layer| layer % period == offset)
}
