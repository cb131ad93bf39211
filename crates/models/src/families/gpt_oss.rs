//! gpt-oss: attention with sinks, and experts with a clamped gate.

use checkpoint::Config;
use ops::{Activation, Result};
use serde_json::json;

use super::{llama, routing, set_windows};
use crate::Architecture;
use crate::blocks::{Experts, Routing};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut config = config.with_defaults(json!({
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36, "head_dim": 64,
        "num_attention_heads": 64, "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 150000, "attention_bias": true, "num_local_experts": 128, "num_experts_per_tok": 4,
    }));
    if config
        .raw("rope_parameters")
        .or(config.raw("rope_scaling"))
        .is_none()
    {
        let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
        config.set("rope_parameters", yarn);
    }
    let mut model = llama::read(&config)?;
    set_windows(&mut model, &config, |layer| layer % 2 == 0)?;
    let experts = routing(
        &config,
        [
            "num_local_experts",
            "num_experts_per_tok",
            "intermediate_size",
        ],
        true,
    )?;
    model.blocks.layers.iter_mut().for_each(|layer| {
        layer.experts = Some(Routing {
            kind: Experts::Interleaved,
            ..experts
        })
    });
    let [slope, limit] = [
        config.positive("swiglu_alpha")?.unwrap_or(1.702),
        config.positive("swiglu_limit")?.unwrap_or(7.0),
    ];
    model.blocks.activation = Activation::SwigluOai {
        alpha: slope as f32,
        limit: limit as f32,
    };
    model.blocks.has_sinks = true;
    Ok(model)
}
