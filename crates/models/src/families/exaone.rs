//! EXAONE 4.0 (arXiv:2507.11407), with norms after each block, and K-EXAONE, with experts. Where
//! some layers have a sliding window, the others have no positions (NoPE).

use checkpoint::Config;
use ops::{Activation, Result};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mtp::Mtp;
use super::{deepseek_v3, layers};
use crate::Architecture;
use crate::config_keys::{by_layer, expect_silu};
use crate::nn::{AttentionConfig, QkNorm};

pub fn read_exaone4(config: &Config) -> Result<Architecture> {
    read_config(config)?.build(layers::post_norm)
}

pub fn read_moe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "n_routed_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1024,
        "n_shared_experts": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1,
    }));
    let mut c = read_config(config)?;
    deepseek_v3::expect_routing(config)?;
    deepseek_v3::read_experts(config, &mut c)?;
    for moe in c.moes.iter_mut().flatten() {
        moe.correction_bias = Some(&["e_score_correction_bias", "gate.e_score_correction_bias"]);
    }
    // vLLM reads the next two lists, which have a 0 for each layer that goes without.
    if let Some(windows) = by_layer::<u32>(config, "sliding_windows", c.num_layers)? {
        for (window, size) in c.sliding_windows.iter_mut().zip(windows) {
            if window.is_some() != (size > 0) {
                let expected = "above 0 for the layers with a sliding window, and 0 for the others";
                return Err(config.invalid("sliding_windows", expected));
            }
            *window = window.and(Some(size as usize));
        }
    }
    let mut mlps = vec![c.mlp; c.num_layers];
    let limits = by_layer::<f64>(config, "swiglu_limits", c.num_layers)?.unwrap_or_default();
    for (layer, &limit) in limits.iter().enumerate().filter(|&(_, &limit)| limit > 0.0) {
        expect_silu(config, "hidden_act")?;
        let limit = limit as f32;
        let activation = Activation::SiluClamped { limit };
        mlps[layer].activation = activation;
        c.moes[layer] = c.moes[layer].map(|moe| moe.with_activation(activation));
    }

    let model = c.build(|b, layer, x, c| {
        llama::attention_block(b, layer, x, c, &c.attention_of(layer))?;
        if c.moes[layer.index].is_some() {
            return Ok(llama::mlp_block(b, layer, x, c));
        }
        let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
        Ok(mlps[layer.index].add(b, &layer.at("mlp"), &h, x))
    })?;
    let mtp_windows: Vec<u32> = config.or("mtp_sliding_windows", Vec::new())?;
    let attention = AttentionConfig {
        sliding_window: match mtp_windows.first() {
            Some(&size) => (size > 0).then_some(size as usize),
            None => c.sliding_windows[0],
        },
        ..c.attention.clone()
    };
    Mtp::qwen(c.num_layers).add_to(model, config, c.norm, 0, |b, layer, x| {
        llama::attention_block(b, layer, x, &c, &attention)?;
        Ok(llama::dense_mlp_block(
            b,
            layer,
            x,
            &c,
            "post_attention_layernorm",
        ))
    })
}

fn read_config(config: &Config) -> Result<LlamaConfig> {
    let config = &config.with_defaults(json!({
        "vocab_size": 102400, "intermediate_size": 16384, "num_key_value_heads": 32,
        "rms_norm_eps": 1e-5, "sliding_window": 4096,
    }));
    let mut c = LlamaConfig::read(config)?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    if config.raw("sliding_window").is_some() {
        c.read_sliding_windows(config, read_pattern(config)?)?;
        c.drop_rope_from_full_attention();
    }
    Ok(c)
}

/// Which layers have a window. The config gives a period, or spells one in local and global layers.
fn read_pattern(config: &Config) -> Result<Box<dyn Fn(usize) -> bool>> {
    let key = "sliding_window_pattern";
    if let Some(letters) = config.raw(key).and_then(|pattern| pattern.as_str()) {
        if letters.is_empty() || letters.contains(|letter| !"LG".contains(letter)) {
            return Err(config.invalid(key, "a number, or made of L and G"));
        }
        let letters = letters.as_bytes().to_vec();
        return Ok(Box::new(move |layer| {
            letters[layer % letters.len()] == b'L'
        }));
    }
    let period: usize = config.or(key, 4)?;
    Ok(Box::new(move |layer| (layer + 1) % period != 0))
}
