//! A `config.json` from GGUF's metadata.

use ops::Result;
use serde_json::{Value, json};

use super::families::GgufFamily;
use super::metadata::ArchMetadata;
use super::{names, pooling, rope, types};
use crate::Config;
use crate::tensor::Tensor;

/// GGUF's keys, after the architecture's prefix, and their names in transformers.
const RENAMED_KEYS: [(&str, &str); 10] = [
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_local_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("rope.freq_base", "rope_theta"),
];

/// These may be lists with a size for each layer. The largest is taken, and the shapes of the
/// tensors show if a layer has another.
const SIZES_BY_LAYER: [(&str, &str); 3] = [
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
];

const MAX_LAYERS: usize = 1024;

impl GgufFamily {
    /// Removes the tensors of the layers for multi-token prediction (MTP), which come last.
    pub fn take_mtp_tensors(
        &self,
        metadata: &Config,
        tensors: &mut Vec<Tensor>,
    ) -> Result<Vec<Tensor>> {
        let (num_layers, num_blocks) = self.count_layers(metadata)?;
        let mtp_layers = num_layers..num_blocks;
        let is_mtp = |tensor: &mut Tensor| {
            names::split_layer(&tensor.name).is_some_and(|(layer, _)| mtp_layers.contains(&layer))
        };
        Ok(tensors.extract_if(.., is_mtp).collect())
    }

    pub fn config(&self, metadata: &Config, tensors: &[Tensor]) -> Result<Value> {
        let (num_layers, num_blocks) = self.count_layers(metadata)?;
        let keys = &ArchMetadata::new(metadata, self.name, tensors, num_layers);
        let hidden_size = keys.size("embedding_length")?;
        let num_heads = most_heads(keys)?;
        let head_dim = keys
            .get("attention.key_length")?
            .unwrap_or(hidden_size / num_heads);

        let mut config = json!({
            "model_type": self.model_type,
            "num_hidden_layers": num_layers,
            "num_attention_heads": num_heads,
            "num_key_value_heads": num_heads,
            "head_dim": head_dim,
            "vocab_size": keys.rows("token_embd.weight"),
            "tie_word_embeddings": !keys.has("output.weight"),
            // A bias that is stored is used all the same.
            "attention_bias": false,
            "norm_topk_prob": true,
        });
        if num_blocks > num_layers {
            config["num_nextn_predict_layers"] = (num_blocks - num_layers).into();
        }
        add_renamed_keys(&mut config, keys);
        rope::add_to_config(&mut config, keys, head_dim)?;
        (self.add_to_config)(&mut config, keys)?;
        pooling::add_to_config(&mut config, keys)?;
        refuse_unsupported_keys(keys, hidden_size, head_dim)?;
        if tensors.iter().any(types::is_quantized) {
            config["quantization_config"] = json!({"quant_method": "gguf"});
        }
        Ok(config)
    }

    /// Without the MTP layers, and with them.
    fn count_layers(&self, metadata: &Config) -> Result<(usize, usize)> {
        let key = format!("{}.block_count", self.name);
        let num_blocks: usize = metadata.require(&key)?;
        if num_blocks > MAX_LAYERS {
            return Err(metadata.invalid(&key, &format!("at most {MAX_LAYERS}")));
        }
        let key = format!("{}.nextn_predict_layers", self.name);
        let num_mtp = metadata.or(&key, 0u32)? as usize;
        if num_mtp >= num_blocks {
            return Err(metadata.invalid(&key, "below block_count"));
        }
        Ok((num_blocks - num_mtp, num_blocks))
    }
}

fn most_heads(keys: &ArchMetadata) -> Result<usize> {
    let key = "attention.head_count";
    // Mamba has none.
    if keys.has("ssm_in.weight") && keys.raw(key).is_some_and(|count| *count == 0) {
        return Ok(1);
    }
    if !keys.raw(key).is_some_and(Value::is_array) {
        return keys.size(key);
    }
    let counts = keys.get::<Vec<u32>>(key)?.unwrap_or_default();
    Ok(counts.into_iter().fold(1, u32::max) as usize)
}

/// A size of 0 means that there is none.
fn add_renamed_keys(config: &mut Value, keys: &ArchMetadata) {
    let mut add = |hf_key: &str, value: Option<&Value>| {
        if let Some(value) = value.filter(|value| value.as_f64() != Some(0.0)) {
            config[hf_key] = value.clone();
        }
    };
    for (key, hf_key) in RENAMED_KEYS {
        add(hf_key, keys.raw(key));
    }
    for (key, hf_key) in SIZES_BY_LAYER {
        let size = match keys.raw(key) {
            Some(Value::Array(sizes)) => {
                let sizes = sizes.iter().take(keys.num_layers);
                sizes.max_by_key(|size| size.as_u64())
            }
            size => size,
        };
        add(hf_key, size);
    }
}

/// A key that the family has not read may only have its usual value.
fn refuse_unsupported_keys(keys: &ArchMetadata, hidden_size: usize, head_dim: usize) -> Result<()> {
    let key = "attention.causal";
    if !keys.was_read(key) && keys.get(key)? == Some(false) {
        let expected = "true: a decoder with attention in both directions is not supported";
        return Err(keys.invalid(key, expected));
    }
    let rotary_dim = rope::rotary_dim(keys, head_dim)?;
    let usual_values = [
        ("attention.value_length", head_dim as f64),
        ("attention.key_length_swa", head_dim as f64),
        ("attention.value_length_swa", head_dim as f64),
        ("rope.dimension_count_swa", rotary_dim as f64),
        ("rope.freq_base_swa", rope::base(keys)?),
        ("rope.scaling.yarn_ext_factor", 1.0),
        ("embedding_length_out", hidden_size as f64),
        ("expert_group_count", 1.0),
        ("expert_weights_scale", 1.0),
    ];
    for (key, usual) in usual_values {
        if !keys.was_read(key) {
            keys.expect(key, usual)?;
        }
    }
    let key = "prism.hadamard.version";
    if keys.metadata.is_on(key) {
        let expected = "absent: it is not supported. Use another file of this model";
        return Err(keys.metadata.invalid(key, expected));
    }
    keys.refuse_unread()
}
