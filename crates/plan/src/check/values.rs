//! `check --deep`: reads every weight, and finds values that are not finite.

use std::sync::{Mutex, PoisonError};

use config::machine;
use ops::{Error, Result, bail};

use crate::InventoryEntry;

const ROWS_PER_READ: usize = 64;

/// Reads on all cores, and drops each weight once it is read. The errors are in the entries' order.
pub fn check_all(entries: Vec<InventoryEntry>) -> Vec<Error> {
    let queue = Mutex::new(entries.into_iter().enumerate());
    let errors = Mutex::new(Vec::new());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    std::thread::scope(|scope| {
        for _ in 0..machine::threads().unwrap_or(1) {
            scope.spawn(|| {
                while let Some((index, entry)) = next() {
                    if let Err(error) = check_finite(&entry) {
                        let mut errors = errors.lock().unwrap_or_else(PoisonError::into_inner);
                        errors.push((index, error));
                    }
                }
            });
        }
    });
    let mut errors = errors.into_inner().unwrap_or_else(PoisonError::into_inner);
    errors.sort_by_key(|&(index, _)| index);
    errors.into_iter().map(|(_, error)| error).collect()
}

fn check_finite(entry: &InventoryEntry) -> Result<()> {
    let num_rows = entry.stored.spec.outputs;
    for start in (0..num_rows).step_by(ROWS_PER_READ) {
        let end = num_rows.min(start + ROWS_PER_READ);
        let values = entry.stored.rows(start..end).values()?;
        if !values.iter().all(|value| value.is_finite()) {
            bail!(
                "not-finite",
                "{}.weight holds values that are not finite; download or quantize the model again",
                entry.name
            );
        }
    }
    Ok(())
}
