//! Undoes what MLX does to tensors, with nothing read or copied.

use std::collections::BTreeMap;

use ops::{Result, bail};

use super::names;
use crate::tensor::{Dtype, StoredAs, Tensor};

type Tensors = BTreeMap<String, Tensor>;

/// The most experts that a stack is taken apart into.
const MAX_EXPERTS: usize = 4096;

/// The norms of Qwen3-Next and Qwen3.5 that multiply by one more than their weights.
const QWEN_NORMS: [&str; 5] = [
    ".input_layernorm.weight",
    ".post_attention_layernorm.weight",
    "model.norm.weight",
    ".q_norm.weight",
    ".k_norm.weight",
];

/// Signs of a conversion. MLX goes by the same ones, so that it changes no values twice.
pub struct Changes {
    pub turned_convolutions: bool,
    stacked_experts: bool,
}

impl Changes {
    fn added_one(&self, model_type: &str, name: &str) -> bool {
        if model_type.starts_with("qwen3_") {
            self.turned_convolutions && QWEN_NORMS.iter().any(|norm| name.ends_with(norm))
        } else {
            let is_norm = name.contains("norm") && name.ends_with(".weight");
            model_type.starts_with("step3p") && self.stacked_experts && is_norm
        }
    }
}

/// Whether it is a convolution of `[channels, taps, 1]`, where PyTorch has `[channels, 1, taps]`.
pub fn has_taps_second(name: &str, tensor: &Tensor) -> bool {
    matches!(tensor.shape[..], [_, taps, 1] if taps > 1)
        && (name.ends_with("conv1d.weight") || name.ends_with("conv.weight"))
}

/// mlx-vlm wraps every model as a multimodal one's `language_model`, also if it `is_text_only`.
pub fn restore(model_type: &str, is_text_only: bool, tensors: &mut Tensors) -> Result<Changes> {
    let changes = Changes {
        turned_convolutions: tensors
            .iter()
            .any(|(name, tensor)| has_taps_second(name, tensor)),
        stacked_experts: tensors.keys().any(|name| name.contains(".switch_mlp.")),
    };
    let has_linear_gpt2 = model_type == "gpt2"
        && tensors.iter().any(|(name, tensor)| {
            name.ends_with(".c_attn.weight") && tensor.shape.first() > tensor.shape.last()
        });
    for (stored_name, mut tensor) in std::mem::take(tensors) {
        let unwrapped = stored_name
            .strip_prefix("language_model.")
            .filter(|_| is_text_only);
        let name = names::original(model_type, unwrapped.unwrap_or(&stored_name));
        if has_taps_second(&name, &tensor) {
            tensor.shape.swap(1, 2);
        } else if changes.added_one(model_type, &name) {
            tensor.stored_as = StoredAs::PlusOne;
        } else if name.contains(".patch_embed") {
            tensor = with_channels_second(tensor);
        } else if has_linear_gpt2 && name.contains(".c_") && name.ends_with(".weight") {
            tensor = as_conv1d(tensor);
        }
        tensor.name.clone_from(&name);
        if let Some(other) = tensors.insert(name, tensor) {
            bail!(
                "duplicate-tensor",
                "{other} is there under both MLX's name and transformers'; convert the model again"
            );
        }
    }
    if model_type == "granitemoehybrid" {
        join_shared_mlps(tensors);
    }
    unstack_globally_scaled(tensors);
    Ok(changes)
}

/// A patch embedding, in which MLX has the colours last.
fn with_channels_second(mut tensor: Tensor) -> Tensor {
    let [outputs, first, .., 3] = tensor.shape[..] else {
        return tensor;
    };
    if first == 3 || tensor.len() == 0 || tensor.is_strided() {
        return tensor;
    }
    let pixels = tensor.len() / outputs / 3;
    tensor.shape = vec![outputs, 3, pixels];
    tensor.with_strides(vec![3 * pixels, 1, 3])
}

/// GPT-2's dense projections have their inputs first.
fn as_conv1d(mut tensor: Tensor) -> Tensor {
    match (tensor.dtype, &tensor.shape[..]) {
        (Dtype::Float(_), &[outputs, inputs]) if !tensor.is_strided() => {
            tensor.shape = vec![inputs, outputs];
            tensor.with_strides(vec![1, inputs])
        }
        _ => tensor,
    }
}

/// Granite has one projection for the gate and what it gates. Halves that are stored in different
/// ways stay apart, and the whole is then missing.
fn join_shared_mlps(tensors: &mut Tensors) {
    const GATE: &str = ".shared_mlp.gate_proj.";
    let gate_names = Vec::from_iter(tensors.keys().filter(|name| name.contains(GATE)).cloned());
    for gate_name in gate_names {
        let up_name = gate_name.replace(GATE, ".shared_mlp.up_proj.");
        let gate = &tensors[&gate_name];
        let is_alike = |up: &&Tensor| up.dtype == gate.dtype && up.shape == gate.shape;
        let Some(up) = tensors.get(&up_name).filter(is_alike) else {
            continue;
        };
        if gate.shape.is_empty() || gate.len() == 0 {
            continue;
        }
        let mut joined = gate.clone().followed_by(up.clone());
        joined.name = gate_name.replace(GATE, ".shared_mlp.input_linear.");
        tensors.remove(&gate_name);
        tensors.remove(&up_name);
        tensors.insert(joined.name.clone(), joined);
    }
}

/// A weight has one global scale, so experts that each have their own become separate modules.
fn unstack_globally_scaled(tensors: &mut Tensors) {
    let scaled = tensors
        .keys()
        .filter(|name| name.ends_with(".global_scale"));
    let mut mlps =
        Vec::from_iter(scaled.filter_map(|name| Some(name.split_once(".experts.")?.0.to_owned())));
    mlps.dedup();
    for mlp in mlps {
        let prefix = format!("{mlp}.experts.");
        let within = tensors.range(prefix.clone()..);
        let within = within.take_while(|(name, _)| name.starts_with(&prefix));
        let stacks = within.filter(|(name, tensor)| {
            let is_stack = matches!(tensor.shape[..], [1..=MAX_EXPERTS, ..]) && tensor.len() > 0;
            is_stack && !tensor.is_strided() && name.contains("_proj.")
        });
        for stack in Vec::from_iter(stacks.map(|(_, stack)| stack.clone())) {
            tensors.remove(&stack.name);
            for (expert, mut tensor) in stack.unstack().into_iter().enumerate() {
                tensor.name = format!("{prefix}{expert}.{}", &stack.name[prefix.len()..]);
                tensors.insert(tensor.name.clone(), tensor);
            }
        }
    }
}
