//! Granite 3 and 4 in GGUF. Bamba has the hybrids' architecture there.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const EXPERTS: Names = &[
    ("ffn_gate_inp", "block_sparse_moe.router.layer"),
    ("ffn_gate_exps", "block_sparse_moe.experts.#.gate_proj"),
    ("ffn_up_exps", "block_sparse_moe.experts.#.up_proj"),
    ("ffn_down_exps", "block_sparse_moe.experts.#.down_proj"),
];

pub const MAMBA: Names = &[
    ("ssm_in", "mamba.in_proj"),
    ("ssm_conv1d", "mamba.conv1d"),
    ("ssm_dt.bias", "mamba.dt_bias"),
    ("ssm_a", "mamba.A_log"),
    ("ssm_d", "mamba.D"),
    ("ssm_norm", "mamba.norm"),
    ("ssm_out", "mamba.out_proj"),
];

const SHARED_MLP: Names = &[
    ("ffn_gate", "shared_mlp.gate_proj"),
    ("ffn_up", "shared_mlp.up_proj"),
    ("ffn_down", "shared_mlp.down_proj"),
    ("ffn_gate_shexp", "shared_mlp.gate_proj"),
    ("ffn_up_shexp", "shared_mlp.up_proj"),
    ("ffn_down_shexp", "shared_mlp.down_proj"),
];

pub const GRANITE: GgufFamily = GgufFamily {
    layer_names: &[EXPERTS],
    permutes_qk: true,
    add_to_config,
    ..GgufFamily::new("granite", "granite")
};

pub const GRANITE_MOE: GgufFamily = GgufFamily {
    name: "granitemoe",
    ..GRANITE
};

pub const GRANITE_HYBRID: GgufFamily = GgufFamily {
    layer_names: &[EXPERTS, MAMBA, SHARED_MLP],
    permutes_qk: true,
    add_to_config: add_hybrid,
    ..GgufFamily::new("granitehybrid", "granitemoehybrid")
};

pub const MAMBA_SIZES: [(&str, &str); 4] = [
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
/// llama.cpp takes this key for a switch of RoPE.
const HAS_ROPE: &str = "rope.scaling.finetuned";

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    if keys.get(HAS_ROPE)? == Some(false) {
        return Err(keys.invalid(HAS_ROPE, "true: only the hybrids can go without RoPE"));
    }
    if keys.nonzero("expert_count")?.is_some() {
        config["model_type"] = "granitemoe".into();
    } else {
        // Granite 4 gives the size of the experts that it does not have.
        config["intermediate_size"] = keys.rows("ffn_up.weight").into();
    }
    add_multipliers(config, keys)
}

fn add_multipliers(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    for (key, hf_key) in MULTIPLIERS {
        config[hf_key] = keys.nonzero(key)?.unwrap_or(1.0).into();
    }
    let head_dim = config["head_dim"].as_f64().unwrap_or(1.0);
    config["attention_multiplier"] = keys
        .nonzero("attention.scale")?
        .unwrap_or(head_dim.powf(-0.5))
        .into();
    Ok(())
}

fn add_hybrid(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_recurrent_layers(config, keys, "mamba")?;
    shared::add_sizes(config, keys, &MAMBA_SIZES)?;
    add_multipliers(config, keys)?;
    config["mamba_expand"] = (keys.size("ssm.inner_size")? / keys.size("embedding_length")?).into();
    config["mamba_conv_bias"] = keys.has("ssm_conv1d.bias").into();
    let has_rope = keys.get(HAS_ROPE)?.unwrap_or(true);
    config["position_embedding_type"] = if has_rope { "rope" } else { "nope" }.into();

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
