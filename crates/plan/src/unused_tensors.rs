//! Checks the tensors that the model does not read. One inside a module that runs is an error,
//! because it may be part of that module's arithmetic.

use ops::error;
use rustc_hash::FxHashSet;

use crate::diagnostics::{Diagnostics, Severity};
use crate::model::Model;

/// The paths of the modules and layers that run.
struct UsedModules<'a> {
    /// Projections, embeddings and norms.
    modules: FxHashSet<&'a str>,
    layers: FxHashSet<String>,
}

impl<'a> UsedModules<'a> {
    fn new(model: &'a Model) -> Self {
        let mut modules = FxHashSet::default();
        let mut layers = FxHashSet::default();
        for entry in &model.inventory.entries {
            let name = entry.name.as_str();
            if entry.role.is_some() {
                modules.insert(name);
            } else if let Some(module) = name.strip_suffix(".weight") {
                modules.insert(module);
            }
            if let Some(layer) = layer_of(name)
                && !layers.contains(layer)
            {
                layers.insert(layer.to_owned());
            }
        }
        // A tied head runs too, on the embedding's weight.
        if model.pooler.is_none()
            && let Some(checkpoint) = &model.checkpoint
            && let Some(head) = models::stored_head(checkpoint)
        {
            modules.insert(head);
        }
        // GGUF's tensors keep their own names where transformers has none for them.
        if model.folder.is_gguf() {
            layers.extend((0..model.architecture.num_layers()).map(|layer| format!("blk.{layer}")));
        }
        Self { modules, layers }
    }
}

/// The paths that a tensor lies within, from the outermost.
fn parents(name: &str) -> impl Iterator<Item = &str> {
    name.match_indices('.').map(|(index, _)| &name[..index])
}

/// The path up to its first number, such as `model.layers.3`.
fn layer_of(name: &str) -> Option<&str> {
    parents(name).find(|path| {
        path.rsplit('.')
            .next()
            .is_some_and(|last| last.parse::<usize>().is_ok())
    })
}

pub fn report(model: &Model, diagnostics: &mut Diagnostics) {
    let Some(checkpoint) = &model.checkpoint else {
        return;
    };
    let candidates = checkpoint.unused();
    if candidates.is_empty() {
        return;
    }
    let used = UsedModules::new(model);
    let mut errors = Vec::new();
    let mut unused = Vec::new();
    for name in candidates {
        let module = parents(name).find(|path| used.modules.contains(path));
        let layer = layer_of(name).filter(|layer| used.layers.contains(*layer));
        let mut ignored = model
            .architecture
            .unused_tensors
            .iter()
            .filter(|pattern| name.contains(pattern.as_str()));
        let is_ignored = match layer {
            // Only a pattern that names this layer counts, since an optional vision encoder may
            // also be running.
            Some(layer) => ignored
                .any(|pattern| layer_of(pattern).is_some_and(|suffix| layer.ends_with(suffix))),
            None => name.contains("lm_head.") || ignored.next().is_some(),
        };
        match module.or(layer.filter(|_| !is_ignored)) {
            Some(owner) => errors.push(error!(
                "unknown-format",
                "{name} is not a tensor that this model or its format is known to have, and \
                 {owner} may be wrong without it; use the config that came with these weights, \
                 or the model in a supported format"
            )),
            None if is_ignored => {}
            None => unused.push(name),
        }
    }
    diagnostics.add(Severity::Error, errors);
    if !unused.is_empty() {
        let warning = error!(
            "unused-tensors",
            "the model that config.json describes does not use {} of the tensors, such as {}; \
             check that it is the right config",
            unused.len(),
            unused[..unused.len().min(3)].join(", ")
        );
        diagnostics.warning(warning);
    }
}
