//! Apertus (arXiv:2509.14233): QK-norm, and an MLP with no gate whose activation is learned.

use checkpoint::Config;
use ops::{Result, RowwiseOp};
use serde_json::json;

use super::llama::LlamaConfig;
use crate::config_keys::by_layer;
use crate::graph::{Builder, Input, Layer, Value, Vector};
use crate::nn::{self, MlpNames, QkNorm};
use crate::{Architecture, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = config.with_defaults(json!({
        "vocab_size": 131072, "intermediate_size": 14336, "max_position_embeddings": 65536,
        "rms_norm_eps": 1e-5, "rope_theta": 1.2e7,
    }));
    let llama3 =
        json!({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192});
    let mut config = rope::with_default_parameters(&config, llama3);
    config.expect("qk_norm", true)?;
    config.expect("post_norm", false)?;
    let is_xielu = config.raw("hidden_act").is_none_or(|name| name == "xielu");
    if is_xielu {
        config.set("hidden_act", json!(null));
    }
    let mut c = LlamaConfig::read(&config)?;
    c.attention.qk_norm = QkNorm::per_head(c.norm);
    c.mlp.names = MlpNames::UP_DOWN;

    c.build(|b, layer, x, c| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("attention_layernorm"), x);
        let h = nn::attention(b, &self_attn, &h, &c.attention)?;
        b.linear_add(c.o_proj(&self_attn), h, x);

        let mlp = layer.at("mlp");
        let h = c.norm.apply(layer.at("feedforward_layernorm"), x);
        let h = if is_xielu {
            xielu(b, &config, layer, &h, c)?
        } else {
            c.mlp.up(b, &mlp, &h)
        };
        Ok(b.linear_add(c.mlp.down_proj(&mlp), h, x))
    })
}

fn xielu(
    b: &mut Builder,
    config: &Config,
    layer: &Layer,
    x: &Input,
    c: &LlamaConfig,
) -> Result<Value> {
    let mlp = layer.at("mlp");
    let h = b.linear(c.mlp.linear(&mlp, "up_proj"), x, c.mlp.intermediate_size);
    let parameter = |name| -> Result<_> {
        // GGUF has them in keys, not in tensors.
        let by_key = by_layer::<f64>(config, &format!("xielu_{name}"), c.num_layers)?;
        Ok(match by_key {
            Some(values) => Vector::Computed(vec![values[layer.index] as f32]),
            None => mlp.at("act_fn").vector(name, 1),
        })
    };
    let op = RowwiseOp::Xielu {
        alpha_p: parameter("alpha_p")?,
        alpha_n: parameter("alpha_n")?,
        beta: parameter("beta")?,
        eps: parameter("eps")?,
    };
    Ok(b.rowwise(op, None, h))
}
