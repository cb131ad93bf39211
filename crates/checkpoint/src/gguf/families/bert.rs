//! BERT in GGUF. So is RoBERTa, whose unused first positions the converter drops.

use ops::{Result, bail};
use serde_json::Value;

use super::GgufFamily;
use crate::gguf::metadata::ArchMetadata;

pub const BERT: GgufFamily = GgufFamily {
    names: &[
        ("token_embd", "bert.embeddings.word_embeddings"),
        ("position_embd", "bert.embeddings.position_embeddings"),
        ("token_types", "bert.embeddings.token_type_embeddings"),
        ("token_embd_norm", "bert.embeddings.LayerNorm"),
        ("cls", "bert.pooler.dense"),
        ("cls.output", "classifier"),
    ],
    layers: "bert.encoder.layer",
    layer_names: &[&[
        ("attn_q", "attention.self.query"),
        ("attn_k", "attention.self.key"),
        ("attn_v", "attention.self.value"),
        ("attn_output", "attention.output.dense"),
        ("attn_output_norm", "attention.output.LayerNorm"),
        ("ffn_up", "intermediate.dense"),
        ("ffn_down", "output.dense"),
        ("layer_output_norm", "output.LayerNorm"),
    ]],
    add_to_config,
    ..GgufFamily::new("bert", "bert")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    if keys.get("attention.causal")? == Some(true) {
        return Err(keys.invalid("attention.causal", "false: BERT is an encoder"));
    }
    if keys.has("cls.output.weight") && !keys.has("cls.weight") {
        bail!(
            "missing-tensor",
            "this reranker has no tensor cls.weight: llama.cpp's converter drops BERT's pooler, \
             and the scores are wrong without it; use the model's safetensors version"
        );
    }
    config["type_vocab_size"] = keys.rows("token_types.weight").into();
    Ok(())
}
