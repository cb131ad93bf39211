//! Jamba in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const LAYER_NAMES: Names = &[
    ("ssm_in", "mamba.in_proj"),
    ("ssm_conv1d", "mamba.conv1d"),
    ("ssm_x", "mamba.x_proj"),
    ("ssm_dt", "mamba.dt_proj"),
    ("ssm_dt_norm", "mamba.dt_layernorm"),
    ("ssm_b_norm", "mamba.b_layernorm"),
    ("ssm_c_norm", "mamba.c_layernorm"),
    ("ssm_a", "mamba.A_log"),
    ("ssm_d", "mamba.D"),
    ("ssm_out", "mamba.out_proj"),
    ("ffn_norm", "pre_ff_layernorm"),
    ("ffn_gate", "feed_forward.gate_proj"),
    ("ffn_up", "feed_forward.up_proj"),
    ("ffn_down", "feed_forward.down_proj"),
    ("ffn_gate_inp", "feed_forward.router"),
    ("ffn_gate_exps", "feed_forward.experts.#.gate_proj"),
    ("ffn_up_exps", "feed_forward.experts.#.up_proj"),
    ("ffn_down_exps", "feed_forward.experts.#.down_proj"),
];

pub const JAMBA: GgufFamily = GgufFamily {
    names: &[("output_norm", "model.final_layernorm")],
    layer_names: &[LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("jamba", "jamba")
};

const SIZES: [(&str, &str); 3] = [
    ("ssm.conv_kernel", "mamba_d_conv"),
    ("ssm.state_size", "mamba_d_state"),
    ("ssm.time_step_rank", "mamba_dt_rank"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &SIZES)?;
    config["mamba_expand"] = (keys.size("ssm.inner_size")? / keys.size("embedding_length")?).into();
    config["mamba_conv_bias"] = keys.has("ssm_conv1d.bias").into();
    config["mamba_proj_bias"] = keys.has("ssm_in.bias").into();
    add_period(config, "attn", &keys.layers_with("attn_output"));
    add_period(config, "expert", &keys.layers_with("ffn_gate_inp"));
    config["num_experts"] = config["num_local_experts"].take();
    if !keys.has("ffn_gate_inp.weight") {
        config["num_experts"] = 1.into();
    }
    Ok(())
}

/// If the later layers break the pattern, their tensors do not load.
fn add_period(config: &mut Value, name: &str, is_chosen: &[bool]) {
    let num_layers = is_chosen.len();
    let mut chosen = (0..num_layers).filter(|&layer| is_chosen[layer]);
    let offset = chosen.next().unwrap_or(num_layers);
    let period = chosen.next().map_or(num_layers, |second| second - offset);
    config[format!("{name}_layer_offset")] = offset.into();
    config[format!("{name}_layer_period")] = period.into();
}
