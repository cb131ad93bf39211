//! Writes a quantized model as a compressed-tensors folder.

mod scheme;
mod shards;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ops::{Error, Float, Result, Weight, bail, error};
pub use scheme::Scheme;
use serde_json::{Value, json};

use crate::checkpoint::LEFTOVERS;
use crate::file::File;
use crate::folder::is_in_part_folder;
use crate::tensor::{Dtype, Tensor};
use crate::{Checkpoint, Config, Folder};

/// What a model needs beside its config and weights, by the end of the files' names.
const COMPANIONS: &[&str] = &[
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
    "processor_config.json",
    "chat_template.json",
    ".jinja",
    "modules.json",
    "config_sentence_transformers.json",
    "sentence_bert_config.json",
    "LICENSE",
    "LICENSE.txt",
    "LICENSE.md",
    "NOTICE",
];

/// The same for its subfolders.
const PARTS: &[&str] = &[".json", ".jinja", ".safetensors", ".bin"];

/// The files that are copied from the source as they are, by name.
pub type Companions = BTreeMap<String, Vec<u8>>;

/// A folder that is being written. New tensors wait in a spool file, since a shard's header comes
/// before them.
pub struct Export {
    folder: PathBuf,
    scheme: Scheme,
    spool: std::fs::File,
    spooled: Vec<Spooled>,
}

struct Spooled {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    len: u64,
}

fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(
        "unwritable-output",
        "cannot write {} ({cause}); free some space, or choose another --output",
        path.display()
    )
}

impl Export {
    const SPOOL: &str = "tensors.spool";

    /// `folder` must be empty.
    pub fn new(folder: &Path, scheme: Scheme) -> Result<Self> {
        let spool = std::fs::File::create(folder.join(Self::SPOOL))
            .map_err(|cause| unwritable(folder, cause))?;
        Ok(Self {
            folder: folder.into(),
            scheme,
            spool,
            spooled: Vec::new(),
        })
    }

    pub fn companions(source: &Folder) -> Result<Companions> {
        let mut companions = Companions::new();
        for name in source
            .names_with_parts()
            .into_iter()
            .filter(|name| Self::is_companion(name))
        {
            let file = source.file(&name)?;
            file.fetch()?;
            companions.insert(name, file.read(0, file.len as usize)?);
        }
        Ok(companions)
    }

    pub fn is_companion(name: &str) -> bool {
        let (ends, file) = match name.split_once('/') {
            Some((_, file)) if is_in_part_folder(name) => (PARTS, file),
            Some(_) => return false,
            None => (COMPANIONS, name),
        };
        !file.starts_with('.') && ends.iter().any(|end| file.ends_with(end))
    }

    /// Whether an export may give this name to a shard or to their index.
    pub fn is_weights(name: &str) -> bool {
        let is_number =
            |text: &str| text.len() == 5 && text.bytes().all(|digit| digit.is_ascii_digit());
        let numbers = name
            .strip_prefix("model-")
            .and_then(|rest| rest.strip_suffix(".safetensors")?.split_once("-of-"));
        matches!(name, "model.safetensors" | "model.safetensors.index.json")
            || numbers.is_some_and(|(number, count)| is_number(number) && is_number(count))
    }

    /// Whether a `config.json` is that of an export.
    pub fn wrote_config(config: &Value) -> bool {
        Scheme::wrote(&config["quantization_config"])
    }

    fn add(&mut self, name: String, dtype: Dtype, shape: &[usize], bytes: Cow<[u8]>) -> Result<()> {
        self.spooled.push(Spooled {
            name,
            dtype,
            shape: shape.into(),
            len: bytes.len() as u64,
        });
        self.spool
            .write_all(&bytes)
            .map_err(|cause| unwritable(&self.folder, cause))
    }

    pub fn add_floats(
        &mut self,
        name: &str,
        float: Float,
        shape: &[usize],
        values: &[f32],
    ) -> Result<()> {
        self.add(
            name.into(),
            Dtype::Float(float),
            shape,
            float.encode_all(values).into(),
        )
    }

