//! GPT-NeoX and Pythia in GGUF.

use ops::Result;

use super::{GgufFamily, shared};
use crate::Config;
use crate::gguf::{names, tensors};
use crate::tensor::Tensor;

pub const GPT_NEOX: GgufFamily = GgufFamily {
    names: &[
        ("token_embd", "gpt_neox.embed_in"),
        ("output_norm", "gpt_neox.final_layer_norm"),
        ("output", "embed_out"),
    ],
    layers: "gpt_neox.layers",
    layer_names: &[&[
        ("attn_qkv", "attention.query_key_value"),
        ("attn_output", "attention.dense"),
        ("ffn_up", "mlp.dense_h_to_4h"),
        ("ffn_down", "mlp.dense_4h_to_h"),
    ]],
    add_to_config: |config, keys| {
        config["use_parallel_residual"] = keys.get("use_parallel_residual")?.unwrap_or(true).into();
        shared::default_to_full_rope(config);
        Ok(())
    },
    restore,
    ..GgufFamily::new("gptneox", "gpt_neox")
};

/// GGUF has all queries, then all keys and then all values, and transformers has them by head.
pub fn restore(config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    if names::module(&tensor.name) != "attn_qkv" {
        return Ok(vec![tensor]);
    }
    let by_head = tensor.transpose_row_heads(3, config.require("num_attention_heads")?);
    Ok(vec![by_head.ok_or_else(|| tensors::misfit(&tensor))?])
}
