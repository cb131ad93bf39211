//! Gives GGUF's tensors their names in transformers, and undoes the converter's changes to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ops::{Float, Result, bail};

use super::families::GgufFamily;
use super::header::{TensorInfo, damaged};
use crate::Config;
use crate::file::File;
use crate::formats::BLOCK_TYPES;
use crate::tensor::{Dtype, StoredAs, Tensor};

/// Counting each expert's separately.
const MAX_TENSORS: usize = 1 << 18;

const GGML_F32: u64 = 0;
const GGML_F16: u64 = 1;
const GGML_BF16: u64 = 30;

const UNSUPPORTED_TYPES: [(u64, &str); 16] = [
    (9, "Q8_1"),
    (10, "Q2_K"),
    (11, "Q3_K"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
];

/// A quantized tensor's last dimension becomes a number of bytes.
pub fn locate(file: &Arc<File>, info: TensorInfo) -> Result<Tensor> {
    let TensorInfo {
        name,
        mut shape,
        ggml_type,
        offset,
    } = info;
    let dtype = match ggml_type {
        GGML_F32 => Dtype::Float(Float::F32),
        GGML_F16 => Dtype::Float(Float::F16),
        GGML_BF16 => Dtype::Float(Float::Bf16),
        _ => {
            let Some((_, block)) = BLOCK_TYPES.into_iter().find(|(id, _)| *id == ggml_type) else {
                bail!(
                    "unknown-format",
                    "{name:.80?} in {} is {}, which is not supported; use a file of 4 bits or \
                     more, such as Q4_K_M",
                    file.name,
                    unsupported_type_name(ggml_type)
                );
            };
            let last = shape.len() - 1;
            if !shape[last].is_multiple_of(block.weights) {
                return Err(damaged(
                    file,
                    format_args!("the rows of {name:.80?} end within a block"),
                ));
            }
            shape[last] = shape[last] / block.weights * block.bytes;
            Dtype::Other(block.name)
        }
    };
    let tensor = Tensor::new(name, dtype, shape, file.clone(), offset);
    file.expect_len(offset.saturating_add((tensor.len() * dtype.bytes()) as u64))?;
    Ok(tensor)
}

fn unsupported_type_name(ggml_type: u64) -> String {
    match UNSUPPORTED_TYPES
        .into_iter()
        .find(|(id, _)| *id == ggml_type)
    {
        Some((_, name)) => name.into(),
        None => format!("of type {ggml_type}"),
    }
}

fn hf_module_name(family: &GgufFamily, module: &str) -> Option<&'static str> {
    if let Some((_, hf_name)) = family.layer_names.iter().find(|(name, _)| *name == module) {
        return Some(hf_name);
    }
    Some(match module {
        "attn_norm" => "input_layernorm",
        "attn_q" => "self_attn.q_proj",
        "attn_k" => "self_attn.k_proj",
        "attn_v" => "self_attn.v_proj",
        "attn_qkv" => "self_attn.qkv_proj",
        "attn_q_norm" => "self_attn.q_norm",
        "attn_k_norm" => "self_attn.k_norm",
        "attn_output" => "self_attn.o_proj",
        "post_attention_norm" => "post_attention_layernorm",
        "ffn_norm" => "post_attention_layernorm",
        "post_ffw_norm" => "post_feedforward_layernorm",
        "ffn_gate" => "mlp.gate_proj",
        "ffn_up" => "mlp.up_proj",
        "ffn_down" => "mlp.down_proj",
        "ffn_gate_inp" => "mlp.gate",
        "ffn_gate_exps" => "mlp.experts.#.gate_proj",
        "ffn_up_exps" => "mlp.experts.#.up_proj",
        "ffn_down_exps" => "mlp.experts.#.down_proj",
        _ => return None,
    })
}

/// Some of transformers' parameters are no module's weight or bias, and are listed whole.
fn hf_name_in_layer(family: &GgufFamily, name: &str) -> Option<String> {
    if let Some(parameter) = hf_module_name(family, name) {
        return Some(parameter.into());
    }
    let (module, part) = name.rsplit_once('.')?;
    Some(format!("{}.{part}", hf_module_name(family, module)?))
}

fn hf_name(family: &GgufFamily, name: &str) -> Option<String> {
    Some(match name.split('.').collect::<Vec<_>>()[..] {
        ["token_embd", part] => format!("model.embed_tokens.{part}"),
        [norm, part] if norm == family.final_norm.0 => {
            format!("model.{}.{part}", family.final_norm.1)
        }
        ["output", part] => format!("lm_head.{part}"),
        ["cls", "output", part] => format!("score.{part}"),
        // Ollama keeps a vision or audio tower in the same file.
        ["v" | "a" | "mm", ..] => name.into(),
        ["blk", layer, ref path @ ..] => format!(
            "model.layers.{layer}.{}",
            hf_name_in_layer(family, &path.join("."))?
        ),
        _ => return None,
    })
}

pub fn rename(
    family: &GgufFamily,
    config: &Config,
    stored: Vec<Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    let head_dim = config.require("head_dim")?;
    let mut tensors = BTreeMap::new();
    // RoPE's factors are already in the config.
    for mut tensor in stored
        .into_iter()
        .filter(|tensor| !tensor.name.starts_with("rope_f"))
    {
        let Some(name) = hf_name(family, &tensor.name) else {
            bail!(
                "unknown-format",
                "{} has the tensor {:.80?}, which is not supported in a {} model; use the model's \
                 safetensors version",
                tensor.file.name,
                tensor.name,
                family.name
            );
        };
        if name == "score.weight" && tensor.shape.len() == 1 {
            // A head for one label may have lost its outer dimension.
            tensor.shape.insert(0, 1);
        }
        if family.permutes_qk && (name.contains(".q_proj.") || name.contains(".k_proj.")) {
            tensor = tensor.deinterleave_rope(head_dim);
        }
        if family.name.starts_with("gemma") && name.ends_with("norm.weight") {
            tensor.stored_as = StoredAs::PlusOne;
        }
        if name.ends_with(".A_log") {
            tensor.stored_as = StoredAs::NegatedExp;
        }
        let is_stack = name.contains(".#.") && tensor.shape.len() == 3;
        let count = if is_stack { tensor.shape[0] } else { 1 };
        if tensors.len() + count > MAX_TENSORS {
            return Err(damaged(
                &tensor.file,
                format_args!("with its experts it has over {MAX_TENSORS} tensors"),
            ));
        }
        let pieces = if is_stack {
            tensor.unstack()
        } else {
            vec![tensor]
        };
        for (expert, mut piece) in pieces.into_iter().enumerate() {
            piece.name = name.replace('#', &expert.to_string());
            if let Some(first) = tensors.insert(piece.name.clone(), piece) {
                bail!(
                    "duplicate-tensor",
                    "{first} is there twice; download or convert it again"
                );
            }
        }
    }
    Ok(tensors)
}
