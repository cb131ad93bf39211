//! Finds a model's weight files, safetensors or PyTorch, and merges the headers of their shards.

mod index;
mod names;
mod pickle;
mod safetensors;
mod state_dict;
mod torch;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use ops::{Error, Result, bail, error};

use self::index::ShardIndex;
use crate::file::File;
use crate::tensor::Tensor;
use crate::{Folder, mistral};

#[derive(Clone, Default)]
pub struct Contents {
    pub tensors: BTreeMap<String, Tensor>,
    /// String metadata, such as safetensors' `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    pub files: Vec<Arc<File>>,
}

struct Container {
    default_name: &'static str,
    extensions: &'static [&'static str],
    read: fn(&Arc<File>) -> Result<Contents>,
}

/// In order of preference.
const CONTAINERS: &[Container] = &[
    Container {
        default_name: "model.safetensors",
        extensions: &[".safetensors"],
        read: safetensors::read,
    },
    Container {
        default_name: "pytorch_model.bin",
        extensions: &[".bin", ".pt", ".pth"],
        read: torch::read,
    },
];

/// Mistral's own files, which hold the same weights as any others in the folder.
const CONSOLIDATED: Container = Container {
    default_name: "consolidated.safetensors",
    ..CONTAINERS[0]
};

/// Name prefixes of files that hold no model weights, such as training state.
const NOT_WEIGHTS: &[&str] = &[
    ".",
    "adapter_",
    "training_args",
    "optimizer",
    "scheduler",
    "scaler",
    "rng_state",
    "openvino_",
    "tokenizer",
];

/// Headers are read in parallel, since each costs a few round trips on the Hub.
const PARALLEL_READS: usize = 8;

pub fn is_weights(name: &str) -> bool {
    CONTAINERS
        .iter()
        .any(|container| container.holds_weights(name))
}

