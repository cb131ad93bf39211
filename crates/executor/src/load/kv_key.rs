//! What a model's KV blocks on disk are keyed by, besides their own hashes.

use config::Device;
use cuda::{Gpu, Library};
use ops::Result;
use plan::{Model, PlanReport, device};

use super::cache_key;
use crate::handshake::all_gather;

/// A hash of all that shapes the bytes of a block on any rank, other than what a block's own hash
/// covers: tokens, images, the adapter and the salt. `None` if a file cannot be identified, or
/// there is no use for it.
///
/// Under `mpirun`, all ranks must call it.
pub fn kv_identity(model: &Model, report: &PlanReport) -> Result<Option<[u8; 32]>> {
    if !report.config.cache.has_disk_cache && report.config.parallel.cluster.is_none() {
        return Ok(None);
    }
    let local = local_identity(model, report)?;
    let processes = match &report.config.parallel.cluster {
        Some(cluster) => all_gather(cluster, local)?,
        None => vec![local],
    };
    let processes: Option<Vec<_>> = processes.into_iter().collect();
    Ok(processes.map(|hashes| blake3::hash(hashes.as_flattened()).into()))
}

fn local_identity(model: &Model, report: &PlanReport) -> Result<Option<[u8; 32]>> {
    let config = &report.config;
    let weights = match &model.checkpoint {
        Some(checkpoint) => checkpoint.identity(),
        // Dummy weights follow from their names and formats.
        None => {
            let entries = model.inventory.entries.iter();
            Some(
                entries
                    .map(|entry| format!("{} {:?}", entry.name, entry.stored.spec))
                    .collect(),
            )
        }
    };
    let Some(weights) = weights.zip(cache_key::draft_head(model)) else {
        return Ok(None);
    };
    let layouts: Vec<_> = report.plan.ranks.iter().map(|rank| &rank.cache).collect();
    let parts: &[&dyn std::fmt::Debug] = &[
        &cache_key::build(),
        &weights,
        model.config.entries(),
        &model.architecture.task,
        &config.quantization,
        &config.dtype,
        &config.parallel.tensor_parallel_size,
        &layouts,
        &config.cpu_level,
        &gpus(report)?,
    ];
    Ok(Some(blake3::hash(format!("{parts:?}").as_bytes()).into()))
}

/// The kinds of this process's GPUs, and the versions of the libraries that compute on them.
fn gpus(report: &PlanReport) -> Result<Vec<String>> {
    let mut names = Vec::new();
    if report.config.device != Device::Cpu {
        for ordinal in device::ordinals(&report.config.parallel) {
            names.push(Gpu::open(ordinal)?.to_string());
        }
        names.dedup();
        let libraries = [Library::Driver, Library::Nvrtc, Library::CublasLt];
        names.extend(libraries.map(|library| library.version().unwrap_or_default()));
    }
    Ok(names)
}
