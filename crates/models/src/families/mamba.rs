//! Models with no attention: Mamba2 (Dao and Gu, arXiv:2405.21060) and Falcon Mamba
//! (arXiv:2410.05355).

use checkpoint::Config;
use ops::{Mamba2Heads, MambaShape, Result};
use serde_json::json;

use crate::config_keys::{count, epsilon, expect_silu};
use crate::graph::{Builder, Input, Module, NormConfig};
use crate::nn::{self, Mamba2Config, MambaConfig};
use crate::{Architecture, Context};

/// Their memory does not grow with the context, and their configs name no length.
const DEFAULT_CONTEXT: usize = 131_072;

pub fn read_mamba2(config: &Config) -> Result<Architecture> {
    let config = &config
        .with_defaults(json!({"vocab_size": 32768, "hidden_size": 4096, "num_hidden_layers": 64}));
    let heads = Mamba2Heads {
        num_heads: config.or("num_heads", 128)?,
        head_dim: config.or("head_dim", 64)?,
        n_groups: config.or("n_groups", 8)?,
        state_size: config.or("state_size", 128)?,
        conv_kernel_size: config.or("conv_kernel", 4)?,
    };
    let mixer = Mamba2Config {
        use_bias: config.or("use_bias", false)?,
        use_conv_bias: config.or("use_conv_bias", true)?,
        ..Mamba2Config::new(config, heads, epsilon(config, "layer_norm_epsilon", 1e-5)?)?
    };
    build(config, |b, module, x| nn::mamba2(b, module, x, &mixer))
}

pub fn read_falcon_mamba(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 50280, "hidden_size": 768, "num_hidden_layers": 32,
        "tie_word_embeddings": true,
    }));
    let hidden_size: usize = config.require("hidden_size")?;
    // Released configs have an `expand` that their weights do not follow.
    let channels = config.or(
        "intermediate_size",
        config.or("expand", 2usize)? * hidden_size,
    )?;
    let mixer = MambaConfig {
        shape: MambaShape {
            channels,
            state_size: config.or("state_size", 16)?,
        },
        conv_kernel_size: config.or("conv_kernel", 4)?,
        dt_rank: dt_rank(config, "time_step_rank", hidden_size)?,
        use_bias: config.or("use_bias", false)?,
        use_conv_bias: config.or("use_conv_bias", true)?,
        norm: NormConfig::rms(epsilon(config, "mixer_rms_eps", 1e-6)?).without_weight(),
    };
    build(config, |b, module, x| {
        Ok(nn::mamba(b, module, x, &mixer)?.into())
    })
}

pub fn dt_rank(config: &Config, key: &str, hidden_size: usize) -> Result<usize> {
    if config.raw(key).is_none_or(|rank| rank == "auto") {
        return Ok(hidden_size.div_ceil(16));
    }
    config.require(key)
}

fn build(
    config: &Config,
    mixer: impl Fn(&mut Builder, &Module, &Input) -> Result<Input>,
) -> Result<Architecture> {
    expect_silu(config, "hidden_act")?;
    let norm = NormConfig::rms(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let use_bias = config.or("use_bias", false)?;
    let mut b = Builder::decoder(config.require("hidden_size")?);
    let x = b.layers(
        "layers",
        count(config, "num_hidden_layers")?,
        b.input(),
        |b, layer, x| {
            let module = layer.at("mixer");
            let h = mixer(b, &module, &norm.apply(layer.at("norm"), x))?;
            Ok(b.linear_add(module.linear("out_proj").with_bias(use_bias), h, x))
        },
    )?;
    let graph = b.finish(norm.apply(Module::model().at("norm_f"), x));

    let context = Context::trained(config, "max_position_embeddings", DEFAULT_CONTEXT)?;
    let is_tied = config.or("tie_word_embeddings", false)?;
    Ok(Architecture {
        prefixes: &["backbone.", "model.", ""],
        embedding: &["embeddings", "embedding"],
        ..Architecture::new(graph, config.require("vocab_size")?, context, is_tied)
    })
}
