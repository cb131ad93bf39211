//! Renames tensors to the names that models ask for.

use ops::{Result, bail};

use super::Tensors;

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

/// Splits gpt-oss's stacked expert weights, biases and scales into a module for each expert.
pub fn unstack_experts(tensors: &mut Tensors) -> Result<()> {
    let stacks = tensors
        .keys()
        .filter_map(|name| name.strip_suffix("_bias")?.rsplit_once(".experts."));
    let stacks: Vec<(String, String)> = stacks
        .filter(|(_, projection)| !projection.contains('.'))
        .map(|(mlp, projection)| (mlp.into(), projection.into()))
        .collect();
    for (mlp, projection) in stacks {
        for (suffix, part) in [
            ("", "weight"),
            ("_bias", "bias"),
            ("_blocks", "blocks"),
            ("_scales", "scales"),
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
            for (expert, mut tensor) in stack.unstack().into_iter().enumerate() {
                tensor.name = format!("{mlp}.experts.{expert}.{projection}.{part}");
                tensors.insert(tensor.name.clone(), tensor);
            }
        }
    }
    Ok(())
}
