//! Ling 3: Kimi delta attention in most layers and gated MLA in the rest, with experts.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::deepseek_v3::{self, DeepseekConfig};
use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{kimi_linear, step3};
use crate::config_keys::{expect_silu, layer_types, spelling, without};
use crate::graph::{Builder, Layer, Linear, Value};
use crate::nn::{self, DeltaConfig, DeltaWeights, OutputGate};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 157184, "hidden_size": 2560, "intermediate_size": 6144,
        "num_hidden_layers": 42, "num_attention_heads": 32, "max_position_embeddings": 262144,
        "rope_theta": 6e6, "n_routed_experts": 512, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "n_shared_experts": 1, "n_group": 8, "topk_group": 4,
        "routed_scaling_factor": 2.5, "first_k_dense_replace": 2,
    }));
    expect_silu(config, "hidden_act")?;
    config.expect("use_mla_nope", false)?;
    config.expect("gated_attention_proj_granularity_type", "head_wise")?;
    let DeepseekConfig { base: mut c, mla } = deepseek_v3::read_config(&with_full_rope(config)?)?;
    read_experts(config, &mut c)?;
    let kda = read_kda(config, &c)?;
    let is_linear = read_linear_layers(config, c.num_layers)?;

    let record = |b: &mut Builder, layer: &Layer, x: Value, is_linear: bool| {
        let attention = layer.at_any(&["attention", "self_attn"]);
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let h = if is_linear {
            let weights = DeltaWeights::separate(&attention, x.width, kda.heads, "f_proj");
            nn::gated_delta_net(b, &attention, &h, weights, &kda)?
        } else {
            let attended = nn::mla(b, &attention, &h, mla, c.attention.rope.clone())?;
            OutputGate::sigmoid("g_proj", true).apply(b, &attention, &h, mla.num_heads, attended)
        };
        b.linear_add(Linear::from(attention.at_any(&["dense", "o_proj"])), h, x);
        Ok(llama::mlp_block(b, layer, x, &c))
    };
    let model = Architecture {
        embedding: &["word_embeddings", "embed_tokens"],
        ..c.build(|b, layer, x, _| record(b, layer, x, is_linear[layer.index]))?
    };
    let mtp = Mtp::after_layers(c.num_layers, "final_layernorm");
    mtp.add_to(model, config, c.norm, c.num_layers - 1, |b, layer, x| {
        record(b, layer, x, false)
    })
}

/// All of `qk_rope_head_dim` rotates, whatever `partial_rotary_factor` says.
fn with_full_rope(config: &Config) -> Result<Config> {
    let mut parameters = rope::parameters(config, "full_attention")?;
    parameters.set("partial_rotary_factor", json!(1.0));
    let config = without(config, &["rope_interleave"]);
    Ok(rope::with_parameters(&config, json!(parameters.entries())))
}

fn read_experts(config: &Config, c: &mut LlamaConfig) -> Result<()> {
    let activations = |keys| step3::read_activations(config, spelling(config, keys), c.num_layers);
    let routed = activations(&["swiglu_limits", "expert_swiglu_limit_list"])?;
    let shared = activations(&["swiglu_limits_shared", "share_expert_swiglu_limit_list"])?;
    let shared_size = config.get::<usize>("moe_shared_expert_intermediate_size")?;
    for (layer, moe) in c.moes.iter_mut().enumerate() {
        let Some(moe) = moe else { continue };
        moe.correction_bias = Some(&["gate.expert_bias", "gate.e_score_correction_bias"]);
        moe.activation = routed[layer];
        if let Some(expert) = &mut moe.shared {
            let count = expert.mlp.intermediate_size / moe.intermediate_size;
            expert.mlp.intermediate_size = count * shared_size.unwrap_or(moe.intermediate_size);
            expert.mlp.activation = shared[layer];
        }
    }
    Ok(())
}

fn read_kda(config: &Config, c: &LlamaConfig) -> Result<DeltaConfig> {
    config.expect("no_kda_lora", true)?;
    // transformers saves RoPE's width as `head_dim`, and this one under a name of its own.
    let config = &config.with_defaults(json!({
        "linear_num_heads": c.attention.heads.query,
        "linear_head_dim": config.or("head_dim", 128usize)?,
        "linear_conv_kernel_dim": config.or("short_conv_kernel_size", 4usize)?,
    }));
    let mut kda = kimi_linear::read_kda(config, c.norm.epsilon)?;
    if config.or("kda_safe_gate", true)? {
        kda.gates.lower_bound = Some(kimi_linear::lower_bound(config, "kda_lower_bound")?);
    }
    Ok(kda)
}

/// Each group of layers ends with MLA. A last group that is not complete has only MLA in Ling's own
/// class, and none in transformers'.
fn read_linear_layers(config: &Config, num_layers: usize) -> Result<Vec<bool>> {
    let period: usize = config.or("layer_group_size", 6)?;
    let classes = config.one_or_many::<String>("architectures")?;
    let is_lings = classes
        .iter()
        .any(|class| class.starts_with("BailingMoeV3"));
    let end = if is_lings {
        num_layers / period * period
    } else {
        num_layers
    };
    layer_types(config, num_layers, "linear_attention", |layer| {
        layer < end && (layer + 1) % period != 0
    })
}
