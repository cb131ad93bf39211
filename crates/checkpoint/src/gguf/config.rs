//! A `config.json` from GGUF's metadata.

use ops::{Result, error};
use serde_json::{Map, Value, json};

use crate::Config;
use crate::tensor::{Dtype, Tensor};

/// GGUF's name for an architecture, and transformers'.
const FAMILIES: [(&str, &str); 7] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3_text"),
    ("phi3", "phi3"),
];

/// Keys that only change their names. GGUF's follow the architecture's name.
const KEYS: [(&str, &str); 16] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.sliding_window_pattern", "sliding_window_pattern"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];

/// Likewise, after `rope.scaling.`.
const SCALING_KEYS: [(&str, &str); 8] = [
    ("type", "rope_type"),
    ("factor", "factor"),
    ("original_context_length", "original_max_position_embeddings"),
    ("attn_factor", "attention_factor"),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_truncate", "truncate"),
];

pub struct Family {
    pub name: &'static str,
    model_type: &'static str,
}

impl Family {
    pub fn of(metadata: &Config) -> Result<Self> {
        let named: String = metadata.require("general.architecture")?;
        let known = FAMILIES.into_iter().find(|(name, _)| *name == named);
        known.map(|(name, model_type)| Self { name, model_type }).ok_or_else(|| {
            error!(
                "unknown-architecture",
                "the GGUF architecture {named:.80?} is not supported. Use the model's safetensors version, or one of: {}",
                FAMILIES.map(|(name, _)| name).join(", ")
            )
        })
    }

    /// A size of 0 means that there is none.
    fn renamed(&self, metadata: &Config, prefix: &str, keys: &[(&str, &str)]) -> Map<String, Value> {
        let value =
            |key| metadata.raw(&format!("{}.{prefix}{key}", self.name)).filter(|value| value.as_f64() != Some(0.0));
        keys.iter().filter_map(|&(key, new)| Some((new.into(), value(key)?.clone()))).collect()
    }

    pub fn config(&self, metadata: &Config, tensors: &[Tensor]) -> Result<Value> {
        let key = |key: &str| format!("{}.{key}", self.name);
        let size = |name: &str| metadata.require::<usize>(&key(name));
        let (hidden, heads, layers) = (size("embedding_length")?, size("attention.head_count")?, size("block_count")?);
        let dim = metadata.or(&key("attention.key_length"), hidden / heads)?;
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let factors = |name: &str| tensor(name).map(|tensor| tensor.floats(0..tensor.len().min(4096))).transpose();

        let mut config = Value::from(self.renamed(metadata, "", &KEYS));
        let is_mixtral = self.name == "llama" && config.get("num_local_experts").is_some();
        config["model_type"] = if is_mixtral { "mixtral" } else { self.model_type }.into();
        config["vocab_size"] = tensor("token_embd.weight").map(|table| table.shape[0]).into();
        config["tie_word_embeddings"] = tensor("output.weight").is_none().into();
        config["head_dim"] = dim.into();
        if self.name == "gemma3" && config.get("sliding_window").is_none() {
            // Here that means no window, and not the default one.
            config["sliding_window"] = Value::Null;
        }
        config["norm_topk_prob"] = true.into();
        // The file does not hold it. Only the 27B models, known by their depth, have one that is not the head's size.
        let is_27b = matches!((self.name, layers), ("gemma2", 46) | ("gemma3", 62));
        config["query_pre_attn_scalar"] = if is_27b { hidden / heads } else { dim }.into();

        let rotated: usize = metadata.or(&key("rope.dimension_count"), dim)?;
        // The half keeps the product from being rounded down to one less.
        config["partial_rotary_factor"] = (rotated != dim).then(|| (rotated as f64 + 0.5) / dim as f64).into();
        config["rope_frequency_divisors"] = factors("rope_freqs.weight")?.into();
        let mut scaling = self.renamed(metadata, "rope.scaling.", &SCALING_KEYS);
        if let Some((short, long)) = factors("rope_factors_short.weight")?.zip(factors("rope_factors_long.weight")?) {
            scaling.extend(
                [("rope_type", json!("longrope")), ("short_factor", short.into()), ("long_factor", long.into())]
                    .map(|(key, value)| (key.into(), value)),
            );
        }
        config["rope_scaling"] = scaling.get("rope_type").is_some_and(|kind| kind != "none").then_some(scaling).into();
        if tensors.iter().any(|tensor| matches!(tensor.dtype, Dtype::Other(_))) {
            config["quantization_config"] = json!({"quant_method": "gguf"});
        }
        Ok(config)
    }
}
