//! Qwen3.8-Flash-Next in GGUF.

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, deepseek4, qwen, qwen3_5, shared};
use crate::Config;
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;
use crate::gguf::{names, tensors};
use crate::tensor::{StoredAs, Tensor};

const NGRAM_TABLE: &str = "per_layer_token_embd.weight";

const NAMES: Names = &[
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    (
        "output_hc_down",
        "model.hyper_connection_mixer.input_mix_weight_down",
    ),
    (
        "output_hc_up",
        "model.hyper_connection_mixer.input_mix_weight_up",
    ),
];

const LAYER_NAMES: Names = &[
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    (
        "hc_attn_down",
        "attn_hyper_connection.input_mix_weight_down",
    ),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    (
        "hc_attn_inject",
        "attn_hyper_connection.block_inject_weight",
    ),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("indexer.q_proj", "self_attn.indexer.index_q_proj"),
    ("indexer.k_proj", "self_attn.indexer.index_k_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    (
        "per_layer_token_embd",
        "ple.ple_embedding.ngram_embedding.shard_0",
    ),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_conv1d", "ple.conv1d"),
];

pub const QWEN4_EXP: GgufFamily = GgufFamily {
    names: NAMES,
    layer_names: &[LAYER_NAMES, qwen3_5::LINEAR_ATTENTION, qwen::SHARED_EXPERT],
    adds_one_to_norms: true,
    add_to_config,
    restore,
    ..GgufFamily::new("qwen4exp", "qwen4_exp_text")
};

const SIZES: [(&str, &str); 4] = [
    ("hyper_connection.low_rank", "hc_lowrank"),
    ("attention.indexer.head_count", "indexer_n_heads"),
    ("attention.indexer.key_length", "indexer_head_dim"),
    ("attention.indexer.top_k", "indexer_budget"),
];

const NGRAM_SIZES: [(&str, &str); 3] = [
    ("ple.ngram_size", "ngram_size"),
    ("ple.heads_per_ngram", "heads_per_ngram"),
    ("ple.conv_kernel", "ple_conv_kernel_size"),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    qwen3_5::add_to_config(config, keys)?;
    shared::add_sizes(config, keys, &SIZES)?;
    config["output_gate_type"] = "sigmoid".into();
    config["hc_count"] = deepseek4::num_streams(keys)?.into();
    config["index_qk_proj_is_split"] = true.into();

    let key = "attention.compress_ratios";
    let ratios = keys.by_layer(key)?.unwrap_or_default();
    let by_layer = ratios.into_iter().zip(keys.layers_with("attn_output"));
    let mut ratios =
        Vec::from_iter(by_layer.filter_map(|(ratio, attends)| attends.then_some(ratio)));
    ratios.dedup();
    let [ratio] = &ratios[..] else {
        return Err(keys.invalid(key, "the same for all layers that attend"));
    };
    config["indexer_compress_ratio"] = ratio.clone();
    add_ngrams(config, keys)
}

fn add_ngrams(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    let key = "ple.layers";
    let layer = match keys.get::<Vec<u32>>(key)?.unwrap_or_default()[..] {
        [] => return Ok(()),
        [layer] => layer,
        _ => return Err(keys.invalid(key, "one layer")),
    };
    config["ple_layer_ids"] = (u64::from(layer) + 1).into();
    shared::add_sizes(config, keys, &NGRAM_SIZES)?;
    config["eos_token_id"] = keys.get::<u32>("ple.eos_token_id")?.into();
    config["layer_multipliers"] = keys.raw("ple.layer_multipliers").cloned().into();
    // This one is for images.
    keys.raw("ple.image_token_id");

    let sizes: Vec<u32> = keys.get("ple.head_vocab_sizes")?.unwrap_or_default();
    let offsets = sizes.iter().scan(0, |end, &size| {
        Some(std::mem::replace(end, *end + u64::from(size)))
    });
    let key = "ple.head_offsets";
    if keys.raw(key) != Some(&offsets.collect()) {
        return Err(keys.invalid(key, "the running sums of ple.head_vocab_sizes"));
    }
    config["ple_embed_dim"] = (sizes.len() * keys.size("embedding_length_per_layer_input")?).into();
    config["ngram_vocab_size_base"] = sizes.first().copied().into();
    config["ngram_heads_vocab_sizes"] = sizes.into();
    // The converter joins the table's shards, with their padding.
    config["split_ngram_parts"] = 1.into();
    config["make_ngram_vocab_size_divisible_by"] = keys.rows(NGRAM_TABLE).into();
    Ok(())
}

fn restore(config: &Config, mut tensor: Tensor) -> Result<Vec<Tensor>> {
    if tensor.name == NGRAM_TABLE {
        let layer = config.require::<usize>("ple_layer_ids")? - 1;
        tensor.name = format!("blk.{layer}.{NGRAM_TABLE}");
    }
    let module = names::module(&tensor.name);
    if let Some(block) = module.strip_suffix("_down_inject") {
        let down = (&*format!("{block}_down"), config.require("hc_lowrank")?);
        return tensors::split_rows(&tensor, &[down], &format!("{block}_inject"));
    }
    if module.starts_with("ple_norm_") {
        tensor.stored_as = StoredAs::PlusOne;
    }
    qwen3_5::restore(config, tensor)
}
