//! MiMo-V2-Flash and MiMo-V2.5 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;

pub const MIMO2: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("attn_qkv", "self_attn.qkv_proj"),
        ("attn_sinks.weight", "self_attn.sinks"),
    ]],
    add_to_config,
    ..GgufFamily::new("mimo2", "mimo_v2_flash")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sliding_layers(config, keys, 1)?;
    let [sliding, full] = shared::by_layer_type(keys, "attention.head_count_kv")?;
    config["num_key_value_heads"] = full;
    config["swa_num_key_value_heads"] = sliding;
    config["v_head_dim"] = keys.size("attention.value_length")?.into();
    config["attention_value_scale"] = keys.nonzero("attention.value_scale")?.unwrap_or(1.0).into();
    if keys.has("attn_qkv.weight") {
        config["attention_projection_layout"] = "fused_qkv".into();
    }
    let layers = Vec::from_iter(
        shared::sliding_layers(keys, 1)?
            .into_iter()
            .zip(keys.layers_with("attn_sinks")),
    );
    config["add_swa_attention_sink_bias"] = layers.contains(&(true, true)).into();
    config["add_full_attention_sink_bias"] = layers.contains(&(false, true)).into();
    config["swa_rope_theta"] = keys.nonzero("rope.freq_base_swa")?.into();
    shared::default_to_full_rope(config);

    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_grouped_experts(config, keys)?;
    config["norm_topk_prob"] = true.into();
    Ok(())
}
