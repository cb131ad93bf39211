//! Kimi Linear in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek2, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

pub const DELTA_ATTENTION: Names = &[
    ("ssm_conv1d_q", "self_attn.q_conv1d"),
    ("ssm_conv1d_k", "self_attn.k_conv1d"),
    ("ssm_conv1d_v", "self_attn.v_conv1d"),
    ("ssm_a", "self_attn.A_log"),
    ("ssm_dt.bias", "self_attn.dt_bias"),
    ("ssm_beta", "self_attn.b_proj"),
    ("ssm_f_a", "self_attn.f_a_proj"),
    ("ssm_f_b", "self_attn.f_b_proj"),
    ("ssm_g_a", "self_attn.g_a_proj"),
    ("ssm_g_b", "self_attn.g_b_proj"),
    ("ssm_norm", "self_attn.o_norm"),
];

pub const KIMI_LINEAR: GgufFamily = GgufFamily {
    layer_names: &[deepseek2::MLA, DELTA_ATTENTION],
    add_to_config,
    ..GgufFamily::new("kimi-linear", "kimi_linear")
};

const SIZES: [(&str, &str); 3] = [
    ("attention.head_count", "linear_num_heads"),
    ("kda.head_dim", "linear_head_dim"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    add_hybrid(config, keys)?;
    config["norm_topk_prob"] = true.into();
    Ok(())
}

/// Delta attention in some layers and MLA in the others, with DeepSeek-V3's experts.
pub fn add_hybrid(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &SIZES)?;
    shared::add_recurrent_layers(config, keys, "linear_attention")?;
    deepseek2::add_mla(config, keys)?;
    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_grouped_experts(config, keys)
}
