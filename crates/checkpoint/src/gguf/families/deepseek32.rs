//! DeepSeek-V3.2 and GLM-5 in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek2, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

pub const INDEXER: Names = &[
    ("indexer.attn_q_b", "self_attn.indexer.wq_b"),
    ("indexer.attn_k", "self_attn.indexer.wk"),
    ("indexer.k_norm", "self_attn.indexer.k_norm"),
    ("indexer.proj", "self_attn.indexer.weights_proj"),
];

pub const DEEPSEEK32: GgufFamily = GgufFamily {
    layer_names: &[deepseek2::MLA, INDEXER],
    add_to_config,
    ..GgufFamily::new("deepseek32", "deepseek_v32")
};

pub const GLM_DSA: GgufFamily = GgufFamily {
    name: "glm-dsa",
    model_type: "glm_moe_dsa",
    add_to_config: add_glm,
    ..DEEPSEEK32
};

pub const INDEXER_SIZES: [(&str, &str); 3] = [
    ("attention.indexer.head_count", "index_n_heads"),
    ("attention.indexer.key_length", "index_head_dim"),
    ("attention.indexer.top_k", "index_topk"),
];
/// GLM-5.2 shares its indexers. If its keys do not say so, llama.cpp knows it by this context.
const CONTEXT_OF_GLM_5_2: usize = 1 << 20;

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &INDEXER_SIZES)?;
    deepseek2::add_mla(config, keys)?;
    keys.expect("expert_gating_func", shared::SIGMOID)?;
    shared::add_grouped_experts(config, keys)
}

fn add_glm(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    if let Some(has_indexer) = keys.flags("attention.indexer.types")? {
        config["indexer_types"] = shared::name_layers(has_indexer, ["full", "shared"]);
    } else if keys.size("context_length")? >= CONTEXT_OF_GLM_5_2 {
        config["index_topk_freq"] = 4.into();
        config["index_skip_topk_offset"] = 3.into();
    }
    add_to_config(config, keys)
}
