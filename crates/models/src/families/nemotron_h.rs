//! Nemotron-H (arXiv:2504.03624) and Nemotron 3. Each layer is one mixer: Mamba2, attention with no
//! positions (NoPE), an MLP, or a mixture of experts that may work in a narrower latent space.

use checkpoint::Config;
use ops::{Heads, Mamba2Heads, Result};
use serde_json::json;

use super::mtp::Mtp;
use crate::config_keys::{MAX_COUNT, activation, epsilon, expect_silu};
use crate::graph::{Builder, Input, Module, NormConfig, Value};
use crate::nn::{self, AttentionConfig, Mamba2Config, MlpConfig, MlpNames, MoeConfig, MoeKeys};
use crate::{Architecture, Context};

#[derive(Clone, Copy, PartialEq)]
enum Mixer {
    Mamba2,
    Attention,
    Mlp,
    Moe,
}

struct LatentMoe {
    routed: MoeConfig,
    shared: MlpConfig,
    latent_size: Option<usize>,
}

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
        "num_key_value_heads": 8,
    }));
    if config.raw("sliding_window").is_some() {
        return Err(config.invalid(
            "sliding_window",
            "null: this family has only full attention",
        ));
    }
    let mixers = read_mixers(config)?;
    let norm = NormConfig::rms(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let mamba2 = read_mamba2(config, norm.epsilon)?;
    let num_heads = config.or("num_attention_heads", 32)?;
    let attention = AttentionConfig::new(Heads {
        query: num_heads,
        kv: config.or("num_key_value_heads", num_heads)?,
        dim: config.or("head_dim", 128)?,
    });
    let mlp_config = MlpConfig {
        has_bias: config.or("mlp_bias", false)?,
        names: MlpNames::UP_DOWN,
        ..MlpConfig::new(
            config.or("intermediate_size", 21504)?,
            activation(config, "mlp_hidden_act", "relu2")?,
        )
    };

    let record = |b: &mut Builder, layer: &Module, x: Value, kind: Mixer| {
        let mixer = layer.at("mixer");
        let h = norm.apply(layer.at("norm"), x);
        Ok(match kind {
            Mixer::Mamba2 => {
                let h = nn::mamba2(b, &mixer, &h, &mamba2)?;
                b.linear_add(mixer.linear("out_proj").with_bias(mamba2.use_bias), h, x)
            }
            Mixer::Attention => {
                let h = nn::attention(b, &mixer, &h, &attention)?;
                b.linear_add(mixer.linear("o_proj"), h, x)
            }
            Mixer::Mlp => mlp_config.add(b, &mixer, &h, x),
            Mixer::Moe => add_moe(b, &mixer, &h, x, &read_moe(config, mlp_config)?),
        })
    };
    let mut b = Builder::decoder(config.or("hidden_size", 4096)?);
    let x = b.layers("layers", mixers.len(), b.input(), |b, layer, x| {
        record(b, layer, x, mixers[layer.index])
    })?;
    let graph = b.finish(norm.apply(Module::model().at("norm_f"), x));

    let context = Context::trained(config, "max_position_embeddings", 4096)?;
    let vocab_size = config.or("vocab_size", 131_072)?;
    let model = Architecture {
        prefixes: &["backbone.", "model.", ""],
        embedding: &["embeddings", "embedding"],
        ..Architecture::new(
            graph,
            vocab_size,
            context,
            config.or("tie_word_embeddings", false)?,
        )
    };
    if !has_mtp_layers(config) {
        return Ok(model);
    }
    let layers = Module::root().at("mtp.layers");
    let mtp = Mtp {
        final_norm: Some(layers.at("1.final_layernorm")),
        ..Mtp::within(layers.at(0), "")
    };
    mtp.add_to(model, config, norm, 0, |b, layer, x| {
        record(b, layer, x, Mixer::Attention)?;
        record(b, &layers.at(1), x, Mixer::Moe)
    })
}

