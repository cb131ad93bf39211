//! The adapters that requests can name. Loading and unloading happen on the caller's thread, and
//! change only what later requests get.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use checkpoint::{Adapter, Config, Folder, HubSettings};
use config::{Invalid, Options};
use executor::AdapterFile;
use models::LoraModule;
use ops::{Result, bail};
use plan::Model;

use super::{Location, LoraAdapter};

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AdapterInfo {
    pub name: String,
    /// Its folder or Hub name.
    pub path: String,
}

pub struct AdapterRegistry {
    entries: Mutex<Vec<Entry>>,
    family: &'static str,
    config: Config,
    modules: BTreeSet<LoraModule>,
    /// `None` without slots.
    max_rank: Option<usize>,
    hub: HubSettings,
}

struct Entry {
    info: AdapterInfo,
    adapter: Arc<LoraAdapter>,
}

impl AdapterRegistry {
    /// It begins with the adapters that the model was loaded with.
    pub(crate) fn new(model: &Model, options: &Options) -> Result<Self> {
        let mut entries = Vec::new();
        for (index, adapter) in model.architecture.adapters.iter().enumerate() {
            let (name, path) = options.adapters[index].clone();
            entries.push(Entry {
                info: AdapterInfo { name, path },
                adapter: Arc::new(LoraAdapter {
                    hash: adapter.content_hash()?,
                    location: Location::Fixed(index),
                }),
            });
        }
        Ok(Self {
            entries: entries.into(),
            family: model.architecture.family,
            config: model.config.clone(),
            modules: model.inventory.lora_modules.clone(),
            max_rank: (options.max_loras > 0).then_some(options.max_lora_rank),
            hub: HubSettings {
                revision: "main".into(),
                ..options.hub.clone()
            },
        })
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// In the order in which they were first loaded.
    pub fn list(&self) -> Vec<AdapterInfo> {
        self.entries()
            .iter()
            .map(|entry| entry.info.clone())
            .collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.entries()
            .iter()
            .map(|entry| entry.info.name.clone())
            .collect()
    }

    pub(crate) fn get(&self, name: &str) -> std::result::Result<Arc<LoraAdapter>, Invalid> {
        if let Some(entry) = self.entries().iter().find(|entry| entry.info.name == name) {
            return Ok(entry.adapter.clone());
        }
        let expected = format!("one of the adapters {:?}", self.names());
        Err(Invalid::value("model", expected, format!("{name:?}")))
    }

    /// The highest rank that `load` takes. `None` if there are no slots.
    pub fn max_rank(&self) -> Option<usize> {
        self.max_rank
    }

    /// The rank that the adapter in a PEFT folder, GGUF file or Hub repository needs.
    pub fn rank_of(&self, name: &str, path: &str) -> Result<usize> {
        Ok(self.open(name, path)?.rank())
    }

    fn open(&self, name: &str, path: &str) -> Result<Adapter> {
        Adapter::open(name, &Folder::open(path, &self.hub)?, &self.config)
    }

    /// Reads and checks an adapter, and then gives it the name. After an error nothing has changed.
    pub fn load(&self, name: &str, path: &str, may_replace: bool) -> Result<()> {
        position_to_replace(&self.entries(), name, may_replace)?;
        let entry = Entry {
            info: AdapterInfo {
                name: name.into(),
                path: path.into(),
            },
            adapter: self.read(name, path)?.into(),
        };
        // Another thread may have taken the name meanwhile.
        let mut entries = self.entries();
        match position_to_replace(&entries, name, may_replace)? {
            Some(index) => entries[index] = entry,
            None => entries.push(entry),
        }
        Ok(())
    }

    /// Returns whether there was such an adapter.
    pub fn unload(&self, name: &str) -> bool {
        let mut entries = self.entries();
        let index = entries.iter().position(|entry| entry.info.name == name);
        index.map(|index| entries.remove(index)).is_some()
    }

    fn read(&self, name: &str, path: &str) -> Result<LoraAdapter> {
        let Some(max_rank) = self.max_rank else {
            bail!(
                "lora-disabled",
                "there is no slot for an adapter; start with --enable-lora"
            );
        };
        let adapter = self.open(name, path)?;
        let rank = adapter.rank();
        if rank > max_rank {
            bail!(
                "lora-rank",
                "the adapter {name:?} has the rank {rank}, which is greater than max_lora_rank \
                 {max_rank}; start with --max-lora-rank {rank}"
            );
        }
        adapter.fetch()?;
        let identity = adapter.identity();
        let file = AdapterFile::write(&adapter, self.family, &self.modules)?;
        let hash = adapter.content_hash()?;
        if adapter.identity() != identity {
            bail!(
                "unreadable-file",
                "the adapter {name:?} changed while it was read; load it once it is written"
            );
        }
        Ok(LoraAdapter {
            hash,
            location: Location::File(file),
        })
    }
}

fn position_to_replace(entries: &[Entry], name: &str, may_replace: bool) -> Result<Option<usize>> {
    let position = entries.iter().position(|entry| entry.info.name == name);
    if position.is_some() && !may_replace {
        bail!(
            "lora-exists",
            "the adapter {name:?} has already been loaded; set load_inplace to replace it"
        );
    }
    Ok(position)
}