/// Reads the headers of the folder's weight files. Returns `None` if it has none, and otherwise the
/// errors of all files.
pub fn read(
    folder: &Folder,
    warnings: &mut Vec<Error>,
) -> std::result::Result<Option<Contents>, Vec<Error>> {
    if folder.uses_consolidated() {
        return read_consolidated(folder, warnings).map(Some);
    }
    if let Some(gguf) = &folder.gguf {
        return Ok(Some(gguf.contents.clone()));
    }
    let mut first_error = None;
    // Files with other names count only if no container has files with its default names.
    for any_name in [false, true] {
        for container in CONTAINERS {
            match container.find_shards(folder, any_name, warnings) {
                Ok(index) if index.files.is_empty() => {}
                Ok(index) => return container.read_shards(folder, &index).map(Some),
                // An index whose files are all absent is often left over from another container.
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
    }
    first_error.map_or(Ok(None), |error| Err(vec![error]))
}

fn read_consolidated(
    folder: &Folder,
    warnings: &mut Vec<Error>,
) -> std::result::Result<Contents, Vec<Error>> {
    if !folder.names().any(mistral::is_consolidated) {
        return Err(vec![error!(
            "no-weights",
            "--load-format mistral needs consolidated*.safetensors, which {} lacks; leave the flag \
             out",
            folder.name
        )]);
    }
    let any_name = !folder.has(CONSOLIDATED.default_name);
    let index = CONSOLIDATED.find_shards(folder, any_name, warnings);
    let mut contents = CONSOLIDATED.read_shards(folder, &index.map_err(|error| vec![error])?)?;
    let config = folder.model_config().map_err(|error| vec![error])?;
    contents.tensors = mistral::rename(contents.tensors, &config).map_err(|error| vec![error])?;
    Ok(contents)
}

type Tensors = BTreeMap<String, Tensor>;

/// The one weight file in a subfolder.
pub fn read_subfolder(folder: &Folder, subfolder: &str) -> Result<Contents> {
    for container in CONTAINERS {
        let name = format!("{subfolder}/{}", container.default_name);
        if folder.has(&name) {
            return container.read_file(folder, &name);
        }
    }
    bail!(
        "missing-file",
        "{} lacks {subfolder}/model.safetensors; download it again",
        folder.name
    )
}

/// An adapter's one file, and the tensors in it.
pub fn read_adapter(folder: &Folder) -> Result<Option<(Arc<File>, Tensors)>> {
    for container in CONTAINERS {
        let name = format!("adapter_model{}", container.extensions[0]);
        if folder.has(&name) {
            let file = Arc::new(folder.file(&name)?);
            let tensors = (container.read)(&file)?.tensors;
            return Ok(Some((file, tensors)));
        }
    }
    Ok(None)
}

impl Container {
    fn holds_weights(&self, name: &str) -> bool {
        self.extensions
            .iter()
            .any(|extension| name.ends_with(extension))
            && !name.contains('/')
            && !NOT_WEIGHTS.iter().any(|prefix| name.starts_with(prefix))
    }

    fn index_name(&self) -> String {
        format!("{}.index.json", self.default_name)
    }

    fn find_shards(
        &self,
        folder: &Folder,
        any_name: bool,
        warnings: &mut Vec<Error>,
    ) -> Result<ShardIndex> {
        let index_name = self.index_name();
        if let Some(text) = folder.text(&index_name)? {
            let index = ShardIndex::parse(&index_name, text)?;
            let files = &index.files;
            if files.iter().any(|file| folder.has(file)) {
                return Ok(index);
            }
            // mlx-vlm copies the index of the model that it converts, and shards it anew.
            let is_shard = |name: &str| self.holds_weights(name) && name.starts_with("model-");
            if !(folder.has(self.default_name) || any_name && folder.names().any(is_shard)) {
                return Err(self.missing(folder, files.first().map_or("any file", String::as_str)));
            }
            warnings.push(error!(
                "stale-index",
                "none of the files in {index_name} is there, so the folder's own are used; delete the index"
            ));
        }
        let is_weights = |name: &&str| {
            self.holds_weights(name)
                && (*name == self.default_name || any_name)
                && mistral::is_consolidated(name) == mistral::is_consolidated(self.default_name)
        };
        let files = folder.names().filter(is_weights).map(String::from);
        Ok(ShardIndex::of_files(files.collect()))
    }

    fn missing(&self, folder: &Folder, file: &str) -> Error {
        error!(
            "missing-shard",
            "{} lacks {file}, which {} names; download it again",
            folder.name,
            self.index_name()
        )
    }

    fn read_file(&self, folder: &Folder, name: &str) -> Result<Contents> {
        let file = Arc::new(folder.file(name)?);
        let contents = (self.read)(&file)?;
        Ok(Contents {
            files: vec![file],
            ..contents
        })
    }

    fn read_shards(
        &self,
        folder: &Folder,
        index: &ShardIndex,
    ) -> std::result::Result<Contents, Vec<Error>> {
        let read_shard = |name: &String| {
            if !folder.has(name) {
                return Err(self.missing(folder, name));
            }
            self.read_file(folder, name)
        };
        let mut merged = Contents::default();
        let mut errors = Vec::new();
        let mut add = |shard: Result<Contents>| {
            if let Err(error) = shard.and_then(|shard| merged.merge(shard, index)) {
                errors.push(error);
            }
        };
        for names in Vec::from_iter(&index.files).chunks(PARALLEL_READS) {
            std::thread::scope(|scope| {
                let readers: Vec<_> = names[1..]
                    .iter()
                    .map(|name| scope.spawn(|| read_shard(name)))
                    .collect();
                add(read_shard(names[0]));
                for reader in readers {
                    add(reader
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
                }
            });
        }
        if let Err(error) = names::unstack_experts(&mut merged.tensors) {
            errors.push(error);
        }
        if errors.is_empty() {
            Ok(merged)
        } else {
            Err(errors)
        }
    }
}

impl Contents {
    fn merge(&mut self, other: Self, index: &ShardIndex) -> Result<()> {
        for (stored_name, tensor) in other.tensors {
            let name = names::canonical_name(&stored_name).unwrap_or(stored_name);
            match self.tensors.entry(name) {
                Entry::Vacant(entry) => {
                    entry.insert(tensor);
                }
                Entry::Occupied(mut first) => match index.file_of(&tensor.name)? {
                    Some(file) if *file == tensor.file.name => *first.get_mut() = tensor,
                    Some(_) => {}
                    None => bail!(
                        "duplicate-tensor",
                        "{} is also in {}, and no index says which to use; move one of the files \
                         away",
                        first.get(),
                        tensor.file.name
                    ),
                },
            }
        }
        self.metadata.extend(other.metadata);
        self.files.extend(other.files);
        Ok(())
    }
}
