//! Granite 4.0's hybrids in GGUF. Bamba has the same architecture there.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, add_layer_types};
use crate::gguf::config::ArchMetadata;
use crate::tensor::Tensor;

pub const FAMILY: GgufFamily = GgufFamily {
    layer_names: &[
        ("ssm_in", "mamba.in_proj"),
        ("ssm_conv1d", "mamba.conv1d"),
        ("ssm_dt.bias", "mamba.dt_bias"),
        ("ssm_a", "mamba.A_log"),
        ("ssm_d", "mamba.D"),
        ("ssm_norm", "mamba.norm"),
        ("ssm_out", "mamba.out_proj"),
        ("ffn_gate", "shared_mlp.gate_proj"),
        ("ffn_up", "shared_mlp.up_proj"),
        ("ffn_down", "shared_mlp.down_proj"),
        ("ffn_gate_shexp", "shared_mlp.gate_proj"),
        ("ffn_up_shexp", "shared_mlp.up_proj"),
        ("ffn_down_shexp", "shared_mlp.down_proj"),
        ("ffn_gate_inp", "block_sparse_moe.router.layer"),
        ("ffn_gate_exps", "block_sparse_moe.experts.#.gate_proj"),
        ("ffn_up_exps", "block_sparse_moe.experts.#.up_proj"),
        ("ffn_down_exps", "block_sparse_moe.experts.#.down_proj"),
    ],
    permutes_qk: true,
    add_to_config,
    ..GgufFamily::new("granitehybrid", "granitemoehybrid")
};

/// GGUF's keys and transformers'.
const MAMBA_SIZES: [(&str, &str); 4] = [
    ("ssm.conv_kernel", "mamba_d_conv"),
    ("ssm.state_size", "mamba_d_state"),
    ("ssm.group_count", "mamba_n_groups"),
    ("ssm.time_step_rank", "mamba_n_heads"),
];
const MULTIPLIERS: [(&str, &str); 3] = [
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata, tensors: &[Tensor]) -> Result<()> {
    add_layer_types(config, keys, "mamba")?;
    for (key, hf_key) in MAMBA_SIZES {
        config[hf_key] = keys.size(key)?.into();
    }
    for (key, hf_key) in MULTIPLIERS {
        config[hf_key] = keys.nonzero(key)?.unwrap_or(1.0).into();
    }
    config["mamba_expand"] = (keys.size("ssm.inner_size")? / keys.size("embedding_length")?).into();
    let head_dim = config["head_dim"].as_f64().unwrap_or(1.0);
    config["attention_multiplier"] = keys
        .nonzero("attention.scale")?
        .unwrap_or(head_dim.powf(-0.5))
        .into();
    // llama.cpp takes this key for a switch of RoPE.
    let has_rope = keys.get("rope.scaling.finetuned")?.unwrap_or(true);
    config["position_embedding_type"] = if has_rope { "rope" } else { "nope" }.into();

    let has = |suffix| tensors.iter().any(|tensor| tensor.name.ends_with(suffix));
    config["mamba_conv_bias"] = has("ssm_conv1d.bias").into();
    config["attention_bias"] = has("attn_q.bias").into();

    let has_experts = keys.nonzero("expert_count")?.is_some();
    if !has_experts {
        config["num_local_experts"] = 0.into();
    }
    let shared_size = if has_experts {
        "expert_shared_feed_forward_length"
    } else {
        "feed_forward_length"
    };
    config["shared_intermediate_size"] = keys.size(shared_size)?.into();
    config["shared_mlp_is_fused"] = false.into();
    Ok(())
}
