//! Falcon-H1 (arXiv:2507.22448): attention and Mamba2 in parallel in every layer, with μP's
//! multipliers throughout.

use checkpoint::Config;
use ops::{Epilogue, Result};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::{expect_silu, factor};
use crate::graph::Gemm;
use crate::nn::{self, GatedNorm, Mamba2Config};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 128000, "intermediate_size": 14336, "num_key_value_heads": 8,
        "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "mamba_d_ssm": 1024,
    }));
    expect_silu(config, "hidden_act")?;
    let mut c = LlamaConfig::read(config)?;
    config.expect("attn_rotary_emb", c.attention.heads.dim)?;
    let multiplier = |name: &str| factor(config, &format!("{name}_multiplier"), 1.0);
    let [gate_multiplier, down_multiplier] = multipliers(config, "mlp_multipliers")?;
    c.mlp.scale = down_multiplier;
    c.attention.scale *= multiplier("key")?;
    let attention_in = multiplier("attention_in")?;
    let attention_out = multiplier("attention_out")?;
    let ssm_in = multiplier("ssm_in")?;
    let ssm_out = multiplier("ssm_out")?;
    let mamba2 = read_mamba2(config, &c)?;
    let out_bias = config.or("projectors_bias", false)?;

    let model = c.build_with_norm("final_layernorm", |b, layer, x, c| {
        let weight = layer.vector("input_layernorm.weight", x.width);
        let input = |factor| x.normed(c.norm.with_weight(weight.clone().scaled(factor)));
        let mamba = layer.at("mamba");
        let self_attn = layer.at("self_attn");
        let scanned = nn::mamba2(b, &mamba, &input(ssm_in), &mamba2)?;
        let attended = nn::attention(b, &self_attn, &input(attention_in), &c.attention)?;
        let out_proj = mamba.linear("out_proj").with_bias(out_bias);
        b.linear_add(out_proj.scaled(ssm_out), scanned, x);
        b.linear_add(c.o_proj(&self_attn).scaled(attention_out), attended, x);

        let mlp = layer.at("feed_forward");
        let weight = |name| {
            c.mlp
                .linear(&mlp, name)
                .weight(c.mlp.intermediate_size, x.width)
        };
        let gate_up = vec![
            weight("gate_proj").scaled(gate_multiplier),
            weight("up_proj"),
        ];
        let h = c.norm.apply(layer.at("pre_ff_layernorm"), x);
        let gated = Epilogue::Gate(c.mlp.activation);
        let h = b.gemm(Gemm::column_parallel(gate_up, gated), h);
        Ok(b.linear_add(c.mlp.down_proj(&mlp), h, x))
    })?;
    Ok(Architecture {
        embedding_scale: multiplier("embedding")?,
        logit_scale: Some(multiplier("lm_head")?),
        ..model
    })
}

fn read_mamba2(config: &Config, c: &LlamaConfig) -> Result<Mamba2Config> {
    let expanded = config.or("mamba_expand", 2usize)? * c.hidden_size;
    let mamba2 =
        Mamba2Config::read_prefixed(config, config.or("mamba_d_ssm", expanded)?, c.norm.epsilon)?;
    let norm = GatedNorm {
        epsilon: c.norm.epsilon,
        groups: mamba2.heads.n_groups,
        is_before_gate: config.or("mamba_norm_before_gate", true)?,
    };
    Ok(Mamba2Config {
        norm: config.or("mamba_rms_norm", false)?.then_some(norm),
        multipliers: multipliers(config, "ssm_multipliers")?,
        ..mamba2
    })
}

fn multipliers<const N: usize>(config: &Config, key: &str) -> Result<[f32; N]> {
    let given: Vec<f64> = config.or(key, vec![1.0; N])?;
    match <[f64; N]>::try_from(given) {
        Ok(factors) if factors.iter().all(|factor| factor.abs() < 1e30) => {
            Ok(factors.map(|factor| factor as f32))
        }
        _ => Err(config.invalid(key, &format!("a list of {N} numbers"))),
    }
}
