//! Nemotron-H and Nemotron 3 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const LAYER_NAMES: Names = &[
    ("attn_norm", "norm"),
    ("attn_q", "mixer.q_proj"),
    ("attn_k", "mixer.k_proj"),
    ("attn_v", "mixer.v_proj"),
    ("attn_output", "mixer.o_proj"),
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_dt.bias", "mixer.dt_bias"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_norm", "mixer.norm"),
    ("ssm_out", "mixer.out_proj"),
    ("ffn_up", "mixer.up_proj"),
    ("ffn_down", "mixer.down_proj"),
    ("ffn_gate_inp", "mixer.gate"),
    ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
    ("ffn_up_exps", "mixer.experts.#.up_proj"),
    ("ffn_down_exps", "mixer.experts.#.down_proj"),
    ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
    ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
    ("ffn_latent_down", "mixer.fc1_latent_proj"),
    ("ffn_latent_up", "mixer.fc2_latent_proj"),
];

pub const NEMOTRON_H: GgufFamily = GgufFamily {
    names: &[
        ("token_embd", "backbone.embeddings"),
        ("output_norm", "backbone.norm_f"),
    ],
    layers: "backbone.layers",
    layer_names: &[LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("nemotron_h", "nemotron_h")
};

pub const NEMOTRON_H_MOE: GgufFamily = GgufFamily {
    name: "nemotron_h_moe",
    ..NEMOTRON_H
};

const SIZES: [(&str, &str); 4] = [
    ("ssm.conv_kernel", "conv_kernel"),
    ("ssm.state_size", "ssm_state_size"),
    ("ssm.group_count", "n_groups"),
    ("ssm.time_step_rank", "mamba_num_heads"),
];

/// A module that only one type of layer has, and that type.
const MIXERS: [(&str, &str); 3] = [
    ("ssm_in", "mamba"),
    ("attn_output", "attention"),
    ("ffn_gate_inp", "moe"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let mut types = vec!["mlp"; keys.num_layers];
    for (module, mixer) in MIXERS {
        for (layer_type, has_module) in types.iter_mut().zip(keys.layers_with(module)) {
            if has_module {
                *layer_type = mixer;
            }
        }
    }
    config["layers_block_type"] = types.into();
    shared::add_sizes(config, keys, &SIZES)?;
    config["mamba_head_dim"] =
        (keys.size("ssm.inner_size")? / keys.size("ssm.time_step_rank")?).into();
    config["use_conv_bias"] = keys.has("ssm_conv1d.bias").into();
    let epsilon = config.get("rms_norm_eps").or(config.get("layer_norm_eps"));
    config["layer_norm_epsilon"] = epsilon.cloned().into();
    config["intermediate_size"] = keys.rows("ffn_up.weight").into();

    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_grouped_experts(config, keys)?;
    config["moe_shared_expert_intermediate_size"] = shared::shared_expert_size(keys).into();
    config["moe_latent_size"] = keys
        .get::<u32>("moe_latent_size")?
        .filter(|&size| size > 0)
        .into();
    Ok(())
}
