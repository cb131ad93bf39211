//! The key and the label of a model's entries in the weight cache.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use config::Options;
use ops::Rank;
use plan::{Model, ResolvedConfig};

/// An entry with the same label is for an older state of the same files, and is replaced.
pub fn label(model: &Model, options: &Options, config: &ResolvedConfig, rank: Rank) -> String {
    let mut hasher = DefaultHasher::new();
    config.parallel.pipeline_parallel_size.hash(&mut hasher);
    std::path::absolute(&options.model).ok().hash(&mut hasher);
    options.hub.revision.hash(&mut hasher);
    config.dtype.hash(&mut hasher);
    options.hf_overrides.entries().hash(&mut hasher);
    options.adapters.hash(&mut hasher);
    model.architecture.lora_slots.hash(&mut hasher);
    model.pooler.is_some().hash(&mut hasher);
    model.architecture.draft_head.is_some().hash(&mut hasher);
    let hash = hasher.finish() as u16;
    let name = &options.model;
    let method = options.quantization.as_deref().unwrap_or("as stored");
    let level = config.cpu_level.name();
    let Rank { index, count } = rank;
    format!("{name} ({method}, rank {index} of {count}, {level}) {hash:04x}")
}

/// All that affects the ranks' packed weights. `None` for dummy weights.
pub fn identity(model: &Model, config: &ResolvedConfig) -> Option<String> {
    let build = build();
    let level = config.cpu_level;
    let parallelism = (
        config.parallel.tensor_parallel_size,
        config.parallel.pipeline_parallel_size,
    );
    let flags = (
        config.quantization,
        config.dtype,
        model.mm_processor.is_some(),
        model.architecture.task,
        model.architecture.lora_slots,
    );
    let hf_config = model.config.entries();
    let files = model.checkpoint.as_ref()?.identity()?;
    let mut adapters = Vec::new();
    for adapter in &model.architecture.adapters {
        adapters.push(adapter.identity()?);
    }
    let head = draft_head(model)?;
    Some(format!(
        "{build} {level:?} {parallelism:?} {flags:?} {hf_config:?} {files} {adapters:?} {head}"
    ))
}

/// All that a draft head adds to the model. `None` if its files cannot be identified.
pub fn draft_head(model: &Model) -> Option<String> {
    let graph = format!("{:?}", model.architecture.draft_head);
    let graph = blake3::hash(graph.as_bytes());
    Some(match &model.head_checkpoint {
        Some(head) => format!(
            "{graph} {:?} {}",
            head.quantization,
            head.checkpoint.identity()?
        ),
        None => graph.to_string(),
    })
}

/// Two builds of one version may pack or compute differently.
pub fn build() -> String {
    let program = program_file().and_then(|path| path.metadata().ok());
    let stamp = program.map(|file| (file.len(), file.mtime(), file.mtime_nsec()));
    format!("{} {stamp:?}", env!("CARGO_PKG_VERSION"))
}

/// The file that holds this code, which under Python is not the process's executable.
fn program_file() -> Option<PathBuf> {
    let address = program_file as fn() -> _ as usize;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mapped_file = maps.lines().find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let start = usize::from_str_radix(start, 16).ok()?;
        let end = usize::from_str_radix(end, 16).ok()?;
        let path = &line[line.find('/')?..];
        (start..end).contains(&address).then(|| path.into())
    });
    mapped_file.or_else(|| std::env::current_exe().ok())
}
