use checkpoint::Config;
use ops::{Heads, Result};
use serde_json::json;

use super::{activation, count};
use crate::blocks::{Blocks, LayerShape, Names, Up};
use crate::{Architecture, rope};

pub const NAMES: Names = Names {
    prefixes: &["model.", ""],
    embedding: "embed_tokens",
    positions: "",
    final_norm: "norm",
    layers: "layers",
    attention_norm: "input_layernorm",
    mlp_norm: "post_attention_layernorm",
    output_norms: None,
    attention: "self_attn",
    qkv: &["q_proj", "k_proj", "v_proj"],
    attention_out: "o_proj",
    mlp: "mlp",
    up: Up::Gated(["gate_proj", "up_proj"]),
    down: "down_proj",
    transposed: false,
};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
        "num_attention_heads": 32, "max_position_embeddings": 2048,
    }));
    let hidden: usize = config.require("hidden_size")?;
    let query: usize = config.require("num_attention_heads")?;
    let heads = Heads {
        query,
        kv: config.or("num_key_value_heads", query)?,
        dim: config.or("head_dim", hidden / query)?,
    };
    let (rope, context) = rope::read(config, heads.dim, "full_attention")?;
    let layer = LayerShape::new(heads, config.require("intermediate_size")?);
    let attention_bias = config.or("attention_bias", false)?;
    let blocks = Blocks {
        ropes: vec![rope],
        epsilon: config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
        activation: activation(config, "hidden_act", "silu")?,
        biases: [
            attention_bias,
            attention_bias,
            config.or("mlp_bias", false)?,
        ],
        ..Blocks::new(
            hidden,
            vec![layer; count(config, "num_hidden_layers")?],
            NAMES,
        )
    };
    Ok(Architecture::new(
        blocks,
        config.require("vocab_size")?,
        context,
        config.or("tie_word_embeddings", false)?,
    ))
}
