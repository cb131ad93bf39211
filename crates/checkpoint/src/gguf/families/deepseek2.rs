//! The models with MLA in GGUF: DeepSeek-V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral 4.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::rope;

pub const MLA: Names = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.k_b_proj"),
    ("attn_v_b", "self_attn.v_b_proj"),
];

pub const DEEPSEEK2: GgufFamily = GgufFamily {
    layer_names: &[MLA],
    add_to_config,
    ..GgufFamily::new("deepseek2", "deepseek_v3")
};

pub const MISTRAL4: GgufFamily = GgufFamily {
    name: "mistral4",
    ..DEEPSEEK2
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    add_mla(config, keys)?;
    shared::add_grouped_experts(config, keys)?;
    // Only models that score by sigmoid have a correction bias, and not all of their files say so.
    let by_default = if keys.has("exp_probs_b.bias") {
        shared::SIGMOID
    } else {
        shared::SOFTMAX
    };
    if keys.nonzero("expert_gating_func")?.unwrap_or(by_default) == shared::SIGMOID {
        return Ok(());
    }
    keys.expect("expert_gating_func", shared::SOFTMAX)?;
    if keys.architecture == "mistral4" || config["norm_topk_prob"] == true {
        config["model_type"] = "mistral4".into();
    } else {
        config["model_type"] = "deepseek_v2".into();
        config["topk_method"] = "group_limited_greedy".into();
    }
    Ok(())
}

pub fn add_mla(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let is_split = keys.has("attn_k_b.weight");
    config["kv_b_proj_is_split"] = is_split.into();
    // In a file that splits `kv_b_proj`, the plain keys give the sizes of the cached vector.
    let size = |key: &str| {
        let plain = keys.size(key)?;
        if is_split {
            keys.size(&format!("{key}_mla"))
        } else {
            Ok(plain)
        }
    };
    let rope_dim = keys.count("rope.dimension_count")?;
    config["qk_rope_head_dim"] = rope_dim.into();
    config["qk_nope_head_dim"] = size("attention.key_length")?
        .saturating_sub(rope_dim)
        .into();
    config["v_head_dim"] = size("attention.value_length")?.into();
    config["kv_lora_rank"] = keys.size("attention.kv_lora_rank")?.into();
    config["q_lora_rank"] = keys
        .get::<u32>("attention.q_lora_rank")?
        .filter(|&rank| rank > 0)
        .into();
    config["partial_rotary_factor"] = Value::Null;

    // It is stored times YaRN's 0.1.
    let multiplier = keys.nonzero("rope.scaling.yarn_log_multiplier")?;
    let mscale_all_dim = multiplier.unwrap_or(0.0) * 10.0;
    let is_mistral = keys.architecture == "mistral4";
    let parameters = rope::parameters(config);
    parameters["mscale_all_dim"] = mscale_all_dim.into();
    parameters["mscale"] = if is_mistral { 1.0 } else { mscale_all_dim }.into();
    if is_mistral && multiplier.is_some() {
        // The converter leaves out the scale on queries, so this is the released model's.
        parameters["llama_4_scaling_beta"] = 0.1.into();
    }
    rope::add_query_scale(config, keys)
}
