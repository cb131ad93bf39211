//! The `ignore` list of a compressed-tensors config, which names the unquantized modules.

use std::collections::BTreeSet;

use serde_json::Value;

use super::shards::OutputTensor;
use crate::renames::transformers_name;

/// How the name of a stack of experts' last projections may end.
const DOWN_STACKS: [&str; 3] = [
    ".experts.down_proj",
    ".output_linear.weight",
    ".down_proj.weight",
];

/// These are ignored whole, since libraries rename and split the modules within them.
const ENCODERS: [&str; 3] = ["vision_tower", "mm_projector", "multi_modal_projector"];

/// The patterns match under any prefix, since libraries rename the outer modules of a model.
pub fn ignore_patterns(family: &str, tensors: &[OutputTensor]) -> Value {
    let quantized: BTreeSet<&str> = tensors
        .iter()
        .filter_map(|tensor| tensor.name.strip_suffix(".weight_scale"))
        .collect();
    let quantized_patterns: BTreeSet<String> = quantized
        .iter()
        .map(|module| in_any_layer(module))
        .collect();
    let mut patterns = BTreeSet::new();
    for tensor in tensors {
        let mlp = DOWN_STACKS
            .iter()
            .find_map(|suffix| tensor.name.strip_suffix(suffix));
        if let Some(mlp) = mlp.filter(|_| tensor.shape.len() == 3) {
            // vLLM looks a stack up by the names of single experts.
            patterns.insert(format!(r"re:.*{}\.experts(\..*)?$", in_one_layer(mlp)));
        }
        let Some(module) = tensor.name.strip_suffix(".weight") else {
            continue;
        };
        if tensor.shape.len() != 2 || quantized.contains(module) || module == "lm_head" {
            continue;
        }
        if let Some(encoder) = module.split('.').find(|part| ENCODERS.contains(part)) {
            patterns.insert(format!(r"re:.*{encoder}\..*"));
        }
        let pattern = if quantized_patterns.contains(&in_any_layer(module)) {
            in_one_layer
        } else {
            in_any_layer
        };
        for name in [module, &transformers_name(family, module)] {
            patterns.insert(format!("re:.*{}$", pattern(name)));
        }
    }
    ["lm_head".into()].into_iter().chain(patterns).collect()
}

fn in_one_layer(module: &str) -> String {
    without_prefix(module).replace('.', r"\.")
}

fn in_any_layer(module: &str) -> String {
    let parts: Vec<&str> = without_prefix(module)
        .split('.')
        .map(|part| {
            if part.parse::<u32>().is_ok() {
                r"\d+"
            } else {
                part
            }
        })
        .collect();
    parts.join(r"\.")
}

/// transformers may load decoder layers from under any of these prefixes into `model.layers`.
fn without_prefix(module: &str) -> &str {
    let module = module.trim_start_matches("model.");
    let inner = ["language_model.model.", "language_model.", "backbone."]
        .into_iter()
        .find_map(|prefix| module.strip_prefix(prefix));
    inner
        .filter(|rest| rest.starts_with("layers."))
        .unwrap_or(module)
}
