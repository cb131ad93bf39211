//! DeepSeek-V4 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek32, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names;
use crate::gguf::names::Names;

/// A value of `expert_gating_func`.
const SQRT_SOFTPLUS: f64 = 4.0;

pub const HYPER_CONNECTIONS: Names = &[
    ("hc_attn_fn", "hc_attn_fn"),
    ("hc_attn_base.weight", "hc_attn_base"),
    ("hc_attn_scale.weight", "hc_attn_scale"),
    ("hc_ffn_fn", "hc_ffn_fn"),
    ("hc_ffn_base.weight", "hc_ffn_base"),
    ("hc_ffn_scale.weight", "hc_ffn_scale"),
];

const LAYER_NAMES: Names = &[
    ("attn_norm", "attn_norm"),
    ("attn_sinks.weight", "attn.attn_sink"),
    ("attn_q_a", "attn.wq_a"),
    ("attn_q_a_norm", "attn.q_norm"),
    ("attn_q_b", "attn.wq_b"),
    ("attn_kv", "attn.wkv"),
    ("attn_kv_a_norm", "attn.kv_norm"),
    ("attn_output_a", "attn.wo_a"),
    ("attn_output_b", "attn.wo_b"),
    ("attn_compressor_kv", "attn.compressor.wkv"),
    ("attn_compressor_gate", "attn.compressor.wgate"),
    ("attn_compressor_ape.weight", "attn.compressor.ape"),
    ("attn_compressor_norm", "attn.compressor.norm"),
    ("indexer.attn_q_b", "attn.indexer.wq_b"),
    ("indexer.proj", "attn.indexer.weights_proj"),
    ("indexer_compressor_kv", "attn.indexer.compressor.wkv"),
    ("indexer_compressor_gate", "attn.indexer.compressor.wgate"),
    (
        "indexer_compressor_ape.weight",
        "attn.indexer.compressor.ape",
    ),
    ("indexer_compressor_norm", "attn.indexer.compressor.norm"),
    ("ffn_norm", "ffn_norm"),
    ("ffn_gate_inp", "ffn.gate"),
    ("ffn_gate_tid2eid.weight", "ffn.gate.tid2eid"),
    ("exp_probs_b.bias", "ffn.gate.bias"),
    ("ffn_gate_exps", "ffn.experts.#.w1"),
    ("ffn_up_exps", "ffn.experts.#.w3"),
    ("ffn_down_exps", "ffn.experts.#.w2"),
    ("ffn_gate_shexp", "ffn.shared_experts.w1"),
    ("ffn_up_shexp", "ffn.shared_experts.w3"),
    ("ffn_down_shexp", "ffn.shared_experts.w2"),
];

pub const DEEPSEEK4: GgufFamily = GgufFamily {
    names: &[
        ("output_hc_fn", "model.hc_head_fn"),
        ("output_hc_base.weight", "model.hc_head_base"),
        ("output_hc_scale.weight", "model.hc_head_scale"),
    ],
    layer_names: &[LAYER_NAMES, HYPER_CONNECTIONS],
    add_to_config,
    restore: |_, tensor| {
        let routes_images = names::module(&tensor.name) == "exp_probs_b_vl";
        Ok(if routes_images { vec![] } else { vec![tensor] })
    },
    ..GgufFamily::new("deepseek4", "deepseek_v4")
};

const SIZES: [(&str, &str); 4] = [
    ("rope.dimension_count", "qk_rope_head_dim"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.output_group_count", "o_groups"),
    ("attention.output_lora_rank", "o_lora_rank"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &SIZES)?;
    shared::add_sizes(config, keys, &deepseek32::INDEXER_SIZES)?;
    add_hyper_connections(config, keys)?;
    config["compress_ratios"] = keys.by_layer("attention.compress_ratios")?.into();
    config["compress_rope_theta"] = keys.nonzero("attention.compress_rope_freq_base")?.into();

    keys.expect("expert_gating_func", SQRT_SOFTPLUS)?;
    config["num_hash_layers"] = keys.get("hash_layer_count")?.unwrap_or(0u32).into();
    config["norm_topk_prob"] = keys.get("expert_weights_norm")?.unwrap_or(false).into();
    config["routed_scaling_factor"] = keys.nonzero("expert_weights_scale")?.unwrap_or(1.0).into();
    add_swiglu_limit(config, keys)
}

pub fn add_hyper_connections(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["hc_mult"] = num_streams(keys)?.into();
    config["hc_sinkhorn_iters"] = keys.size("hyper_connection.sinkhorn_iterations")?.into();
    config["hc_eps"] = keys.get::<f64>("hyper_connection.epsilon")?.into();
    Ok(())
}

pub fn num_streams(keys: &ArchMetadata) -> Result<usize> {
    let streams = keys.size("hyper_connection.count")?;
    let width = streams * keys.size("embedding_length")?;
    keys.expect("embedding_length_out", width as f64)?;
    Ok(streams)
}

/// GGUF has a limit for each layer's routed and shared experts, and transformers one for all.
pub fn add_swiglu_limit(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let key = "swiglu_clamp_exp";
    let mut limits = keys.by_layer(key)?.unwrap_or_default();
    limits.extend(keys.by_layer("swiglu_clamp_shexp")?.unwrap_or_default());
    limits.dedup();
    let [limit] = &limits[..] else {
        return Err(keys.invalid(key, "one limit for all layers and the shared experts"));
    };
    config["swiglu_limit"] = limit.clone();
    Ok(())
}
