//! Qwen3.5 and Qwen3-Next in GGUF, which has the projections of both as Qwen3.5 does.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, qwen, shared};
use crate::Config;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::{names, tensors};
use crate::tensor::Tensor;

pub const LINEAR_ATTENTION: Names = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

pub const QWEN3_5: GgufFamily = GgufFamily {
    layer_names: &[LINEAR_ATTENTION, qwen::SHARED_EXPERT],
    adds_one_to_norms: true,
    add_to_config,
    restore,
    ..GgufFamily::new("qwen35", "qwen3_5_text")
};

pub const QWEN3_5_MOE: GgufFamily = GgufFamily {
    name: "qwen35moe",
    model_type: "qwen3_5_moe_text",
    ..QWEN3_5
};

pub const QWEN3_NEXT: GgufFamily = GgufFamily {
    name: "qwen3next",
    restore: restore_next,
    ..QWEN3_5_MOE
};

const SIZES: [(&str, &str); 4] = [
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

pub fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &SIZES)?;
    let value_heads = keys.size("ssm.time_step_rank")?;
    if !value_heads.is_multiple_of(keys.size("ssm.group_count")?) {
        return Err(keys.invalid("ssm.time_step_rank", "a multiple of ssm.group_count"));
    }
    config["linear_value_head_dim"] = (keys.size("ssm.inner_size")? / value_heads).into();
    config["full_attention_interval"] = keys.get("full_attention_interval")?.unwrap_or(4u32).into();
    if let Some(is_linear) = keys.flags("attention.recurrent_layers")? {
        config["layer_types"] =
            shared::name_layers(is_linear, ["linear_attention", "full_attention"]);
    }
    shared::default_to_full_rope(config);
    if keys.has("ffn_gate_inp.weight") {
        shared::add_experts(config, keys);
        config["shared_expert_intermediate_size"] = shared::shared_expert_size(keys).into();
    }
    shared::expect_text_rope(keys)
}

struct Heads {
    key: usize,
    values_per_key: usize,
    /// The rows of the queries and keys, which come before the values.
    qk_rows: usize,
    value_rows: usize,
}

impl Heads {
    fn read(config: &Config) -> Result<Self> {
        let key: usize = config.require("linear_num_key_heads")?;
        let value: usize = config.require("linear_num_value_heads")?;
        Ok(Self {
            key,
            values_per_key: value / key,
            qk_rows: (2 * key).saturating_mul(config.require("linear_key_head_dim")?),
            value_rows: value.saturating_mul(config.require("linear_value_head_dim")?),
        })
    }

    /// GGUF has the first value head of every key head, then the second of each, and so on.
    fn group_values(&self, tensor: Tensor) -> Result<Tensor> {
        let regroup = |values: &Tensor| values.transpose_row_heads(self.values_per_key, self.key);
        let after_keys = || {
            let values = regroup(&tensor.row_range(self.qk_rows..tensor.shape[0])?)?;
            Some(tensor.row_range(0..self.qk_rows)?.followed_by(values))
        };
        let grouped = match names::module(&tensor.name) {
            "attn_qkv" | "ssm_conv1d" => after_keys(),
            "attn_gate" | "ssm_beta" | "ssm_alpha" | "ssm_dt" | "ssm_a" => regroup(&tensor),
            "ssm_out" => {
                return tensors::transpose_input_heads(tensor, self.values_per_key, self.key);
            }
            _ => return Ok(tensor),
        };
        grouped.ok_or_else(|| tensors::misfit(&tensor))
    }

    /// The projections in a tensor that has `sizes` rows of them for each key head in turn.
    fn ungroup<const N: usize>(&self, tensor: &Tensor, sizes: [usize; N]) -> Result<[Tensor; N]> {
        let mut start = 0;
        let parts = sizes.into_iter().map_while(|size| {
            start += size;
            tensor.rows_of_groups(self.key, start - size..start)
        });
        let parts = <[Tensor; N]>::try_from(Vec::from_iter(parts)).ok();
        parts
            .filter(|_| start * self.key == tensor.shape[0])
            .ok_or_else(|| tensors::misfit(tensor))
    }
}

/// Whether the tensor's layer has linear attention. `attn_qkv` may be in either kind.
fn is_linear(config: &Config, tensor: &Tensor) -> Result<bool> {
    let layer = names::split_layer(&tensor.name).map_or(0, |(layer, _)| layer);
    if let Some(types) = config.raw("layer_types") {
        return Ok(types[layer] == "linear_attention");
    }
    let interval: usize = config.or("full_attention_interval", 4)?;
    Ok(layer % interval != interval - 1)
}

pub fn restore(config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    let heads = Heads::read(config)?;
    let qkv_rows = heads.qk_rows.saturating_add(heads.value_rows);
    let parts = match names::module(&tensor.name) {
        "attn_qkv" if !is_linear(config, &tensor)? => tensors::split_qkv(config, &tensor)?,
        "attn_qkv_gate" => tensors::split_rows(&tensor, &[("attn_qkv", qkv_rows)], "attn_gate")?,
        "ssm_beta_alpha" => {
            tensors::split_rows(&tensor, &[("ssm_beta", tensor.shape[0] / 2)], "ssm_alpha")?
        }
        _ => vec![tensor],
    };
    if heads.values_per_key == 1 {
        return Ok(parts);
    }
    parts
        .into_iter()
        .map(|part| heads.group_values(part))
        .collect()
}

/// Qwen3-Next keeps its order of heads. `ssm_ba` has each key head's rows together, as has `ssm_in`
/// in older files.
fn restore_next(config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    let heads = Heads::read(config)?;
    match names::module(&tensor.name) {
        "attn_qkv" if !is_linear(config, &tensor)? => tensors::split_qkv(config, &tensor),
        "ssm_ba" => {
            let [beta, alpha] = heads.ungroup(&tensor, [heads.values_per_key; 2])?;
            Ok(vec![
                tensors::view_as(&tensor, "ssm_beta", Some(beta))?,
                tensors::view_as(&tensor, "ssm_alpha", Some(alpha))?,
            ])
        }
        "ssm_in" => {
            let key = heads.qk_rows / 2 / heads.key;
            let value = heads.value_rows / heads.key;
            let [q, k, v, z] = heads.ungroup(&tensor, [key, key, value, value])?;
            let qkv = Tensor::concatenate(vec![q, k, v]);
            Ok(vec![
                tensors::view_as(&tensor, "attn_qkv", Some(qkv))?,
                tensors::view_as(&tensor, "attn_gate", Some(z))?,
            ])
        }
        _ => Ok(vec![tensor]),
    }
}
