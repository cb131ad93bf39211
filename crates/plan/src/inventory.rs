//! Everything that a model asks of its checkpoint, with every fault and not just the first.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Mutex, PoisonError};

use models::{Architecture, StepSize};
use ops::{
    CacheSpec, Error, Float, Footprint, Rank, Result, Role, Source, Stored, WeightSpec, error,
};

use crate::profile::RankProfile;

pub struct InventoryEntry {
    pub name: String,
    /// Absent for a vector.
    pub role: Option<Role>,
    pub stored: Stored,
}

/// As a source it answers from what it found, so that many plans cost little more than one.
#[derive(Default)]
pub struct TensorInventory {
    pub entries: Vec<InventoryEntry>,
    pub errors: Vec<Error>,
    /// For [`crate::MemoryProfile::new`].
    pub widths: BTreeSet<usize>,
    places: HashMap<String, usize>,
    contained: HashSet<String>,
}

struct Recorder<'a> {
    source: &'a dyn Source,
    inventory: Mutex<TensorInventory>,
}

/// A survey is of no device.
struct Weightless;

impl Footprint for Weightless {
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
        let count = RankProfile::of(
            model,
            &recorder,
            &Weightless,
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
        match count {
            Ok(count) => inventory.widths = count.widths,
            Err(error) => inventory.errors.push(error),
        }
        inventory
    }

    pub fn matrices(&self) -> impl Iterator<Item = (&InventoryEntry, Role)> {
        self.entries
            .iter()
            .filter_map(|entry| Some((entry, entry.role?)))
    }

    fn found(&self, name: &str) -> Result<Stored> {
        let place = self
            .places
            .get(name)
            .ok_or_else(|| error!("missing-tensor", "{name} could not be read"))?;
        Ok(self.entries[*place].stored.clone())
    }
}

impl Source for TensorInventory {
    fn contains(&self, name: &str) -> bool {
        self.contained.contains(name)
    }

    fn matrix(&self, module: &str, _outputs: usize, _inputs: usize, _role: Role) -> Result<Stored> {
        self.found(module)
    }

    fn vector(&self, name: &str, _len: usize) -> Result<Stored> {
        self.found(name)
    }
}

impl Recorder<'_> {
    /// Keeps a fault, and lets the load go on with a stand-in.
    fn record(
        &self,
        name: &str,
        role: Option<Role>,
        [outputs, inputs]: [usize; 2],
        found: Result<Stored>,
    ) -> Result<Stored> {
        let mut inventory = self
            .inventory
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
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
        if inventory.places.contains_key(name) {
            return Ok(stored);
        }
        let place = inventory.entries.len();
        inventory.places.insert(name.into(), place);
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
        let contained = self.source.contains(name);
        if contained {
            self.inventory
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .contained
                .insert(name.into());
        }
        contained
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
