//! Gives the tensors of `consolidated*.safetensors` their names and row order in transformers.

use std::collections::BTreeMap;

use ops::{Result, bail};

use crate::Config;
use crate::tensor::Tensor;

/// Voxtral has its token embeddings within its audio encoder.
const AUDIO_EMBEDDINGS: [&str; 2] = ["mm_whisper_embeddings.", "mm_streams_embeddings."];
const VISION_MODULES: [&str; 4] = [
    "vision_encoder.",
    "vision_language_adapter.",
    "patch_merger.",
    "pre_mm_projector_norm.",
];

/// `config` has transformers' keys. A name that is not Mistral's stays, for the plan to report.
pub fn rename(
    stored: BTreeMap<String, Tensor>,
    config: &Config,
) -> Result<BTreeMap<String, Tensor>> {
    let text_config = config.section("text_config")?;
    let config = text_config.as_ref().unwrap_or(config);
    let is_mixtral = config.get::<String>("model_type")?.as_deref() == Some("mixtral");
    // Latent attention rotates neighbouring dimensions in transformers too.
    let is_mla = config.is_on("qk_nope_head_dim");
    let mut tensors = BTreeMap::new();
    for (name, mut tensor) in stored {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        if starts(&AUDIO_EMBEDDINGS) && name.ends_with(".tok_embeddings.weight") {
            tensor.name = "model.embed_tokens.weight".into();
        } else if starts(&AUDIO_EMBEDDINGS) || starts(&VISION_MODULES) {
            continue;
        } else if let Some(hf_name) = hf_name(&name, is_mixtral) {
            for (module, heads) in [("wq", "num_attention_heads"), ("wk", "num_key_value_heads")] {
                if !is_mla && name.contains(&format!(".attention.{module}.")) {
                    tensor = deinterleave(tensor, &hf_name, config, heads)?;
                }
            }
            tensor.name = hf_name;
        } else {
            tensor.name = name;
        }
        if let Some(first) = tensors.insert(tensor.name.clone(), tensor) {
            bail!(
                "duplicate-tensor",
                "{first} is there under two names; download or convert it again"
            );
        }
    }
    Ok(tensors)
}

fn hf_name(name: &str, is_mixtral: bool) -> Option<String> {
    let (module, part) = name.rsplit_once('.')?;
    let part = match part {
        "qscale_weight" => "weight_scale",
        "qscale_act" => "input_scale",
        part => part,
    };
    Some(match module.split('.').collect::<Vec<_>>()[..] {
        ["tok_embeddings"] => format!("model.embed_tokens.{part}"),
        ["norm"] => format!("model.norm.{part}"),
        ["output"] => format!("lm_head.{part}"),
        ["layers", layer, "attention", quantizer] if quantizer.ends_with("_fake_quantizer") => {
            let (input, _) = quantizer.split_once('_')?;
            let scale = (part == "input_scale").then(|| format!("{input}_scale"))?;
            format!("model.layers.{layer}.self_attn.{scale}")
        }
        ["layers", layer, ref path @ ..] => {
            let module = layer_module(path, is_mixtral).unwrap_or(path.join("."));
            format!("model.layers.{layer}.{module}.{part}")
        }
        _ => return None,
    })
}

fn layer_module(path: &[&str], is_mixtral: bool) -> Option<String> {
    let projection = |name: &str| match name {
        "w1" => Some("gate_proj"),
        "w2" => Some("down_proj"),
        "w3" => Some("up_proj"),
        _ => None,
    };
    // The router and experts are within `feed_forward`, or in later models beside it.
    Some(
        match *path.strip_prefix(&["feed_forward"]).unwrap_or(path) {
            ["attention_norm"] => "input_layernorm".into(),
            ["ffn_norm"] => "post_attention_layernorm".into(),
            ["attention", name] => format!("self_attn.{}", attention_module(name)?),
            ["gate"] if is_mixtral => "block_sparse_moe.gate".into(),
            ["gate"] => "mlp.gate".into(),
            ["experts", expert, name] if is_mixtral => {
                format!("block_sparse_moe.experts.{expert}.{name}")
            }
            ["experts", expert, name] => format!("mlp.experts.{expert}.{}", projection(name)?),
            ["shared_experts", name] => format!("mlp.shared_experts.{}", projection(name)?),
            [name] => format!("mlp.{}", projection(name)?),
            _ => return None,
        },
    )
}

fn attention_module(name: &str) -> Option<&'static str> {
    Some(match name {
        "wq" => "q_proj",
        "wk" => "k_proj",
        "wv" => "v_proj",
        "wo" => "o_proj",
        "wq_a" => "q_a_proj",
        "wq_b" => "q_b_proj",
        "q_a_norm" => "q_a_layernorm",
        "wkv_a_with_mqa" => "kv_a_proj_with_mqa",
        "wkv_b" => "kv_b_proj",
        "kv_a_norm" => "kv_a_layernorm",
        _ => return None,
    })
}

/// Reorders a tensor of `wq` or `wk`, if it has something for each row.
fn deinterleave(tensor: Tensor, hf_name: &str, config: &Config, heads: &str) -> Result<Tensor> {
    let num_heads = config.require::<usize>("num_attention_heads")?.max(1);
    let head_dim = config.or("head_dim", config.or("hidden_size", 0)? / num_heads)?;
    let num_heads = config.or(heads, num_heads)?;
    let rows = tensor.shape.first().copied().unwrap_or(1);
    let has_every_row = Some(rows) == num_heads.checked_mul(head_dim);
    match hf_name.rsplit('.').next().unwrap_or_default() {
        "weight" | "weight_packed" | "bias" => Ok(tensor.deinterleave_rope(head_dim)),
        "weight_scale" | "weight_scale_inv" if has_every_row => {
            Ok(tensor.deinterleave_rope(head_dim))
        }
        // A block of whole heads keeps its rows.
        "weight_scale" | "weight_scale_inv" if rows > 0 && num_heads.is_multiple_of(rows) => {
            Ok(tensor)
        }
        "weight_shape" | "weight_g_idx" => Ok(tensor),
        _ if tensor.len() == 1 => Ok(tensor),
        _ => bail!(
            "unknown-format",
            "the rows of {tensor} cannot be put in transformers' order for RoPE; use the model in \
             transformers' layout, or unquantized"
        ),
    }
}
