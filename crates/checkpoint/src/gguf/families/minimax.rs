//! MiniMax-M2 and MiniMax-M3 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, shared};
use crate::gguf::metadata::ArchMetadata;

pub const MINIMAX_M2: GgufFamily = GgufFamily {
    add_to_config,
    ..GgufFamily::new("minimax-m2", "minimax_m2")
};

pub const MINIMAX_M3: GgufFamily = GgufFamily {
    layer_names: &[&[
        ("indexer.q_proj", "self_attn.index_q_proj"),
        ("indexer.k_proj", "self_attn.index_k_proj"),
        ("indexer.q_norm", "self_attn.index_q_norm"),
        ("indexer.k_norm", "self_attn.index_k_norm"),
    ]],
    adds_one_to_norms: true,
    add_to_config: add_m3,
    ..GgufFamily::new("minimax-m3", "minimax_m3_vl_text")
};

const INDEXER_SIZES: [(&str, &str); 4] = [
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk_blocks"),
    ("attention.indexer.block_size", "index_block_size"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    config["intermediate_size"] = keys.size("expert_feed_forward_length")?.into();
    keys.expect("expert_gating_func", shared::SIGMOID)
}

fn add_m3(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    add_to_config(config, keys)?;
    shared::add_experts(config, keys);
    config["dense_intermediate_size"] = keys.rows("ffn_up.weight").into();
    config["shared_intermediate_size"] = shared::shared_expert_size(keys).into();
    config["routed_scaling_factor"] = keys.nonzero("expert_weights_scale")?.unwrap_or(1.0).into();
    if keys.get("expert_weights_norm")? != Some(true) {
        return Err(keys.invalid("expert_weights_norm", "true"));
    }

    shared::add_sizes(config, keys, &INDEXER_SIZES)?;
    config["index_local_blocks"] = keys.get::<u32>("attention.indexer.local_blocks")?.into();
    let is_indexed = keys.flags("attention.indexer.types")?;
    let is_indexed = is_indexed.unwrap_or_else(|| keys.layers_with("ffn_gate_inp"));
    config["layer_types"] =
        shared::name_layers(is_indexed, ["indexed_attention", "full_attention"]);
    Ok(())
}
