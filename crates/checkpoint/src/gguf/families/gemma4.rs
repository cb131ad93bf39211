//! Gemma 4 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, gemma, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::rope;

const LAYER_NAMES: Names = &[
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.#.gate_proj"),
    ("ffn_up_exps", "experts.#.up_proj"),
    ("ffn_down_exps", "experts.#.down_proj"),
];

pub const GEMMA4: GgufFamily = GgufFamily {
    names: &[
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ],
    layer_names: &[gemma::SANDWICH_NORMS, LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("gemma4", "gemma4_text")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sliding_layers(config, keys, 1)?;
    add_heads(config, keys)?;
    rope::add_proportional(config, keys)?;
    let count = |key| keys.get::<u32>(key).map(Option::unwrap_or_default);
    config["num_kv_shared_layers"] = count("attention.shared_kv_layers")?.into();
    config["hidden_size_per_layer_input"] = count("embedding_length_per_layer_input")?.into();
    config["vocab_size_per_layer_input"] = keys.rows("per_layer_token_embd.weight").into();
    if let Some(Value::Array(sizes)) = keys.raw("feed_forward_length") {
        config["use_double_wide_mlp"] = (sizes.first() != sizes.last()).into();
        config["intermediate_size"] = sizes.first().cloned().into();
    }
    config["enable_moe_block"] = keys.has("ffn_gate_inp.weight").into();
    config["num_experts"] = config["num_local_experts"].take();
    config["top_k_experts"] = config["num_experts_per_tok"].take();
    Ok(())
}

/// GGUF's plain keys are those of full attention, and transformers' those of sliding windows.
fn add_heads(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let head_dim = keys.size("attention.key_length_swa")?;
    keys.expect("attention.value_length_swa", head_dim as f64)?;
    keys.expect("rope.dimension_count_swa", head_dim as f64)?;
    config["global_head_dim"] = config["head_dim"].take();
    config["head_dim"] = head_dim.into();

    let [sliding, full] = shared::by_layer_type(keys, "attention.head_count_kv")?;
    config["num_key_value_heads"] = sliding;
    config["num_global_key_value_heads"] = full;
    let first_full = shared::sliding_layers(keys, 1)?
        .iter()
        .position(|is_sliding| !is_sliding);
    if first_full.is_some_and(|layer| !keys.layers_with("attn_v")[layer]) {
        config["attention_k_eq_v"] = true.into();
    }
    Ok(())
}
