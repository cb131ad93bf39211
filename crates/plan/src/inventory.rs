//! The tensors that a model reads from its checkpoint, and every error in them, not just the first.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use models::{Architecture, StepSize};
use ops::{
    CacheSpec, Error, Float, Footprint, Rank, Result, Role, Source, Stored, WeightSpec, error,
};

use crate::profile::RankProfile;

pub struct InventoryEntry {
    pub name: String,
    /// `None` for a vector.
    pub role: Option<Role>,
    pub stored: Stored,
}

/// It is itself a [`Source`] of the tensors that it found, so many plans cost little more than one.
#[derive(Default)]
pub struct TensorInventory {
    pub entries: Vec<InventoryEntry>,
    pub errors: Vec<Error>,
    /// For [`crate::MemoryProfile::new`].
    pub widths: BTreeSet<usize>,
    indices: HashMap<String, usize>,
    present: HashSet<String>,
}

/// A source that records what is read from it.
struct Recorder<'a> {
    source: &'a dyn Source,
    inventory: Mutex<TensorInventory>,
}

/// An inventory is taken for no particular device.
struct ZeroFootprint;

impl Footprint for ZeroFootprint {
    fn weight(&self, _: &WeightSpec) -> u64 {
        0
    }

    fn tensor(&self, _: usize, _: usize) -> u64 {
        0
    }

    fn workspace(&self, _: &WeightSpec, _: usize) -> u64 {
        0
    }

    fn overhead(&self, _: &CacheSpec, _: usize, _: u64) -> u64 {
        0
    }
}

impl TensorInventory {
    pub fn take(model: &Architecture, source: &dyn Source) -> Self {
        let recorder = Recorder {
            source,
            inventory: Mutex::default(),
        };
        let profile = RankProfile::measure(
            model,
            &recorder,
            &ZeroFootprint,
            Rank::ONLY,
            StepSize {
                rows: 1,
                logit_rows: 1,
            },
        );
        let mut inventory = recorder
            .inventory
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        match profile {
            Ok(profile) => inventory.widths = profile.widths,
            Err(error) => inventory.errors.push(error),
        }
        inventory
    }

    pub fn matrices(&self) -> impl Iterator<Item = (&InventoryEntry, Role)> {
        self.entries
            .iter()
            .filter_map(|entry| Some((entry, entry.role?)))
    }

    fn get(&self, name: &str) -> Result<Stored> {
        let index = self
            .indices
            .get(name)
            .ok_or_else(|| error!("missing-tensor", "{name} could not be read"))?;
        Ok(self.entries[*index].stored.clone())
    }
}

impl Source for TensorInventory {
    fn contains(&self, name: &str) -> bool {
        self.present.contains(name)
    }

    fn matrix(&self, module: &str, _outputs: usize, _inputs: usize, _role: Role) -> Result<Stored> {
        self.get(module)
    }

    fn vector(&self, name: &str, _len: usize) -> Result<Stored> {
        self.get(name)
    }
}

impl Recorder<'_> {
    fn lock(&self) -> MutexGuard<'_, TensorInventory> {
        self.inventory
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// After an error it returns a placeholder, so that loading goes on and finds the other errors.
    fn record(
        &self,
        name: &str,
        role: Option<Role>,
        [outputs, inputs]: [usize; 2],
        found: Result<Stored>,
    ) -> Result<Stored> {
        let mut inventory = self.lock();
        let stored = match found {
            Ok(stored) => stored,
            Err(error) => {
                if !inventory.errors.contains(&error) {
                    inventory.errors.push(error);
                }
                return Ok(Stored::random(
                    "missing",
                    WeightSpec::dense(outputs, inputs, Float::Bf16),
                    0,
                ));
            }
        };
        // A module may serve more than one node.
        if inventory.indices.contains_key(name) {
            return Ok(stored);
        }
        let index = inventory.entries.len();
        inventory.indices.insert(name.into(), index);
        inventory.entries.push(InventoryEntry {
            name: name.into(),
            role,
            stored: stored.clone(),
        });
        Ok(stored)
    }
}

impl Source for Recorder<'_> {
    fn contains(&self, name: &str) -> bool {
        let present = self.source.contains(name);
        if present {
            self.lock().present.insert(name.into());
        }
        present
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        self.record(
            module,
            Some(role),
            [outputs, inputs],
            self.source.matrix(module, outputs, inputs, role),
        )
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        self.record(name, None, [len, 1], self.source.vector(name, len))
    }
}
