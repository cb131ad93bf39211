//! Gives tensors the names that models ask for, where a library saves them under others.

use ops::{Result, bail};

use super::Tensors;

const MAX_TENSORS: usize = 1 << 18;

pub fn usual_name(stored: &str) -> String {
    // torch.compile's wrapper leaves its name on every tensor, and the first BERTs kept
    // TensorFlow's names.
    stored
        .trim_start_matches("_orig_mod.")
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias")
}

/// gpt-oss stacks its experts' weights, biases and scales, each in a layout of its own. This gives
/// each expert a module.
pub fn unstack_experts(tensors: &mut Tensors) -> Result<()> {
    let stacks = tensors
        .keys()
        .filter_map(|name| name.strip_suffix("_bias")?.rsplit_once(".experts."));
    let stacks: Vec<(String, String)> = stacks
        .filter(|(_, own)| !own.contains('.'))
        .map(|(mlp, own)| (mlp.into(), own.into()))
        .collect();
    for (mlp, projection) in stacks {
        for (end, part) in [
            ("", "weight"),
            ("_bias", "bias"),
            ("_blocks", "blocks"),
            ("_scales", "scales"),
        ] {
            let Some(stack) = tensors.remove(&format!("{mlp}.experts.{projection}{end}")) else {
                continue;
            };
            if stack.shape.len() < 2
                || stack.len() == 0
                || tensors.len() + stack.shape[0] > MAX_TENSORS
                || stack.is_scattered()
            {
                bail!(
                    "bad-tensor",
                    "{stack} must be a contiguous stack of experts, with at most {MAX_TENSORS} \
                     tensors in all; save it again"
                );
            }
            for (expert, mut piece) in stack.unstack().into_iter().enumerate() {
                piece.name = format!("{mlp}.experts.{expert}.{projection}.{part}");
                tensors.insert(piece.name.clone(), piece);
            }
        }
    }
    Ok(())
}
