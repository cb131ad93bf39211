//! Which files hold the weights, and which tensors are in them.

mod names;
mod pickle;
mod safetensors;
mod state_dict;
mod torch;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use ops::{Error, Result, bail, error};

use crate::Folder;
use crate::file::File;
use crate::tensor::Tensor;

#[derive(Clone, Default)]
pub struct Contents {
    pub tensors: BTreeMap<String, Tensor>,
    /// Text that a file keeps beside its tensors.
    pub metadata: BTreeMap<String, String>,
    pub files: Vec<Arc<File>>,
}

struct Container {
    usual_name: &'static str,
    extensions: &'static [&'static str],
    read: fn(&Arc<File>) -> Result<Contents>,
}

/// In order of preference.
const CONTAINERS: &[Container] = &[
    Container {
        usual_name: "model.safetensors",
        extensions: &[".safetensors"],
        read: safetensors::read,
    },
    Container {
        usual_name: "pytorch_model.bin",
        extensions: &[".bin", ".pt", ".pth"],
        read: torch::read,
    },
];

/// Files that training leaves behind, by the start of their names.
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

pub fn is_weights(name: &str) -> bool {
    CONTAINERS
        .iter()
        .any(|container| container.holds_weights(name))
}

/// Reads the headers of the folder's weight files. Gives nothing if it has none, and every file's
/// error if any has one.
pub fn read(
    folder: &Folder,
    warnings: &mut Vec<Error>,
) -> std::result::Result<Option<Contents>, Vec<Error>> {
    if let Some(gguf) = &folder.gguf {
        return Ok(Some(gguf.contents.clone()));
    }
    let mut failure = None;
    // Files under other names count only where no container has its usual ones.
    for (any_name, container) in [false, true].into_iter().flat_map(|any_name| {
        CONTAINERS
            .iter()
            .map(move |container| (any_name, container))
    }) {
        match container.files(folder, any_name, warnings) {
            Ok(index) if index.files.is_empty() => {}
            Ok(index) => return container.read_all(folder, &index).map(Some),
            // An index whose files are all absent is often left over from another container.
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    failure.map_or(Ok(None), |error| Err(vec![error]))
}

type Tensors = BTreeMap<String, Tensor>;

/// The one weight file in a subfolder.
pub fn read_within(folder: &Folder, subfolder: &str) -> Result<Contents> {
    let mut names = CONTAINERS
        .iter()
        .map(|container| (format!("{subfolder}/{}", container.usual_name), container));
    let Some((name, container)) = names.find(|(name, _)| folder.has(name)) else {
        bail!(
            "missing-file",
            "{} lacks {subfolder}/model.safetensors; download it again",
            folder.name
        );
    };
    let file = Arc::new(folder.file(&name)?);
    Ok(Contents {
        files: vec![file.clone()],
        ..(container.read)(&file)?
    })
}

/// An adapter's one file, and the tensors in it.
pub fn read_adapter(folder: &Folder) -> Result<Option<(Arc<File>, Tensors)>> {
    let mut names = CONTAINERS.iter().map(|container| {
        (
            format!("adapter_model{}", container.extensions[0]),
            container,
        )
    });
    let Some((name, container)) = names.find(|(name, _)| folder.has(name)) else {
        return Ok(None);
    };
    let file = Arc::new(folder.file(&name)?);
    Ok(Some((file.clone(), (container.read)(&file)?.tensors)))
}

#[derive(Default)]
struct Index {
    files: BTreeSet<String>,
    /// Each tensor's file, where an index file says.
    homes: BTreeMap<String, String>,
}

impl Container {
    fn holds_weights(&self, name: &str) -> bool {
        self.extensions
            .iter()
            .any(|extension| name.ends_with(extension))
            && !name.contains('/')
            && !NOT_WEIGHTS.iter().any(|start| name.starts_with(start))
    }

    fn index_name(&self) -> String {
        format!("{}.index.json", self.usual_name)
    }

    fn files(&self, folder: &Folder, any_name: bool, warnings: &mut Vec<Error>) -> Result<Index> {
        let index_name = self.index_name();
        if let Some(index) = folder.config(&index_name)? {
            let map = index
                .section("weight_map")?
                .ok_or_else(|| index.invalid("weight_map", "an object"))?;
            let homes = map
                .entries()
                .keys()
                .map(|name| Ok((name.clone(), map.require(name)?)));
            let homes: BTreeMap<String, String> = homes.collect::<Result<_>>()?;
            let files: BTreeSet<String> = homes.values().cloned().collect();
            if files.iter().any(|file| folder.has(file)) {
                return Ok(Index { files, homes });
            }
            if !folder.has(self.usual_name) {
                return Err(self.missing(folder, files.first().map_or("any file", String::as_str)));
            }
            warnings.push(error!(
                "stale-index",
                "none of the files in {index_name} is there, so {} is used; delete the index",
                self.usual_name
            ));
        }
        let is_weights =
            |name: &&str| self.holds_weights(name) && (*name == self.usual_name || any_name);
        Ok(Index {
            files: folder
                .names()
                .filter(is_weights)
                .map(String::from)
                .collect(),
            ..Index::default()
        })
    }

    fn missing(&self, folder: &Folder, file: &str) -> Error {
        error!(
            "missing-shard",
            "{} lacks {file}, which {} names; download it again",
            folder.name,
            self.index_name()
        )
    }

    fn read_all(
        &self,
        folder: &Folder,
        index: &Index,
    ) -> std::result::Result<Contents, Vec<Error>> {
        let read_one = |name: &String| {
            if !folder.has(name) {
                return Err(self.missing(folder, name));
            }
            let file = Arc::new(folder.file(name)?);
            Ok(Contents {
                files: vec![file.clone()],
                ..(self.read)(&file)?
            })
        };
        let mut all = Contents::default();
        let mut errors = Vec::new();
        // Headers on the Hub cost a few round trips each.
        for names in index.files.iter().collect::<Vec<_>>().chunks(8) {
            std::thread::scope(|scope| {
                let readers: Vec<_> = names[1..]
                    .iter()
                    .map(|name| scope.spawn(|| read_one(name)))
                    .collect();
                let rest = readers.into_iter().map(|reader| {
                    reader
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
                });
                for contents in [read_one(names[0])].into_iter().chain(rest) {
                    errors.extend(
                        contents
                            .and_then(|contents| all.merge(contents, index))
                            .err(),
                    );
                }
            });
        }
        errors.extend(names::unstack_experts(&mut all.tensors).err());
        if errors.is_empty() {
            Ok(all)
        } else {
            Err(errors)
        }
    }
}

impl Contents {
    fn merge(&mut self, other: Self, index: &Index) -> Result<()> {
        for (stored_name, tensor) in other.tensors {
            let name = names::usual_name(&stored_name);
            match (self.tensors.get(&name), index.homes.get(&stored_name)) {
                (Some(_), Some(home)) if *home != tensor.file.name => {}
                (Some(first), None) => bail!(
                    "duplicate-tensor",
                    "{first} is also in {}, and no index says which to use; move one of the files \
                     away",
                    tensor.file.name
                ),
                _ => drop(self.tensors.insert(name, tensor)),
            }
        }
        self.metadata.extend(other.metadata);
        self.files.extend(other.files);
        Ok(())
    }
}
