//! BLOOM in GGUF.

use super::{GgufFamily, gpt_neox};
use crate::gguf::names::Names;

pub const NAMES: Names = &[
    ("token_embd", "transformer.word_embeddings"),
    ("token_embd_norm", "transformer.word_embeddings_layernorm"),
    ("output_norm", "transformer.ln_f"),
];

pub const LAYER_NAMES: Names = &[
    ("attn_qkv", "self_attention.query_key_value"),
    ("attn_output", "self_attention.dense"),
    ("ffn_up", "mlp.dense_h_to_4h"),
    ("ffn_down", "mlp.dense_4h_to_h"),
];

pub const BLOOM: GgufFamily = GgufFamily {
    names: NAMES,
    layers: "transformer.h",
    layer_names: &[LAYER_NAMES],
    add_to_config: |config, _| {
        config["layer_norm_epsilon"] = config["layer_norm_eps"].take();
        Ok(())
    },
    restore: gpt_neox::restore,
    ..GgufFamily::new("bloom", "bloom")
};
