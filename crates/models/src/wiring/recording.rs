//! Finds all that a layer reads from its checkpoint, by loading it onto a device that keeps
//! nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use ops::{CacheSpec, Device, Projection, Rank, Result, Role, Source, Stored};

use super::Wiring;
use crate::{Architecture, Network, StepSize};

type Found = Mutex<BTreeMap<Arc<str>, Stored>>;

/// Adds the vectors and the unquantized matrices, and replaces each part of a module by the whole.
pub fn complete(wiring: &mut Wiring, layer: &Architecture, source: &dyn Source) -> Result<()> {
    let recorder = Recorder {
        source,
        matrices: Found::default(),
        vectors: Found::default(),
    };
    let mut device = NullDevice::default();
    Network::load(
        &mut device,
        &recorder,
        layer,
        StepSize {
            rows: 1,
            logit_rows: 1,
        },
    )?;
    wiring.vectors = recorder
        .vectors
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner);
    let matrices = recorder
        .matrices
        .into_inner()
        .unwrap_or_else(PoisonError::into_inner);
    for (name, matrix) in matrices {
        // A stack of experts reaches the device only in pieces, under their own names.
        if device.modules.contains(&name) {
            wiring.matrices.insert(name, matrix);
        } else {
            wiring.expert_stacks.insert(name);
        }
    }
    Ok(())
}

struct Recorder<'a> {
    source: &'a dyn Source,
    matrices: Found,
    vectors: Found,
}

fn record(found: &Found, name: &str, stored: Stored) -> Stored {
    let stored = stored.named(name);
    found
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .insert(name.into(), stored.clone());
    stored
}

impl Source for Recorder<'_> {
    fn contains(&self, name: &str) -> bool {
        self.source.contains(name)
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        Ok(record(
            &self.matrices,
            module,
            self.source.matrix(module, outputs, inputs, role)?,
        ))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        Ok(record(&self.vectors, name, self.source.vector(name, len)?))
    }
}

#[derive(Default)]
struct NullDevice {
    modules: BTreeSet<Arc<str>>,
}

impl Device for NullDevice {
    type Tensor = ();
    type Vector = ();
    type Linear = ();
    type Cache = ();

    fn rank(&self) -> Rank {
        Rank::ONLY
    }

    fn alloc_tensor(&mut self, _max_rows: usize, _max_columns: usize) -> Result<()> {
        Ok(())
    }

    fn alloc_cache(&mut self, _spec: &CacheSpec, _blocks: usize) -> Result<()> {
        Ok(())
    }

    fn load_vector(&mut self, _values: &Stored) -> Result<()> {
        Ok(())
    }

    fn load_linear(&mut self, projection: Projection) -> Result<()> {
        self.modules.extend(
            projection
                .parts
                .into_iter()
                .map(|part| part.weight.origin.name),
        );
        Ok(())
    }
}
