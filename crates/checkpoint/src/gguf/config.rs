//! A `config.json` from GGUF's metadata.

use ops::{Error, Result, error};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{pooling, rope};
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
const KEYS: [(&str, &str); 15] = [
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

/// Keys that turn on arithmetic which none of these architectures has here.
const REFUSED_KEYS: [&str; 2] = ["nextn_predict_layers", "classifier_free_guidance"];
const MAX_LAYERS: usize = 1024;

/// The keys that follow an architecture's name.
pub struct Keys<'a> {
    pub metadata: &'a Config,
    pub architecture: &'static str,
}

impl Keys<'_> {
    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.metadata.raw(&self.full(key))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full(key))
    }

    fn size(&self, key: &str) -> Result<usize> {
        self.metadata.require(&self.full(key))
    }

    /// A number of 0 means that there is none.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.get::<f64>(key)?.filter(|&number| number != 0.0))
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        self.metadata.invalid(&self.full(key), expected)
    }
}

pub struct Family {
    pub name: &'static str,
    model_type: &'static str,
}

impl Family {
    pub fn of(metadata: &Config) -> Result<Self> {
        let named: String = metadata.require("general.architecture")?;
        let known = FAMILIES.into_iter().find(|(name, _)| *name == named);
        known
            .map(|(name, model_type)| Self { name, model_type })
            .ok_or_else(|| {
                error!(
                    "unknown-architecture",
                    "the GGUF architecture {named:.80?} is not supported. Use the model's \
                     safetensors version, or one of: {}",
                    FAMILIES.map(|(name, _)| name).join(", ")
                )
            })
    }

    pub fn config(&self, metadata: &Config, tensors: &[Tensor]) -> Result<Value> {
        let keys = Keys {
            metadata,
            architecture: self.name,
        };
        let hidden = keys.size("embedding_length")?;
        let heads = keys.size("attention.head_count")?;
        let layers = keys.size("block_count")?;
        let dim = keys.get("attention.key_length")?.unwrap_or(hidden / heads);
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        refuse_other_arithmetic(&keys, hidden, dim)?;

        let mut config = json!({"num_key_value_heads": heads});
        for (key, new) in KEYS {
            // A size of 0 means that there is none.
            if let Some(value) = keys.raw(key).filter(|value| value.as_f64() != Some(0.0)) {
                config[new] = value.clone();
            }
        }
        let is_mixtral = self.name == "llama" && config.get("num_local_experts").is_some();
        config["model_type"] = if is_mixtral {
            "mixtral"
        } else {
            self.model_type
        }
        .into();
        config["vocab_size"] = tensor("token_embd.weight")
            .map(|table| table.shape[0])
            .into();
        config["tie_word_embeddings"] = tensor("output.weight").is_none().into();
        config["head_dim"] = dim.into();
        if self.name == "gemma3" && config.get("sliding_window").is_none() {
            // Here that means no window, and not the default one.
            config["sliding_window"] = Value::Null;
        }
        if self.name.starts_with("gemma") {
            config["layer_types"] = layer_types(&keys, layers)?.into();
        }
        config["norm_topk_prob"] = true.into();
        // The file does not hold it. Only the 27B models, known by their depth, have one that is
        // not the head's size.
        let is_27b = matches!((self.name, layers), ("gemma2", 46) | ("gemma3", 62));
        config["query_pre_attn_scalar"] = if is_27b { hidden / heads } else { dim }.into();
        rope::add(&mut config, &keys, tensors, dim)?;
        pooling::add(&mut config, &keys, tensor("cls.output.weight"))?;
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
fn refuse_other_arithmetic(keys: &Keys, hidden: usize, dim: usize) -> Result<()> {
    if keys.get("attention.causal")? == Some(false) {
        let expected = "true: a decoder with attention in both directions is not supported";
        return Err(keys.invalid("attention.causal", expected));
    }
    let rotated = keys.get("rope.dimension_count")?.unwrap_or(dim);
    let sizes = [
        ("attention.value_length", dim),
        ("attention.key_length_swa", dim),
        ("attention.value_length_swa", dim),
        ("rope.dimension_count_swa", rotated),
        ("embedding_length_out", hidden),
        ("expert_group_count", 1),
    ];
    for (key, only) in sizes {
        if keys.nonzero(key)?.is_some_and(|size| size != only as f64) {
            return Err(keys.invalid(
                key,
                &format!("{only}: no other is supported for this architecture"),
            ));
        }
    }
    let mut refused = Vec::from(REFUSED_KEYS.map(|key| keys.full(key)));
    refused.push("prism.hadamard.version".into());
    match refused.iter().find(|key| keys.metadata.is_on(key)) {
        Some(key) => Err(keys.metadata.invalid(
            key,
            "absent: it is not supported. Use another file of this model",
        )),
        None => Ok(()),
    }
}

/// The pattern is a flag for each layer, or a period whose last layer has no window.
fn layer_types(keys: &Keys, layers: usize) -> Result<Option<Vec<&'static str>>> {
    let key = "attention.sliding_window_pattern";
    if layers > MAX_LAYERS {
        return Err(keys.invalid("block_count", &format!("at most {MAX_LAYERS}")));
    }
    let slides: Vec<bool> = match keys.raw(key) {
        None => return Ok(None),
        Some(Value::Array(flags)) if flags.len() == layers => flags
            .iter()
            .map(|flag| *flag != false && *flag != 0)
            .collect(),
        Some(Value::Array(_)) => {
            return Err(keys.invalid(key, "a number, or a flag for each layer"));
        }
        Some(_) => {
            let period = keys.get::<u32>(key)?.unwrap_or(0) as usize;
            (1..=layers)
                .map(|depth| period == 0 || depth % period != 0)
                .collect()
        }
    };
    Ok(Some(
        slides
            .into_iter()
            .map(|slides| {
                if slides {
                    "sliding_attention"
                } else {
                    "full_attention"
                }
            })
            .collect(),
    ))
}
