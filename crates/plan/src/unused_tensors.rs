//! Tensors that the model does not read. Within a module that runs, one may well be part of its
//! arithmetic.

use std::collections::HashSet;

use ops::error;

use crate::diagnostics::{Diagnostics, Severity};
use crate::model::Model;

/// What runs, by path.
struct Running<'a> {
    /// Projections, embeddings and norms.
    modules: HashSet<&'a str>,
    layers: HashSet<String>,
}

impl<'a> Running<'a> {
    fn of(model: &'a Model) -> Self {
        let mut modules = HashSet::new();
        let mut layers = HashSet::new();
        for entry in &model.inventory.entries {
            let name = entry.name.as_str();
            modules.extend(if entry.role.is_some() {
                Some(name)
            } else {
                name.strip_suffix(".weight")
            });
            layers.extend(layer_of(name).map(String::from));
        }
        // A tied head runs too, on the embedding's weight.
        if let Some(checkpoint) = model.checkpoint.as_ref().filter(|_| model.pooler.is_none()) {
            modules.extend(models::stored_head(checkpoint));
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
    name.match_indices('.').map(|(at, _)| &name[..at])
}

/// The path as far as its first number.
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
    let running = Running::of(model);
    let mut refusals = Vec::new();
    let mut outside = Vec::new();
    for name in checkpoint.unused() {
        let module = parents(name).find(|path| running.modules.contains(path));
        let layer = layer_of(name).filter(|layer| running.layers.contains(*layer));
        let mut left_out = model
            .architecture
            .unused_tensors
            .iter()
            .filter(|part| name.contains(part.as_str()));
        let is_left_out = match layer {
            // Only a part that names this layer counts, since a tower that may be left out may also
            // run.
            Some(layer) => {
                left_out.any(|part| layer_of(part).is_some_and(|own| layer.ends_with(own)))
            }
            None => name.contains("lm_head.") || left_out.next().is_some(),
        };
        match module.or(layer.filter(|_| !is_left_out)) {
            Some(holder) => refusals.push(error!(
                "unknown-format",
                "{name} is not a tensor that this model or its format is known to have, and \
                 {holder} may be wrong without it; use the config that came with these weights, \
                 or the model in a supported format"
            )),
            None if is_left_out => {}
            None => outside.push(name),
        }
    }
    diagnostics.add(Severity::Error, refusals);
    if !outside.is_empty() {
        let finding = error!(
            "unused-tensors",
            "the model that config.json describes does not use {} of the tensors, such as {}; \
             check that it is the right config",
            outside.len(),
            outside[..outside.len().min(3)].join(", ")
        );
        diagnostics.add(Severity::Warning, [finding]);
    }
}
