//! Groups of keys that several architectures have.

use ops::Result;
use serde_json::{Value, json};

use crate::gguf::metadata::ArchMetadata;

/// The values of `expert_gating_func`.
pub const SOFTMAX: f64 = 1.0;
pub const SIGMOID: f64 = 2.0;

/// Copies sizes that must be there, from GGUF's keys to transformers'.
pub fn add_sizes(config: &mut Value, keys: &ArchMetadata, sizes: &[(&str, &str)]) -> Result<()> {
    for &(key, hf_key) in sizes {
        config[hf_key] = keys.size(key)?.into();
    }
    Ok(())
}

/// The first name for each layer whose flag is on, and the second for the others.
pub fn name_layers(flags: Vec<bool>, [on, off]: [&str; 2]) -> Value {
    let name = |flag| if flag { on } else { off };
    flags.into_iter().map(name).collect()
}

/// The pattern is a flag for each layer, or a period whose last layer has full attention.
pub fn sliding_layers(keys: &ArchMetadata, default_period: u32) -> Result<Vec<bool>> {
    let key = "attention.sliding_window_pattern";
    if keys.raw(key).is_some_and(Value::is_array) {
        return Ok(keys.flags(key)?.unwrap_or_default());
    }
    let period = keys.get(key)?.unwrap_or(default_period) as usize;
    Ok((1..=keys.num_layers)
        .map(|depth| period == 0 || depth % period != 0)
        .collect())
}

pub fn add_sliding_layers(
    config: &mut Value,
    keys: &ArchMetadata,
    default_period: u32,
) -> Result<()> {
    set_sliding_layers(config, sliding_layers(keys, default_period)?);
    Ok(())
}

/// For a family in which every fourth layer from the first has full attention, by default.
pub fn add_sliding_layers_after_full(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let by_default = || (0..keys.num_layers).map(|layer| layer % 4 != 0).collect();
    let is_sliding = keys.flags("attention.sliding_window_pattern")?;
    set_sliding_layers(config, is_sliding.unwrap_or_else(by_default));
    Ok(())
}

/// A key's value in the layers with a sliding window, and in those without.
pub fn by_layer_type(keys: &ArchMetadata, key: &str) -> Result<[Value; 2]> {
    let is_sliding = sliding_layers(keys, 1)?;
    Ok([true, false].map(|wanted| {
        let layer = is_sliding.iter().position(|&flag| flag == wanted);
        match keys.raw(key) {
            Some(Value::Array(values)) => values.get(layer.unwrap_or(0)).cloned().into(),
            value => value.cloned().into(),
        }
    }))
}

fn set_sliding_layers(config: &mut Value, is_sliding: Vec<bool>) {
    config["layer_types"] = name_layers(is_sliding, ["sliding_attention", "full_attention"]);
    // In GGUF an absent window means none, not transformers' default.
    config["sliding_window"] = config["sliding_window"].take();
}

/// A hybrid model gives each layer's KV heads, and 0 for a recurrent layer.
pub fn add_recurrent_layers(
    config: &mut Value,
    keys: &ArchMetadata,
    recurrent: &str,
) -> Result<()> {
    let key = "attention.head_count_kv";
    let invalid = || keys.invalid(key, "a count for each layer, the same for all that attend");
    let mut counts: Vec<u32> = keys.get(key)?.ok_or_else(invalid)?;
    // It may go on into the MTP layers.
    counts.truncate(keys.num_layers);
    let kv_heads = counts.iter().copied().max().unwrap_or(0);
    if counts.len() != keys.num_layers
        || counts.iter().any(|&count| count != 0 && count != kv_heads)
    {
        return Err(invalid());
    }
    let is_recurrent = counts.iter().map(|&count| count == 0).collect();
    config["layer_types"] = name_layers(is_recurrent, [recurrent, "full_attention"]);
    config["num_key_value_heads"] = json!(kv_heads.max(1));
    Ok(())
}

/// The experts' size, and which layers have them. Older files say neither in their keys.
pub fn add_experts(config: &mut Value, keys: &ArchMetadata) {
    config["mlp_layer_types"] = name_layers(keys.layers_with("ffn_gate_inp"), ["sparse", "dense"]);
    if config.get("moe_intermediate_size").is_none() {
        config["moe_intermediate_size"] = keys.rows("ffn_up_exps.weight").into();
    }
}

pub fn shared_expert_size(keys: &ArchMetadata) -> usize {
    keys.rows("ffn_up_shexp.weight").unwrap_or(0)
}

/// transformers counts the shared MLP in experts of the size under `size_key`.
pub fn num_shared_experts(config: &Value, keys: &ArchMetadata, size_key: &str) -> Value {
    let size = config[size_key].as_u64().unwrap_or(0);
    let count = (shared_expert_size(keys) as u64).checked_div(size);
    count.unwrap_or(0).into()
}

/// The experts and routing of DeepSeek-V3, apart from its scoring function.
pub fn add_grouped_experts(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    add_experts(config, keys);
    config["n_shared_experts"] = num_shared_experts(config, keys, "moe_intermediate_size");
    config["norm_topk_prob"] = keys.get("expert_weights_norm")?.unwrap_or(false).into();
    config["routed_scaling_factor"] = keys.nonzero("expert_weights_scale")?.unwrap_or(1.0).into();
    let num_groups = keys.get("expert_group_count")?.unwrap_or(1u32).max(1);
    config["n_group"] = num_groups.into();
    config["topk_group"] = match num_groups {
        1 => 1,
        _ => keys.size("expert_group_used_count")?,
    }
    .into();
    Ok(())
}

/// On text, M-RoPE is RoPE, unless some pairs are on a fourth axis, whose position stays 0.
pub fn expect_text_rope(keys: &ArchMetadata) -> Result<()> {
    let key = "rope.dimension_sections";
    let sections = keys.get::<Vec<u32>>(key)?.unwrap_or_default();
    if sections.iter().skip(3).any(|&pairs| pairs != 0) {
        return Err(keys.invalid(key, "for time, height and width only"));
    }
    Ok(())
}

/// For a family in which transformers rotates only part of a head by default. GGUF rotates all.
pub fn default_to_full_rope(config: &mut Value) {
    if config.get("partial_rotary_factor").is_none() {
        config["partial_rotary_factor"] = 1.0.into();
    }
}