/// Whether the config describes the MTP head that released models have: attention, then experts.
fn has_mtp_layers(config: &Config) -> bool {
    config.is_on("num_nextn_predict_layers")
        && match config.raw("mtp_layers_block_type") {
            Some(types) => {
                *types == json!(["attention", "moe"]) || *types == json!(["full_attention", "moe"])
            }
            None => config
                .raw("mtp_hybrid_override_pattern")
                .is_some_and(|pattern| pattern == "*E"),
        }
}

/// The router and the shared expert read the full hidden states, and the routed experts the latent.
fn add_moe(b: &mut Builder, mixer: &Module, h: &Input, x: Value, config: &LatentMoe) -> Value {
    let shared_experts = mixer.at("shared_experts");
    let mut moe = config.routed.op(mixer, x.width);
    moe.experts.is_gated = false;
    let Some(latent_size) = config.latent_size else {
        let routed = b.moe(moe, h, h);
        config.shared.add(b, &shared_experts, h, x);
        return b.add(routed, x);
    };
    moe.experts.hidden_size = latent_size;
    let latent = b.linear(
        config.shared.linear(mixer, "fc1_latent_proj"),
        h,
        latent_size,
    );
    let routed = b.moe(moe, h, latent);
    config.shared.add(b, &shared_experts, h, x);
    b.linear_add(config.shared.linear(mixer, "fc2_latent_proj"), routed, x)
}

fn read_mixers(config: &Config) -> Result<Vec<Mixer>> {
    let list_key = ["layer_types", "layers_block_type"]
        .into_iter()
        .find(|key| config.raw(key).is_some());
    let key = list_key.unwrap_or("hybrid_override_pattern");
    let names: Vec<String> = match list_key {
        Some(key) => config.require(key)?,
        None => config
            .or(key, String::from("ME*-"))?
            .chars()
            .map(String::from)
            .collect(),
    };
    if !(1..=MAX_COUNT).contains(&names.len()) {
        return Err(config.invalid(key, &format!("of 1 to {MAX_COUNT} layers")));
    }
    let mixer = |name: &String| match name.as_str() {
        "M" | "mamba" | "linear_attention" => Ok(Mixer::Mamba2),
        "*" | "attention" | "full_attention" => Ok(Mixer::Attention),
        "-" | "mlp" => Ok(Mixer::Mlp),
        "E" | "moe" => Ok(Mixer::Moe),
        _ => Err(config.invalid(key, "made of mamba (M), attention (*), mlp (-) and moe (E)")),
    };
    names.iter().map(mixer).collect()
}

fn read_mamba2(config: &Config, epsilon: f32) -> Result<Mamba2Config> {
    expect_silu(config, "mamba_hidden_act")?;
    let heads = Mamba2Heads {
        num_heads: config.or("mamba_num_heads", 128)?,
        head_dim: config.or("mamba_head_dim", 64)?,
        n_groups: config.or("mamba_n_groups", config.or("n_groups", 8)?)?,
        state_size: config.or("ssm_state_size", 128)?,
        conv_kernel_size: config.or("mamba_d_conv", config.or("conv_kernel", 4)?)?,
    };
    Ok(Mamba2Config {
        use_bias: config.or("use_bias", false)?,
        use_conv_bias: config.or("mamba_conv_bias", config.or("use_conv_bias", true)?)?,
        ..Mamba2Config::new(config, heads, epsilon)?
    })
}

fn read_moe(config: &Config, mlp: MlpConfig) -> Result<LatentMoe> {
    Ok(LatentMoe {
        routed: MoeConfig::read_grouped(config, MoeKeys::DEEPSEEK, mlp)?,
        shared: MlpConfig {
            intermediate_size: config.or("moe_shared_expert_intermediate_size", 7688)?,
            ..mlp
        },
        latent_size: config.get("moe_latent_size")?,
    })
}
