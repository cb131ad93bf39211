use clap::Subcommand;
use ops::Bytes;

use crate::{Outcome, flags, terminal};

#[derive(Subcommand)]
pub enum Cache {
    /// Show the entries, the most recently used first
    List,
    /// Delete them all
    Clear,
}

impl Cache {
    pub fn run(self) -> Outcome {
        let cache = flags::weight_cache()?
            .ok_or("there is no home folder, and so no cache; set TOKENMILL_CACHE_DIR")?;
        let folder = cache.folder.display();
        if let Self::Clear = self {
            terminal::print(format_args!(
                "freed {} in {folder}\n",
                Bytes(cache.clear()?)
            ));
            return Ok(());
        }
        let entries = cache.entries();
        for entry in &entries {
            let hours = entry.used.elapsed().unwrap_or_default().as_secs_f64() / 3600.0;
            terminal::print(format_args!(
                "{:>11}  used {hours:.1} h ago  {}\n",
                Bytes(entry.bytes),
                entry.label
            ));
        }
        let total = Bytes(entries.iter().map(|entry| entry.bytes).sum());
        terminal::print(format_args!(
            "{total} of at most {} in {folder}\n",
            Bytes(cache.limit)
        ));
        Ok(())
    }
}
