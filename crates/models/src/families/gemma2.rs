use checkpoint::Config;
use ops::{NormKind, Result};
use serde_json::json;

use super::{activation, llama, set_windows};
use crate::Architecture;
use crate::blocks::{Blocks, Names};

pub fn read(config: &Config) -> Result<Architecture> {
    base(
        &config.with_defaults(
            json!({"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}),
        ),
        2,
    )
}

/// What Gemma 2 and 3 share. Every `period`th layer sees the whole context, and the others a
/// window.
pub fn base(config: &Config, period: usize) -> Result<Architecture> {
    let config = &config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 8192,
        "tie_word_embeddings": true, "sliding_window": 4096,
    }));
    let mut model = llama::read(config)?;
    set_windows(&mut model, config, |layer| (layer + 1) % period != 0)?;
    let scale = config
        .positive("query_pre_attn_scalar")?
        .unwrap_or(256.0)
        .sqrt()
        .recip() as f32;
    model
        .blocks
        .layers
        .iter_mut()
        .for_each(|layer| layer.attention_scale = scale);
    let cap = |key: &str| config.positive(key).map(|cap| cap.map(|cap| cap as f32));
    let output_norms = Some(["post_attention_layernorm", "post_feedforward_layernorm"]);
    model.blocks = Blocks {
        norm: NormKind::GemmaRms,
        activation: activation(config, "hidden_activation", "gelu_pytorch_tanh")?,
        attention_cap: cap("attn_logit_softcapping")?,
        names: Names {
            mlp_norm: "pre_feedforward_layernorm",
            output_norms,
            ..llama::NAMES
        },
        ..model.blocks
    };
    Ok(Architecture {
        embedding_scale: (model.blocks.hidden as f32).sqrt(),
        logit_cap: cap("final_logit_softcapping")?,
        ..model
    })
}
