//! Resolves `--runner` and `--convert`: whether a model generates, embeds or classifies.

use checkpoint::Folder;
use config::{Options, Runner};
use models::{Architecture, Task};
use ops::{Result, bail};

use super::modules::Module;
use super::sentence_transformers::MODULES;

pub const POOLING_TYPE_KEYS: [&str; 2] = ["pooling_type", "seq_pooling_type"];

/// Refuses a model whose files give a vector for each token, unless a flag says how to pool
/// them.
pub fn expect_one_vector(
    modules: &[Module],
    gguf_type: Option<&str>,
    options: &Options,
) -> Result<()> {
    let has_pooling_type = POOLING_TYPE_KEYS
        .iter()
        .any(|key| options.pooler_config.raw(key).is_some());
    let lacks_pooling =
        !modules.is_empty() && modules.iter().all(|module| module.kind != "Pooling");
    let cause = match gguf_type {
        _ if has_pooling_type => return Ok(()),
        Some("NONE") => "the file's pooling_type is 0",
        // A cross-encoder lists none either, and may be converted.
        _ if lacks_pooling && options.runner != Runner::Embed => "modules.json lists no Pooling",
        _ => return Ok(()),
    };
    bail!(
        "bad-config",
        "{cause}, so the model gives a vector for each token and none for a text; to pool them \
         all the same, pass --pooler-config '{{\"pooling_type\": \"MEAN\"}}'"
    )
}

pub fn resolve_task(
    folder: &Folder,
    model: &Architecture,
    runner: Runner,
    modules: &[Module],
    gguf_type: Option<&str>,
) -> Result<Task> {
    let is_reranker =
        gguf_type == Some("RANK") || modules.iter().any(|module| module.kind == "LogitScore");
    let embeds = gguf_type.is_some_and(|kind| kind != "NONE") || folder.has(MODULES);
    Ok(match (runner, model.task) {
        (Runner::Generate, declared) if model.is_encoder() || declared == Task::Classify => {
            bail!(
                "cannot-generate",
                "{} gives embeddings or scores, and cannot generate or score text; choose a \
                 language model",
                folder.name
            )
        }
        (Runner::Generate, _) => Task::Generate,
        (Runner::Classify, _) => Task::Classify,
        (Runner::Embed, _) => Task::Embed,
        _ if is_reranker => Task::Classify,
        (Runner::Pooling, Task::Generate) => Task::Embed,
        (Runner::Auto, Task::Generate) if embeds => Task::Embed,
        (Runner::Auto | Runner::Pooling, declared) => declared,
    })
}
