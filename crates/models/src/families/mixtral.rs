//! Mixtral (Jiang et al., arXiv:2401.04088): Mistral with a mixture of experts in every layer.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::{self, LlamaConfig};
use super::mistral;
use crate::Architecture;
use crate::graph::{Builder, Layer, Value};
use crate::nn::{MoeConfig, MoeKeys};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "sliding_window": null, "intermediate_size": 14336, "rope_theta": 1e6, "rms_norm_eps": 1e-5,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let c = mistral::read_config(config)?;
    let keys = MoeKeys {
        num_experts: "num_local_experts",
        top_k: "num_experts_per_tok",
        intermediate_size: "intermediate_size",
    };
    let moe = MoeConfig::read(config, keys, c.mlp.activation)?;
    c.build(|b, layer, x, c| {
        llama::attention_block(b, layer, x, c)?;
        Ok(moe_block(b, layer, x, c, &moe))
    })
}

/// `x += moe(post_attention_layernorm(x))`.
pub fn moe_block(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    moe: &MoeConfig,
) -> Value {
    let mlp = layer.at_any(&["mlp", "block_sparse_moe"]);
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    let routed = b.moe(moe.op(&mlp, x.width), &h, &h);
    b.add(routed, x)
}
