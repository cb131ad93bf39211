//! GLM-5.3-Flash in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek2, deepseek4, deepseek32, kimi_linear, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const KEY_POOLS: Names = &[
    (
        "indexer_compressor_gate",
        "self_attn.indexer.index_kpool_compress_gate",
    ),
    (
        "indexer_compressor_ape.weight",
        "self_attn.indexer.index_kpool_compress_ape",
    ),
];

pub const GLM5_NEXT: GgufFamily = GgufFamily {
    layer_names: &[
        deepseek2::MLA,
        kimi_linear::DELTA_ATTENTION,
        deepseek32::INDEXER,
        KEY_POOLS,
        deepseek4::HYPER_CONNECTIONS,
    ],
    add_to_config,
    ..GgufFamily::new("glm5-next", "glm5_next_text")
};

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    kimi_linear::add_hybrid(config, keys)?;
    config["linear_lower_bound"] = keys.nonzero("kda.gate_lower_bound")?.into();
    deepseek4::add_hyper_connections(config, keys)?;
    deepseek4::add_swiglu_limit(config, keys)?;

    shared::add_sizes(config, keys, &deepseek32::INDEXER_SIZES)?;
    config["index_kpool"] = keys.size("attention.indexer.kpool")?.into();
    config["index_kpool_always_select_tail"] = keys
        .get::<bool>("attention.indexer.kpool_select_tail")?
        .into();
    if let Some(has_indexer) = keys.flags("attention.indexer.types")? {
        config["indexer_types"] = shared::name_layers(has_indexer, ["full", "shared"]);
    }
    Ok(())
}
