//! Falcon in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, bloom};
use crate::Config;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::{names, tensors};
use crate::tensor::Tensor;

/// Each gets views of its own.
const MAX_KV_HEADS: usize = 128;

const TWO_NORMS: Names = &[("attn_norm_2", "ln_attn"), ("ffn_norm", "ln_mlp")];

pub const FALCON: GgufFamily = GgufFamily {
    layer_names: &[bloom::LAYER_NAMES, TWO_NORMS],
    add_to_config,
    restore,
    name: "falcon",
    model_type: "falcon",
    ..bloom::BLOOM
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["layer_norm_epsilon"] = config["layer_norm_eps"].take();
    // With one KV head and one norm, it is the old architecture.
    config["new_decoder_architecture"] = true.into();
    config["num_kv_heads"] = config["num_key_value_heads"].take();
    let num_norms = if keys.has("attn_norm_2.weight") { 2 } else { 1 };
    config["num_ln_in_parallel_attn"] = num_norms.into();
    // The converter assumes four times the hidden size.
    config["ffn_hidden_size"] = keys.rows("ffn_up.weight").into();
    Ok(())
}

fn restore(config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    let restored = match names::module(&tensor.name) {
        // Beside a second norm, it is the MLP's.
        "attn_norm" if config.get("num_ln_in_parallel_attn")? == Some(2u32) => {
            tensors::view_as(&tensor, "ffn_norm", Some(tensor.clone()))?
        }
        "attn_qkv" => {
            let heads = config.require("num_attention_heads")?;
            let grouped = by_kv_head(&tensor, heads, config.or("num_kv_heads", 1)?);
            grouped.ok_or_else(|| tensors::misfit(&tensor))?
        }
        _ => tensor,
    };
    Ok(vec![restored])
}

/// GGUF has all queries, then all keys and then all values. transformers has each KV head's
/// queries, key and value together.
fn by_kv_head(qkv: &Tensor, heads: usize, kv_heads: usize) -> Option<Tensor> {
    let all_heads = heads + 2 * kv_heads;
    if kv_heads > MAX_KV_HEADS
        || !heads.is_multiple_of(kv_heads)
        || !qkv.shape[0].is_multiple_of(all_heads)
    {
        return None;
    }
    let head_dim = qkv.shape[0] / all_heads;
    let group = heads / kv_heads;
    let mut parts = Vec::new();
    for kv in 0..kv_heads {
        for (first, count) in [
            (kv * group, group),
            (heads + kv, 1),
            (heads + kv_heads + kv, 1),
        ] {
            parts.push(qkv.row_range(first * head_dim..(first + count) * head_dim)?);
        }
    }
    Some(Tensor::concatenate(parts))
}
