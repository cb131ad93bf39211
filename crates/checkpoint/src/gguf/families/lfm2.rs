//! LFM2, with experts or without, and LFM3 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::rope;

const LAYER_NAMES: Names = &[
    ("attn_norm", "operator_norm"),
    ("attn_q_norm", "self_attn.q_layernorm"),
    ("attn_k_norm", "self_attn.k_layernorm"),
    ("attn_output", "self_attn.out_proj"),
    ("shortconv.in_proj", "conv.in_proj"),
    ("shortconv.conv", "conv.conv"),
    ("shortconv.out_proj", "conv.out_proj"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate", "feed_forward.w1"),
    ("ffn_up", "feed_forward.w3"),
    ("ffn_down", "feed_forward.w2"),
    ("ffn_gate_inp", "feed_forward.gate"),
    ("exp_probs_b.bias", "feed_forward.expert_bias"),
    ("ffn_gate_exps", "feed_forward.experts.#.w1"),
    ("ffn_up_exps", "feed_forward.experts.#.w3"),
    ("ffn_down_exps", "feed_forward.experts.#.w2"),
];

pub const LFM2: GgufFamily = GgufFamily {
    names: &[("token_embd_norm", "model.embedding_norm")],
    layer_names: &[LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("lfm2", "lfm2")
};

pub const LFM2_MOE: GgufFamily = GgufFamily {
    name: "lfm2moe",
    model_type: "lfm2_moe",
    add_to_config: |config, keys| {
        shared::add_experts(config, keys);
        config["use_expert_bias"] = keys.has("exp_probs_b.bias").into();
        keys.expect("expert_gating_func", shared::SIGMOID)?;
        add_to_config(config, keys)
    },
    ..LFM2
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let key = "attention.sliding_window";
    if keys.nonzero(key)?.is_some() {
        return Err(keys.invalid(key, "absent: it is not supported for this architecture"));
    }
    shared::add_recurrent_layers(config, keys, "conv")?;
    config["conv_L_cache"] = keys.size("shortconv.l_cache")?.into();
    config["norm_eps"] = config["rms_norm_eps"].clone();
    // The converter has already adjusted it.
    config["block_auto_adjust_ff_dim"] = false.into();
    Ok(())
}

const LFM3_NAMES: Names = &[
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_gate", "self_attn.gate_proj"),
    ("post_attention_norm", "post_operator_norm"),
    ("post_ffw_norm", "post_ffn_norm"),
];

pub const LFM3: GgufFamily = GgufFamily {
    names: &[("output_norm", "model.embedding_norm")],
    layer_names: &[LFM3_NAMES, LAYER_NAMES],
    add_to_config: add_lfm3,
    ..GgufFamily::new("lfm3", "lfm3")
};

fn add_lfm3(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_recurrent_layers(config, keys, "conv")?;
    for (layer, is_sliding) in shared::sliding_layers(keys, 1)?.into_iter().enumerate() {
        if is_sliding {
            config["layer_types"][layer] = "sliding_attention".into();
        }
    }
    config["conv_L_cache"] = keys.size("shortconv.l_cache")?.into();
    config["use_attention_gate"] = keys.has("attn_gate.weight").into();
    config["use_sandwich_norm"] = keys.has("post_ffw_norm.weight").into();
    rope::add_proportional(config, keys)
}
