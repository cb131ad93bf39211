//! The `ignore` list of a compressed-tensors config, which names the unquantized modules.

use std::collections::BTreeSet;

use serde_json::Value;

use super::shards::OutputTensor;

/// The patterns match under any prefix, since libraries rename the outer modules of a model.
pub fn ignore_patterns(tensors: &[OutputTensor]) -> Value {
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
        if let Some(mlp) = tensor.name.strip_suffix(".experts.down_proj") {
            // vLLM looks a stack up by the names of single experts.
            patterns.insert(format!(r"re:.*{}\.experts(\..*)?$", in_one_layer(mlp)));
        }
        let Some(module) = tensor.name.strip_suffix(".weight") else {
            continue;
        };
        if tensor.shape.len() != 2 || quantized.contains(module) || module == "lm_head" {
            continue;
        }
        let mut pattern = in_any_layer(module);
        if quantized_patterns.contains(&pattern) {
            pattern = in_one_layer(module);
        }
        patterns.insert(format!("re:.*{pattern}$"));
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
    match module.split_once('.') {
        Some(("language_model" | "backbone", rest)) if rest.starts_with("layers.") => rest,
        _ => module,
    }
}
