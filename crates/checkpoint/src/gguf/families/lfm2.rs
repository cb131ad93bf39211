//! LFM2 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, add_layer_types};
use crate::gguf::config::ArchMetadata;
use crate::tensor::Tensor;

pub const FAMILY: GgufFamily = GgufFamily {
    layer_names: &[
        ("attn_norm", "operator_norm"),
        ("attn_q_norm", "self_attn.q_layernorm"),
        ("attn_k_norm", "self_attn.k_layernorm"),
        ("attn_output", "self_attn.out_proj"),
        ("shortconv.in_proj", "conv.in_proj"),
        ("shortconv.conv", "conv.conv"),
        ("shortconv.out_proj", "conv.out_proj"),
        ("ffn_norm", "ffn_norm"),
        ("ffn_gate", "feed_forward.w1"),
        ("ffn_up", "feed_forward.w3"),
        ("ffn_down", "feed_forward.w2"),
    ],
    final_norm: ("token_embd_norm", "embedding_norm"),
    add_to_config,
    ..GgufFamily::new("lfm2", "lfm2")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata, _: &[Tensor]) -> Result<()> {
    for key in ["attention.sliding_window", "decision.block_count"] {
        if keys.nonzero(key)?.is_some() {
            return Err(keys.invalid(key, "absent: it is not supported for this architecture"));
        }
    }
    add_layer_types(config, keys, "conv")?;
    config["conv_L_cache"] = keys.size("shortconv.l_cache")?.into();
    config["norm_eps"] = config["rms_norm_eps"].clone();
    // The converter has already adjusted it.
    config["block_auto_adjust_ff_dim"] = false.into();
    Ok(())
}
