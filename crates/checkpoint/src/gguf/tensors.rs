//! Gives GGUF's tensors their names in transformers, and undoes the converter's changes to them.

use std::collections::BTreeMap;

use ops::{Error, Result, bail};

use super::families::GgufFamily;
use super::header::damaged;
use super::names;
use super::scales::Scales;
use crate::Config;
use crate::formats::BlockType;
use crate::tensor::{StoredAs, Tensor};

/// Counting each expert's separately.
const MAX_TENSORS: usize = 1 << 18;
const MAX_REORDERED_INPUTS: usize = 1 << 16;

pub fn rename(
    family: &GgufFamily,
    config: &Config,
    mut stored: Vec<Tensor>,
) -> Result<BTreeMap<String, Tensor>> {
    let scales = Scales::take_from(family, &mut stored);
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
        let scales = scales.of(&tensor, count.unwrap_or(1))?;
        let pieces = match count {
            Some(_) => tensor.unstack(),
            None => vec![tensor],
        };
        for (expert, piece) in pieces.into_iter().enumerate() {
            for mut part in restore(family, config, piece)? {
                part.name = part.name.replace('#', &expert.to_string());
                if let Some(mut scale) = scales.get(expert).cloned() {
                    scale.name = format!("{}.scale", part.name.trim_end_matches(".weight"));
                    insert(&mut tensors, scale)?;
                }
                insert(&mut tensors, part)?;
            }
        }
    }
    Ok(tensors)
}

pub fn insert(tensors: &mut BTreeMap<String, Tensor>, tensor: Tensor) -> Result<()> {
    if let Some(first) = tensors.insert(tensor.name.clone(), tensor) {
        bail!(
            "duplicate-tensor",
            "{first} is there twice; download or convert it again"
        );
    }
    Ok(())
}

/// The tensors that transformers has for one matrix or vector.
pub fn restore(family: &GgufFamily, config: &Config, tensor: Tensor) -> Result<Vec<Tensor>> {
    let mut restored = Vec::new();
    for part in split_fused(family, config, tensor)? {
        for tensor in (family.restore)(config, part)? {
            restored.push(as_in_transformers(family, config, tensor)?);
        }
    }
    Ok(restored)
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
        "attn_qkv" if names::in_layer(family, "attn_qkv").is_none() => split_qkv(config, &tensor),
        _ => Ok(vec![tensor]),
    }
}

pub fn split_qkv(config: &Config, tensor: &Tensor) -> Result<Vec<Tensor>> {
    let kv_heads: usize = config.require("num_key_value_heads")?;
    let kv = kv_heads.saturating_mul(config.require("head_dim")?);
    let q = tensor.shape[0].saturating_sub(kv.saturating_mul(2));
    split_rows(tensor, &[("attn_q", q), ("attn_k", kv)], "attn_v")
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
    let block = BlockType::of(tensor.dtype);
    let (weights, bytes) = block.map_or((1, 1), |block| (block.weights, block.bytes));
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
    if name.ends_with(".A_log") && matches!(tensor.stored_as, StoredAs::Plain) {
        tensor.stored_as = StoredAs::NegatedExp;
    }
    tensor.name = name;
    Ok(tensor)
}
