//! gpt-oss (arXiv:2508.10925): attention sinks, and experts with a clamped SwiGLU.

use checkpoint::Config;
use ops::{Activation, Result, Role};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::graph::{Attention, Builder, ExpertWeights, Experts, Finder, Layer, Opaque, Value};
use crate::nn::{self, MoeConfig, MoeKeys, Qkv};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880,
        "num_hidden_layers": 36, "head_dim": 64, "num_attention_heads": 64,
        "num_key_value_heads": 8, "sliding_window": 128, "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5, "rope_theta": 150000, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4,
    }));
    let yarn = json!({
        "rope_type": "yarn", "factor": 32, "truncate": false,
        "original_max_position_embeddings": 4096,
    });
    let config = rope::with_default_parameters(&config, yarn);
    let mut c = LlamaConfig::read(&config)?;
    c.read_sliding_windows(&config, |layer| layer % 2 == 0)?;
    let activation = Activation::SwigluOai {
        alpha: config.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: config.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    };
    let moe = MoeConfig::read(&config, MoeKeys::MIXTRAL, activation)?;
    c.build(|b, layer, x, c| self::layer(b, layer, x, c, &moe))
}

fn layer(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    moe_config: &MoeConfig,
) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let attention = c.attention_of(layer);
    let sinks = Some(self_attn.vector("sinks", attention.heads.query));
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let qkv = Qkv::separate(&self_attn, x.width, &attention).project(b, &h);
    let h = b.attention(
        Attention {
            sinks,
            ..attention.op(&self_attn)
        },
        qkv,
    )?;
    b.linear_add(c.o_proj(&self_attn), h, x);

    let mlp = layer.at("mlp");
    let router = mlp.linear("router").with_role(Role::Exact).with_bias(true);
    let mut moe = moe_config.op(&mlp, x.width);
    moe.router = router.weight(moe_config.num_experts, x.width);
    moe.experts.find = Opaque(find_experts);
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    let routed = b.moe(moe, &h, &h);
    Ok(b.add(routed, x))
}

/// They have biases, and the rows of `gate_up_proj` alternate between gate and up.
fn find_experts(finder: &Finder, experts: &Experts) -> Result<Vec<ExpertWeights>> {
    // GGUF and MLX have them as any other model's.
    let gate_proj = experts
        .module
        .at_any(&["experts.0.gate_proj", "experts.gate_proj"]);
    if finder.contains(&gate_proj) {
        return nn::find_experts(finder, experts);
    }
    let Experts {
        hidden_size,
        intermediate_size,
        ..
    } = *experts;
    let mut found = Vec::new();
    for index in 0..experts.count {
        let find = |name, outputs, inputs| {
            let linear = experts
                .module
                .at("experts")
                .at(index)
                .linear(name)
                .with_role(Role::Transposed)
                .with_bias(true);
            finder.weight(&linear.weight(outputs, inputs))
        };
        let gate_up = find("gate_up_proj", 2 * intermediate_size, hidden_size)?;
        let every_other = |first| gate_up.gather((first..2 * intermediate_size).step_by(2));
        found.push(ExpertWeights {
            up: vec![every_other(0), every_other(1)],
            down: find("down_proj", hidden_size, intermediate_size)?,
        });
    }
    Ok(found)
}
