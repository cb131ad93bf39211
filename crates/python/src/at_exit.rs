//! Flushes prefixes to disk as the interpreter exits, since it need not drop the engines.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use pyo3::prelude::*;
use server::OfflineEngine;

/// Each with the process that has its threads, which a fork leaves behind.
static ENGINES: Mutex<Vec<(u32, Weak<OfflineEngine>)>> = Mutex::new(Vec::new());

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    let flush = wrap_pyfunction!(flush_prefixes, module)?;
    let atexit = module.py().import("atexit")?;
    atexit.call_method1("register", (flush,)).map(drop)
}

pub fn track(local: OfflineEngine) -> Arc<OfflineEngine> {
    let local = Arc::new(local);
    let mut engines = ENGINES.lock().unwrap_or_else(PoisonError::into_inner);
    engines.retain(|(_, engine)| engine.strong_count() > 0);
    engines.push((std::process::id(), Arc::downgrade(&local)));
    local
}

#[pyfunction]
fn flush_prefixes(python: Python) {
    let engines = std::mem::take(&mut *ENGINES.lock().unwrap_or_else(PoisonError::into_inner));
    for (process, local) in engines {
        if process == std::process::id()
            && let Some(local) = local.upgrade()
        {
            python.detach(|| local.engine().flush_prefixes());
        }
    }
}
