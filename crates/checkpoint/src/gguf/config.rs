//! A `config.json` from GGUF's metadata.

use ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::families::GgufFamily;
use super::{pooling, rope};
use crate::Config;
use crate::tensor::{Dtype, Tensor};

/// GGUF's keys, after the architecture's prefix, and their names in transformers.
const RENAMED_KEYS: [(&str, &str); 15] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("block_count", "num_hidden_layers"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
];

/// Keys that enable features which are not supported.
const REFUSED_KEYS: [&str; 2] = ["nextn_predict_layers", "classifier_free_guidance"];
const MAX_LAYERS: usize = 1024;

/// The metadata under an architecture's prefix, such as `llama.`.
pub struct ArchMetadata<'a> {
    pub metadata: &'a Config,
    pub architecture: &'static str,
}

impl ArchMetadata<'_> {
    fn full_key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.metadata.raw(&self.full_key(key))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full_key(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.metadata.require(&self.full_key(key))
    }

    /// Reads 0 as absent.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.get::<f64>(key)?.filter(|&number| number != 0.0))
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        self.metadata.invalid(&self.full_key(key), expected)
    }
}

impl GgufFamily {
    pub fn config(&self, metadata: &Config, tensors: &[Tensor]) -> Result<Value> {
        let keys = ArchMetadata {
            metadata,
            architecture: self.name,
        };
        let hidden_size = keys.size("embedding_length")?;
        let num_heads = keys.size("attention.head_count")?;
        let num_layers = keys.size("block_count")?;
        let head_dim = keys
            .get("attention.key_length")?
            .unwrap_or(hidden_size / num_heads);
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        refuse_unsupported_keys(&keys, hidden_size, head_dim)?;

        let mut config = json!({"num_key_value_heads": num_heads});
        for (key, hf_key) in RENAMED_KEYS {
            // A size of 0 means that there is none.
            if let Some(value) = keys.raw(key).filter(|value| value.as_f64() != Some(0.0)) {
                config[hf_key] = value.clone();
            }
        }
        let is_mixtral = self.name == "llama" && config.get("num_local_experts").is_some();
        let model_type = if is_mixtral {
            "mixtral"
        } else {
            self.model_type
        };
        config["model_type"] = model_type.into();
        config["vocab_size"] = tensor("token_embd.weight")
            .map(|table| table.shape[0])
            .into();
        config["tie_word_embeddings"] = tensor("output.weight").is_none().into();
        config["head_dim"] = head_dim.into();
        if self.name == "gemma3" && config.get("sliding_window").is_none() {
            // In GGUF an absent window means none, not transformers' default.
            config["sliding_window"] = Value::Null;
        }
        if self.name.starts_with("gemma") {
            config["layer_types"] = layer_types(&keys, num_layers)?.into();
        }
        config["norm_topk_prob"] = true.into();
        // GGUF has no key for this. It differs from the head size only in the 27B models, which are
        // recognized by their depth.
        let is_27b = matches!((self.name, num_layers), ("gemma2", 46) | ("gemma3", 62));
        config["query_pre_attn_scalar"] = if is_27b {
            hidden_size / num_heads
        } else {
            head_dim
        }
        .into();
        (self.add_to_config)(&mut config, &keys, tensors)?;
        rope::add_to_config(&mut config, &keys, tensors, head_dim)?;
        pooling::add_to_config(&mut config, &keys, tensor("cls.output.weight"))?;
        if tensors
            .iter()
            .any(|tensor| matches!(tensor.dtype, Dtype::Other(_)))
        {
            config["quantization_config"] = json!({"quant_method": "gguf"});
        }
        Ok(config)
    }
}

/// llama.cpp reads these keys for every architecture.
fn refuse_unsupported_keys(keys: &ArchMetadata, hidden_size: usize, head_dim: usize) -> Result<()> {
    if keys.get("attention.causal")? == Some(false) {
        let expected = "true: a decoder with attention in both directions is not supported";
        return Err(keys.invalid("attention.causal", expected));
    }
    let rotary_dim = keys.get("rope.dimension_count")?.unwrap_or(head_dim);
    let sizes = [
        ("attention.value_length", head_dim),
        ("attention.key_length_swa", head_dim),
        ("attention.value_length_swa", head_dim),
        ("rope.dimension_count_swa", rotary_dim),
        ("embedding_length_out", hidden_size),
        ("expert_group_count", 1),
    ];
    for (key, supported) in sizes {
        if keys
            .nonzero(key)?
            .is_some_and(|size| size != supported as f64)
        {
            return Err(keys.invalid(
                key,
                &format!("{supported}: no other is supported for this architecture"),
            ));
        }
    }
    let mut refused = Vec::from(REFUSED_KEYS.map(|key| keys.full_key(key)));
    refused.push("prism.hadamard.version".into());
    match refused.iter().find(|key| keys.metadata.is_on(key)) {
        Some(key) => Err(keys.metadata.invalid(
            key,
            "absent: it is not supported. Use another file of this model",
        )),
        None => Ok(()),
    }
}

/// The pattern is a flag for each layer, or a period whose last layer has full attention.
fn layer_types(keys: &ArchMetadata, num_layers: usize) -> Result<Option<Vec<&'static str>>> {
    let key = "attention.sliding_window_pattern";
    if num_layers > MAX_LAYERS {
        return Err(keys.invalid("block_count", &format!("at most {MAX_LAYERS}")));
    }
    let is_sliding: Vec<bool> = match keys.raw(key) {
        None => return Ok(None),
        Some(Value::Array(flags)) if flags.len() == num_layers => flags
            .iter()
            .map(|flag| *flag != false && *flag != 0)
            .collect(),
        Some(Value::Array(_)) => {
            return Err(keys.invalid(key, "a number, or a flag for each layer"));
        }
        Some(_) => {
            let period = keys.get::<u32>(key)?.unwrap_or(0) as usize;
            (1..=num_layers)
                .map(|depth| period == 0 || depth % period != 0)
                .collect()
        }
    };
    let layer_type = |is_sliding| {
        if is_sliding {
            "sliding_attention"
        } else {
            "full_attention"
        }
    };
    Ok(Some(is_sliding.into_iter().map(layer_type).collect()))
}