    /// `weight` must have the scheme's form.
    pub fn add_quantized(&mut self, module: &str, weight: &Weight) -> Result<()> {
        let tensors = self.scheme.tensors(weight);
        tensors
            .into_iter()
            .try_for_each(|(suffix, dtype, shape, bytes)| {
                self.add(format!("{module}.{suffix}"), dtype, &shape, bytes)
            })
    }

    /// Adds the tensors of `source` that are not in the `replaced` modules and vectors, and the
    /// other files.
    pub fn finish(
        self,
        config: &Config,
        source: &Checkpoint,
        companions: &Companions,
        replaced: &BTreeSet<String>,
    ) -> Result<()> {
        let spool_path = self.folder.join(Self::SPOOL);
        let spool = Arc::new(File::local(Self::SPOOL, &spool_path)?);
        let mut offset = 0;
        let mut tensors = Vec::new();
        for Spooled {
            name,
            dtype,
            shape,
            len,
        } in self.spooled
        {
            tensors.push(Tensor::new(name, dtype, shape, spool.clone(), offset));
            offset += len;
        }
        for (name, tensor) in source.tensors() {
            let is_replaced = replaced.contains(name.strip_suffix(".weight").unwrap_or(name))
                || replaced.contains(name);
            if is_replaced || LEFTOVERS.iter().any(|end| name.ends_with(end)) {
                continue;
            }
            if let Dtype::Other(kind) = tensor.dtype {
                bail!(
                    "bad-tensor",
                    "{tensor} holds {kind}, which cannot be copied; save the model in 16 bits \
                     first"
                );
            }
            let mut copy = tensor.clone();
            copy.name.clone_from(name);
            tensors.push(copy);
        }
        let permissions = self
            .spool
            .metadata()
            .map_err(|cause| unwritable(&spool_path, cause))?
            .permissions();
        shards::write(&self.folder, &tensors, &permissions)?;
        std::fs::remove_file(&spool_path).map_err(|cause| unwritable(&spool_path, cause))?;

        let mut config = config.entries().clone();
        config.shift_remove("compression_config");
        config.insert(
            "quantization_config".into(),
            self.scheme.config(&ignore_patterns(&tensors)),
        );
        write(
            &self.folder.join("config.json"),
            format!("{:#}\n", json!(config)).as_bytes(),
        )?;
        for (name, bytes) in companions {
            write(&self.folder.join(name), bytes)?;
        }
        Ok(())
    }
}

fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let created = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    created
        .and_then(|()| std::fs::write(path, bytes))
        .map_err(|cause| unwritable(path, cause))
}

/// Patterns for the plain matrices, under any prefix, since libraries rename the outer parts of a
/// model.
fn ignore_patterns(tensors: &[Tensor]) -> Value {
    let pattern = |module: &str, in_any_layer: bool| {
        let parts = module.trim_start_matches("model.").split('.');
        let parts: Vec<_> = parts
            .map(|part| {
                if in_any_layer && part.parse::<u32>().is_ok() {
                    r"\d+"
                } else {
                    part
                }
            })
            .collect();
        format!("re:.*{}$", parts.join(r"\."))
    };
    let quantized: BTreeSet<&str> = tensors
        .iter()
        .filter_map(|tensor| tensor.name.strip_suffix(".weight_scale"))
        .collect();
    let taken: BTreeSet<String> = quantized
        .iter()
        .map(|module| pattern(module, true))
        .collect();
    let matrices = tensors
        .iter()
        .filter(|tensor| tensor.shape.len() == 2)
        .filter_map(|tensor| tensor.name.strip_suffix(".weight"));
    let plain = matrices.filter(|module| !quantized.contains(module) && *module != "lm_head");
    let patterns: BTreeSet<String> = plain
        .map(|module| pattern(module, !taken.contains(&pattern(module, true))))
        .collect();
    ["lm_head".into()].into_iter().chain(patterns).collect()
}
