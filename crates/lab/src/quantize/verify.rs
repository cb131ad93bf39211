//! Reads a written model back through the loader that will serve it.

use std::collections::BTreeSet;

use engine::Options;
use ops::{Form, Result, Source, bail};

use crate::layerwise::{Activations, Layerwise, Storage};

/// A hash of what a layer's weights hold, and of their forms.
pub fn fingerprint(model: &Layerwise, index: usize, source: &dyn Source) -> Result<blake3::Hash> {
    let wiring = model.architecture().wiring(source, index)?;
    let mut hasher = blake3::Hasher::new();
    for (name, stored) in wiring.matrices.iter().chain(&wiring.vectors) {
        let weight = stored.read(0..stored.spec.outputs)?;
        hasher.update(format!("{name} {:?} {:?}", weight.spec.form, weight.spec.group).as_bytes());
        hasher
            .update(&weight.codes)
            .update(&weight.zeros)
            .update(bytemuck::cast_slice(&weight.scales));
        if weight.spec.form == Form::Codebook {
            hasher.update(bytemuck::cast_slice(&weight.common.levels));
        }
    }
    Ok(hasher.finalize())
}

/// Fails unless all projections but the `ignored` are quantized, each layer has its fingerprint,
/// and the logits are finite.
pub fn verify(
    options: &Options,
    fingerprints: &[blake3::Hash],
    ignored: &BTreeSet<String>,
    progress: &dyn Fn(usize),
) -> Result<Storage> {
    let written = Layerwise::open(options, Activations::Served)?;
    let storage = written.storage()?;
    let mut states = written.embed(&[&[0]])?;
    if let Some(name) = storage
        .unquantized
        .iter()
        .find(|&name| !ignored.contains(name))
    {
        bail!(
            "internal",
            "{name} was not written quantized; please report this"
        );
    }
    for (index, expected) in fingerprints.iter().enumerate() {
        if written.with_source(|source| fingerprint(&written, index, source))? != *expected {
            bail!(
                "corrupt-output",
                "layer {index} does not read back as it was written; check the disk, and run this \
                 again"
            );
        }
        written.with_source(|source| written.layer(index, source, &mut states, None))?;
        progress(index + 1);
    }
    written
        .head()?
        .score(&states.into_hidden_states(), &[0], &mut Vec::new())?;
    Ok(storage)
}
