//! Gives GGUF's tensors their names in transformers, and undoes the converter's changes to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use ops::{Error, Float, Result, bail};

use super::families::GgufFamily;
use super::header::{TensorInfo, damaged};
use super::names;
use crate::Config;
use crate::file::File;
use crate::formats::BLOCK_TYPES;
use crate::tensor::{Dtype, StoredAs, Tensor};

/// Counting each expert's separately.
const MAX_TENSORS: usize = 1 << 18;
const MAX_REORDERED_INPUTS: usize = 1 << 16;

const GGML_F32: u64 = 0;
const GGML_F16: u64 = 1;
const GGML_BF16: u64 = 30;

/// llama.cpp has these for activations, and its quantizer writes neither.
const UNSUPPORTED_TYPES: [(u64, &str); 2] = [(9, "Q8_1"), (15, "Q8_K")];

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
                    "{name:.80?} in {} is {}, which is not supported; use a file that \
                     llama.cpp's quantizer wrote, such as Q4_K_M",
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

pub fn rename(
    family: &GgufFamily,
    config: &Config,
    stored: Vec<Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    // RoPE's factors are already in the config.
    for tensor in stored
        .into_iter()
        .filter(|tensor| !tensor.name.starts_with("rope_f"))
    {
        let count = stack_size(family, &tensor);
        if tensors.len() + count.unwrap_or(1) > MAX_TENSORS {
            return Err(damaged(
                &tensor.file,
                format_args!("with its experts it has over {MAX_TENSORS} tensors"),
            ));
        }
        let pieces = match count {
            Some(_) => tensor.unstack(),
            None => vec![tensor],
        };
        for (expert, piece) in pieces.into_iter().enumerate() {
            for part in split_fused(family, config, piece)? {
                for tensor in (family.restore)(config, part)? {
                    let mut tensor = as_in_transformers(family, config, tensor)?;
                    tensor.name = tensor.name.replace('#', &expert.to_string());
                    if let Some(first) = tensors.insert(tensor.name.clone(), tensor) {
                        bail!(
                            "duplicate-tensor",
                            "{first} is there twice; download or convert it again"
                        );
                    }
                }
            }
        }
    }
    Ok(tensors)
}

/// How many matrices or biases it holds, if it is a stack with one for each expert or the like.
fn stack_size(family: &GgufFamily, tensor: &Tensor) -> Option<usize> {
    let rank = if tensor.name.ends_with(".bias") { 2 } else { 3 };
    let is_numbered = |name: String| name.contains(".#.");
    let is_stack = names::module(&tensor.name) == "ffn_gate_up_exps"
        || names::hf_name(family, &tensor.name).is_some_and(is_numbered);
    (is_stack && tensor.shape.len() == rank).then_some(tensor.shape[0])
}

/// The converter fuses these on request, in any architecture.
fn split_fused(family: &GgufFamily, config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    let rows = tensor.shape[0];
    match names::module(&tensor.name) {
        "ffn_gate_up_exps" => split_rows(&tensor, &[("ffn_gate_exps", rows / 2)], "ffn_up_exps"),
        "attn_qkv" if names::in_layer(family, "attn_qkv").is_none() => {
            let kv_heads: usize = config.require("num_key_value_heads")?;
            let kv = kv_heads.saturating_mul(config.require("head_dim")?);
            let q = rows.saturating_sub(kv.saturating_mul(2));
            split_rows(&tensor, &[("attn_q", q), ("attn_k", kv)], "attn_v")
        }
        _ => Ok(vec![tensor]),
    }
}

/// Gives each module its number of rows, and the `last` what is left.
pub fn split_rows(tensor: &Tensor, modules: &[(&str, usize)], last: &str) -> Result<Vec<Tensor>> {
    let mut parts = Vec::new();
    let mut start = 0usize;
    for &(module, rows) in modules {
        let end = start.saturating_add(rows);
        parts.push(view_as(tensor, module, tensor.row_range(start..end))?);
        start = end;
    }
    let rest = tensor.row_range(start..tensor.shape[0]);
    parts.push(view_as(tensor, last, rest)?);
    Ok(parts)
}

/// A view of a tensor, as that of another module in its layer.
pub fn view_as(tensor: &Tensor, module: &str, view: Option<Tensor>) -> Result<Tensor> {
    let mut view = view.ok_or_else(|| misfit(tensor))?;
    view.name = tensor.name.replacen(names::module(&tensor.name), module, 1);
    Ok(view)
}

pub fn misfit(tensor: &Tensor) -> Error {
    damaged(
        &tensor.file,
        format_args!("the shape of {:.80?} does not fit its keys", tensor.name),
    )
}

/// Takes a matrix's inputs as `outer` runs of `inner` heads, and makes them `inner` runs of `outer`.
pub fn transpose_input_heads(mut tensor: Tensor, outer: usize, inner: usize) -> Result<Tensor> {
    let block = BLOCK_TYPES
        .into_iter()
        .find(|(_, block)| tensor.dtype == Dtype::Other(block.name));
    let (weights, bytes) = block.map_or((1, 1), |(_, block)| (block.weights, block.bytes));
    let blocks = tensor.shape[tensor.shape.len() - 1] / bytes;
    let heads = outer.saturating_mul(inner);
    if blocks.is_multiple_of(heads) {
        let view = tensor.transpose_column_heads(outer, inner);
        return view.ok_or_else(|| misfit(&tensor));
    }
    // Heads share blocks, so the columns stay and the activations are reordered.
    let inputs = blocks * weights;
    if !inputs.is_multiple_of(heads) || inputs > MAX_REORDERED_INPUTS {
        return Err(misfit(&tensor));
    }
    let size = inputs / heads;
    let input = |column: usize| {
        let head = column / size;
        ((head % inner * outer + head / inner) * size + column % size) as u32
    };
    tensor.input_order = Some((0..inputs).map(input).collect());
    Ok(tensor)
}

fn as_in_transformers(family: &GgufFamily, config: &Config, mut tensor: Tensor) -> Result<Tensor> {
    let Some(name) = names::hf_name(family, &tensor.name) else {
        bail!(
            "unknown-format",
            "{} has the tensor {:.80?}, which is not supported in a {} model; use the model's \
             safetensors version",
            tensor.file.name,
            tensor.name,
            family.name
        );
    };
    let is_matrix = ["cls.output.weight", "token_types.weight"].contains(&tensor.name.as_str());
    if is_matrix && tensor.shape.len() == 1 {
        // A matrix of one row may have lost its outer dimension.
        tensor.shape.insert(0, 1);
    }
    if family.permutes_qk && (name.contains(".q_proj.") || name.contains(".k_proj.")) {
        tensor = tensor.deinterleave_rope(config.require("head_dim")?);
    }
    if family.adds_one_to_norms
        && name.ends_with("norm.weight")
        && names::module(&tensor.name) != "ssm_norm"
    {
        tensor.stored_as = StoredAs::PlusOne;
    }
    if name.ends_with(".A_log") {
        tensor.stored_as = StoredAs::NegatedExp;
    }
    tensor.name = name;
    Ok(tensor)
}
