use checkpoint::Config;
use ops::{Heads, NormKind, Result};
use serde_json::json;

use super::{activation, count};
use crate::blocks::{Blocks, LayerShape, Names, Up};
use crate::{Architecture, Context};

const NAMES: Names = Names {
    prefixes: &["transformer.", ""],
    embedding: "wte",
    positions: "wpe",
    final_norm: "ln_f",
    layers: "h",
    attention_norm: "ln_1",
    mlp_norm: "ln_2",
    output_norms: None,
    attention: "attn",
    qkv: &["c_attn"],
    attention_out: "c_proj",
    mlp: "mlp",
    up: Up::Ungated("c_fc"),
    down: "c_proj",
    transposed: true,
};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({"n_layer": 12}));
    if let Some(key) = ["rope_scaling", "rope_parameters"]
        .into_iter()
        .find(|key| config.raw(key).is_some())
    {
        return Err(config.invalid(key, "absent: GPT-2 has learned positions"));
    }
    let hidden = config.or("n_embd", 768)?;
    let query = config.or("n_head", 12)?;
    let length = config.or("n_positions", 1024)?;
    if hidden % query != 0 {
        return Err(config.invalid("n_head", &format!("a divisor of n_embd ({hidden})")));
    }
    let heads = Heads {
        query,
        kv: query,
        dim: hidden / query,
    };
    let inner = config.or("n_inner", 4 * hidden)?;
    let scale = if config.or("scale_attn_weights", true)? {
        (heads.dim as f32).sqrt().recip()
    } else {
        1.0
    };
    let by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let layer = |depth: usize| {
        let attention_scale = if by_depth {
            scale / depth as f32
        } else {
            scale
        };
        LayerShape {
            attention_scale,
            ..LayerShape::new(heads, inner)
        }
    };
    let blocks = Blocks {
        positions: Some(length),
        norm: NormKind::Layer,
        epsilon: config.positive("layer_norm_epsilon")?.unwrap_or(1e-5) as f32,
        activation: activation(config, "activation_function", "gelu_new")?,
        biases: [true; 3],
        ..Blocks::new(
            hidden,
            (1..=count(config, "n_layer")?).map(layer).collect(),
            NAMES,
        )
    };
    let context = Context {
        length,
        source: "n_positions, the size of its table of positions".into(),
        is_hard: true,
    };
    Ok(Architecture::new(
        blocks,
        config.or("vocab_size", 50257)?,
        context,
        config.or("tie_word_embeddings", true)?,
    ))
}
