//! The tensors that a model reads from its checkpoint, and every error in them, not just the first.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use models::{Architecture, LoraModule, Network, StepSize};
use ops::{Error, Float, Form, Result, Role, Source, Stored, WeightSpec, error};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::shapes::{ShapeFinder, Shapes};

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
    pub shapes: Shapes,
    /// Empty unless the model has adapters or slots.
    pub lora_modules: BTreeSet<LoraModule>,
    /// The format of the first quantized matrix.
    pub(crate) quantized_format: Option<&'static str>,
    indices: FxHashMap<String, usize>,
    present: FxHashSet<String>,
}

/// A source that records what is read from it.
struct Recorder<'a> {
    source: &'a dyn Source,
    record: Mutex<Record>,
}

#[derive(Default)]
struct Record {
    inventory: TensorInventory,
    /// Those in the inventory's errors, of which there may be one for each tensor.
    messages: HashSet<String>,
    /// Of the latest matrices, for [`ShapeFinder`].
    roles: Vec<Role>,
}

impl TensorInventory {
    pub fn take(model: &Architecture, source: &dyn Source) -> Self {
        let recorder = Recorder {
            source,
            record: Mutex::default(),
        };
        let take_roles = || std::mem::take(&mut recorder.lock().roles);
        let mut device = ShapeFinder::new(&take_roles);
        let step = StepSize {
            rows: 1,
            logit_rows: 1,
        };
        let network = Network::load(&mut device, &recorder, model, step);
        let mut inventory = std::mem::take(&mut recorder.lock().inventory);
        inventory.shapes = device.shapes;
        match network {
            Ok(network) => inventory
                .lora_modules
                .extend(network.lora_modules().cloned()),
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
    fn lock(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// After an error it returns a placeholder, so that loading goes on and finds the other errors.
    fn record(
        &self,
        name: &str,
        role: Option<Role>,
        [outputs, inputs]: [usize; 2],
        found: Result<Stored>,
    ) -> Result<Stored> {
        let Record {
            inventory,
            messages,
            roles,
        } = &mut *self.lock();
        roles.extend(role);
        let stored = match found {
            Ok(stored) => stored,
            Err(error) => {
                if messages.insert(error.message.clone()) {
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
        let Entry::Vacant(index) = inventory.indices.entry(name.into()) else {
            return Ok(stored);
        };
        index.insert(inventory.entries.len());
        if role.is_some() && !matches!(stored.spec.form, Form::Dense(_)) {
            inventory.quantized_format.get_or_insert(stored.format);
        }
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
            self.lock().inventory.present.insert(name.into());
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
