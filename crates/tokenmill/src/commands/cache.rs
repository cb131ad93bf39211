//! `cache`: lists or clears the cache of packed weights.

use clap::Subcommand;
use ops::Bytes;
use weight_cache::WeightCache;

use crate::{CommandResult, flags, terminal};

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Show the entries, the most recently used first
    List,
    /// Delete all entries
    Clear,
}

impl CacheCommand {
    pub fn run(self) -> CommandResult {
        let cache = flags::weight_cache()?
            .ok_or("there is no home folder, and so no cache; set TOKENMILL_CACHE_DIR")?;
        match self {
            Self::List => list(&cache),
            Self::Clear => {
                let freed = Bytes(cache.clear()?);
                terminal::print(format_args!(
                    "freed {freed} in {}\n",
                    cache.folder.display()
                ));
            }
        }
        Ok(())
    }
}

fn list(cache: &WeightCache) {
    let entries = cache.entries();
    for entry in &entries {
        let size = Bytes(entry.bytes);
        let hours = entry.used.elapsed().unwrap_or_default().as_secs_f64() / 3600.0;
        terminal::print(format_args!(
            "{size:>11}  used {hours:.1} h ago  {}\n",
            entry.label
        ));
    }
    let total = Bytes(entries.iter().map(|entry| entry.bytes).sum());
    let limit = Bytes(cache.limit);
    let folder = cache.folder.display();
    terminal::print(format_args!("{total} of at most {limit} in {folder}\n"));
}
