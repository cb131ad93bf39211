//! Renames tensors to the names that models ask for.

use ops::{Float, Result, bail};

use super::Tensors;
use crate::tensor::Dtype;

const MAX_TENSORS: usize = 1 << 18;

/// Returns `None` for a name that is canonical already.
pub fn canonical_name(stored: &str) -> Option<String> {
    // torch.compile prefixes every name, and early BERT checkpoints have TensorFlow's names.
    let may_differ = stored.starts_with("_orig_mod.") || stored.contains("LayerNorm.");
    may_differ.then(|| {
        stored
            .trim_start_matches("_orig_mod.")
            .replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias")
    })
}

/// Splits the stacks of experts that have inputs before outputs into a module for each expert:
/// gpt-oss's weights, biases and scales, and the weights of Llama 4 and Qwen3-VL.
pub fn unstack_experts(tensors: &mut Tensors) -> Result<()> {
    let stacks = tensors
        .keys()
        .filter_map(|name| name.strip_suffix("_bias")?.rsplit_once(".experts."));
    let mut stacks: Vec<(String, String)> = stacks
        .filter(|(_, projection)| ["gate_up_proj", "down_proj"].contains(projection))
        .map(|(mlp, projection)| (mlp.into(), projection.into()))
        .collect();
    for mlp in transposed_stacks(tensors) {
        stacks.extend(["gate_up_proj", "down_proj"].map(|name| (mlp.into(), name.into())));
    }
    for (mlp, projection) in stacks {
        for (suffix, part) in [
            ("", "weight"),
            ("_bias", "bias"),
            ("_blocks", "blocks"),
            ("_scales", "scales"),
            ("_scale_inv", "weight_scale_inv"),
        ] {
            let Some(stack) = tensors.remove(&format!("{mlp}.experts.{projection}{suffix}")) else {
                continue;
            };
            if stack.shape.len() < 2
                || stack.len() == 0
                || tensors.len() + stack.shape[0] > MAX_TENSORS
                || stack.is_strided()
            {
                bail!(
                    "bad-tensor",
                    "{stack} must be a contiguous stack of experts, with at most {MAX_TENSORS} \
                     tensors in all; save it again"
                );
            }
            // FP8's reader takes only the usual order.
            let is_fp8 = stack.dtype == Dtype::Float(Float::E4m3) || suffix == "_scale_inv";
            for (expert, mut tensor) in stack.unstack().into_iter().enumerate() {
                if is_fp8 && let [inputs, outputs] = tensor.shape[..] {
                    tensor.shape = vec![outputs, inputs];
                    tensor = tensor.with_strides(vec![1, outputs]);
                }
                tensor.name = format!("{mlp}.experts.{expert}.{projection}.{part}");
                tensors.insert(tensor.name.clone(), tensor);
            }
        }
    }
    Ok(())
}

/// The modules whose dense or FP8 stacks are `[experts, hidden, 2 * intermediate]` and
/// `[experts, intermediate, hidden]`. No shapes fit both that and the usual order.
fn transposed_stacks(tensors: &Tensors) -> impl Iterator<Item = &str> {
    tensors.iter().filter_map(|(name, gate_up)| {
        let mlp = name.strip_suffix(".experts.gate_up_proj")?;
        let down = tensors.get(&format!("{mlp}.experts.down_proj"))?;
        let (&[_, hidden, both], &[_, intermediate, outputs]) =
            (&gate_up.shape[..], &down.shape[..])
        else {
            return None;
        };
        let is_dense = matches!(
            gate_up.dtype,
            Dtype::Float(Float::F32 | Float::F16 | Float::Bf16)
        );
        let has_block_scales = tensors.contains_key(&format!("{name}_scale_inv"));
        let is_transposed = hidden == outputs && both == intermediate.saturating_mul(2);
        ((is_dense || has_block_scales) && is_transposed).then_some(mlp)
    })
}
