//! Falcon Mamba and Mamba2 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

/// What the converter writes, since the configs name no length.
const ANY_CONTEXT: usize = 1 << 20;

const MIXER: Names = &[
    ("attn_norm", "norm"),
    ("ssm_in", "mixer.in_proj"),
    ("ssm_conv1d", "mixer.conv1d"),
    ("ssm_a", "mixer.A_log"),
    ("ssm_d", "mixer.D"),
    ("ssm_out", "mixer.out_proj"),
];

pub const MAMBA: GgufFamily = GgufFamily {
    names: &[
        ("token_embd", "backbone.embeddings"),
        ("output_norm", "backbone.norm_f"),
    ],
    layers: "backbone.layers",
    layer_names: &[
        MIXER,
        &[("ssm_x", "mixer.x_proj"), ("ssm_dt", "mixer.dt_proj")],
    ],
    add_to_config: add_falcon_mamba,
    ..GgufFamily::new("mamba", "falcon_mamba")
};

pub const MAMBA2: GgufFamily = GgufFamily {
    name: "mamba2",
    model_type: "mamba2",
    layer_names: &[
        MIXER,
        &[("ssm_dt.bias", "mixer.dt_bias"), ("ssm_norm", "mixer.norm")],
    ],
    add_to_config: add_mamba2,
    ..MAMBA
};

fn add_falcon_mamba(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let key = "ssm.dt_b_c_rms";
    if keys.get(key)? != Some(true) {
        return Err(keys.invalid(key, "true: only Falcon Mamba is supported, and not Mamba"));
    }
    let sizes = [
        ("ssm.inner_size", "intermediate_size"),
        ("ssm.time_step_rank", "time_step_rank"),
    ];
    shared::add_sizes(config, keys, &sizes)?;
    add_mixer(config, keys)
}

fn add_mamba2(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let num_heads = keys.size("ssm.time_step_rank")?;
    config["num_heads"] = num_heads.into();
    config["head_dim"] = (keys.size("ssm.inner_size")? / num_heads).into();
    config["n_groups"] = keys.size("ssm.group_count")?.into();
    add_mixer(config, keys)
}

fn add_mixer(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["layer_norm_epsilon"] = config["rms_norm_eps"].take();
    config["use_bias"] = keys.has("ssm_in.bias").into();
    config["use_conv_bias"] = keys.has("ssm_conv1d.bias").into();
    if config["max_position_embeddings"] == ANY_CONTEXT {
        config["max_position_embeddings"] = Value::Null;
    }
    let sizes = [
        ("ssm.conv_kernel", "conv_kernel"),
        ("ssm.state_size", "state_size"),
    ];
    shared::add_sizes(config, keys, &sizes)
}
