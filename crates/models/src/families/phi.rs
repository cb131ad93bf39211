//! Phi-1.5 (arXiv:2309.05463) and Phi-2: attention and the MLP in parallel, with partial RoPE.

use checkpoint::Config;
use ops::Result;
use serde_json::json;

use super::llama::LlamaConfig;
use crate::Architecture;
use crate::config_keys::epsilon;
use crate::graph::NormConfig;
use crate::nn::{self, MlpConfig, QkNorm};

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 51200, "hidden_size": 2048, "intermediate_size": 8192,
        "num_hidden_layers": 24, "hidden_act": "gelu_new", "partial_rotary_factor": 0.5,
    })))?;
    c.norm = NormConfig::layer_norm(epsilon(config, "layer_norm_eps", 1e-5)?);
    c.attention.qkv_bias = true;
    if config.or("qk_layernorm", false)? {
        c.attention.qk_norm = QkNorm::named(c.norm, ["q_layernorm", "k_layernorm"]);
    }
    c.mlp = MlpConfig::plain(c.mlp.intermediate_size, c.mlp.activation, ["fc1", "fc2"]);

    c.build_with_norm("final_layernorm", |b, layer, x, c| {
        let self_attn = layer.at("self_attn");
        let h = c.norm.apply(layer.at("input_layernorm"), x);
        let attended = nn::attention(b, &self_attn, &h, &c.attention)?;
        c.add_mlp(b, layer, &h, x);
        Ok(b.linear_add(self_attn.linear("dense").with_bias(true), attended, x))
    })
}
