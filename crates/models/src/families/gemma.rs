//! Gemma (arXiv:2403.08295): Llama with scaled embeddings, GELU, and norms that add 1 to their
//! weights.

use checkpoint::Config;
use ops::{Activation, NormKind, Result};
use serde_json::json;

use super::llama::{self, LlamaConfig};
use crate::Architecture;

pub fn read(config: &Config) -> Result<Architecture> {
    let mut c = LlamaConfig::read(&config.with_defaults(json!({
        "vocab_size": 256000, "hidden_size": 3072, "intermediate_size": 24576,
        "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 16,
        "head_dim": 256, "max_position_embeddings": 8192, "tie_word_embeddings": true,
        "hidden_act": "gelu_pytorch_tanh",
    })))?;
    c.norm.kind = NormKind::GemmaRms;
    // The first release's configs say `gelu` and mean the approximation.
    if c.mlp.activation == Activation::Gelu {
        c.mlp.activation = Activation::GeluTanh;
    }
    Ok(Architecture {
        embedding_scale: (c.hidden_size as f32).sqrt(),
        ..c.build(llama::layer)?
    })
}
