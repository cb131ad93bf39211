//! Writes a quantized model as a compressed-tensors folder.

mod ignore;
mod scheme;
mod shards;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ops::{Error, Float, Result, Weight, bail, error};
pub use scheme::Scheme;
use serde_json::{Value, json};

use self::ignore::ignore_patterns;
use self::shards::OutputTensor;
use crate::checkpoint::LEFTOVERS;
use crate::file::File;
use crate::folder::is_in_part_folder;
use crate::tensor::{Dtype, Tensor};
use crate::{Checkpoint, Config, Folder, is_vocabulary_file};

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
pub struct Export<'a> {
    folder: PathBuf,
    source: &'a Checkpoint,
    scheme: Scheme,
    /// Set once a routed expert is written in another scheme.
    expert_scheme: Option<Scheme>,
    spool: std::fs::File,
    spool_len: u64,
    entries: Vec<Entry>,
    /// The source's tensors that have been copied or replaced.
    handled: BTreeSet<String>,
}

enum Entry {
    Copied(Tensor),
    Spooled {
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        offset: u64,
    },
}

fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Error {
    error!(
        "unwritable-output",
        "cannot write {} ({cause}); free some space, or choose another --output",
        path.display()
    )
}

impl<'a> Export<'a> {
    const SPOOL: &'static str = "tensors.spool";

    /// `folder` must be empty.
    pub fn new(folder: &Path, source: &'a Checkpoint, scheme: Scheme) -> Result<Self> {
        let spool = std::fs::File::create(folder.join(Self::SPOOL))
            .map_err(|cause| unwritable(folder, cause))?;
        Ok(Self {
            folder: folder.into(),
            source,
            scheme,
            expert_scheme: None,
            spool,
            spool_len: 0,
            entries: Vec::new(),
            handled: BTreeSet::new(),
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
        // transformers needs a tiktoken file's class, which is in the model's own code.
        let is_tokenizer_code = name.starts_with("tokenization_") && name.ends_with(".py");
        let (suffixes, file) = match name.split_once('/') {
            Some((_, file)) if is_in_part_folder(name) => (PARTS, file),
            Some(_) => return false,
            None if is_vocabulary_file(name) || is_tokenizer_code => return true,
            None => (COMPANIONS, name),
        };
        !file.starts_with('.') && suffixes.iter().any(|suffix| file.ends_with(suffix))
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

    fn add(&mut self, name: String, dtype: Dtype, shape: Vec<usize>, bytes: &[u8]) -> Result<()> {
        self.entries.push(Entry::Spooled {
            name,
            dtype,
            shape,
            offset: self.spool_len,
        });
        self.spool_len += bytes.len() as u64;
        self.spool
            .write_all(bytes)
            .map_err(|cause| unwritable(&self.folder, cause))
    }

    /// The name of a module's unquantized weight, which may be a bare parameter.
    pub fn weight_name(&self, module: &str) -> String {
        match self.source.tensor(module) {
            Some(_) => module.into(),
            None => format!("{module}.weight"),
        }
    }

    /// Copies a tensor, if the source has it and it is not in the output yet.
    pub fn copy(&mut self, name: &str) -> Result<()> {
        let Some(tensor) = self.source.tensor(name) else {
            return Ok(());
        };
        if !self.handled.insert(name.into()) {
            return Ok(());
        }
        if let Dtype::Other(kind) = tensor.dtype {
            bail!(
                "bad-tensor",
                "{tensor} holds {kind}, which cannot be copied; save the model in 16 bits first"
            );
        }
        let mut copy = tensor.clone();
        copy.name = name.into();
        self.entries.push(Entry::Copied(copy));
        Ok(())
    }

    /// Gives one of the source's tensors new values. It keeps its shape.
    pub fn replace(&mut self, name: &str, float: Float, values: &[f32]) -> Result<()> {
        let tensor = self
            .source
            .tensor(name)
            .ok_or_else(|| self.source.missing(name))?;
        self.handled.insert(name.into());
        let bytes = float.encode_all(values);
        self.add(
            name.into(),
            Dtype::Float(float),
            tensor.shape.clone(),
            &bytes,
        )
    }

    /// Leaves a module's unquantized weight out of the output.
    pub fn omit(&mut self, module: &str) {
        self.handled
            .extend([module.into(), format!("{module}.weight")]);
    }

    /// `weight` must have the form of `scheme`. Only routed experts may have another scheme than
    /// the export's.
    pub fn add_quantized(&mut self, module: &str, weight: &Weight, scheme: Scheme) -> Result<()> {
        if scheme != self.scheme {
            self.expert_scheme = Some(scheme);
        }
        self.omit(module);
        for part in scheme.tensors(weight) {
            self.add(
                format!("{module}.{}", part.suffix),
                part.dtype,
                part.shape,
                &part.bytes,
            )?;
        }
        Ok(())
    }

    /// Copies the rest of the source's tensors, and writes all files.
    pub fn finish(mut self, family: &str, config: &Config, companions: &Companions) -> Result<()> {
        for (name, _) in self.source.tensors() {
            if !LEFTOVERS.iter().any(|suffix| name.ends_with(suffix)) {
                self.copy(name)?;
            }
        }
        let spool_path = self.folder.join(Self::SPOOL);
        let spool = Arc::new(File::local(Self::SPOOL, &spool_path)?);
        let tensors = self.entries.into_iter().map(|entry| match entry {
            Entry::Copied(tensor) => tensor,
            Entry::Spooled {
                name,
                dtype,
                shape,
                offset,
            } => Tensor::new(name, dtype, shape, spool.clone(), offset),
        });
        let tensors = restack_experts(tensors.collect());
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
            self.scheme
                .config(self.expert_scheme, &ignore_patterns(family, &tensors)),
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

/// Puts unquantized experts back into the stacks that the loader took apart, which are the only
/// layout that transformers reads.
fn restack_experts(tensors: Vec<Tensor>) -> Vec<OutputTensor> {
    let stacked_mlps: BTreeSet<String> = tensors
        .iter()
        .filter_map(|tensor| tensor.name.strip_suffix(".experts.0.gate_up_proj.weight"))
        .map(String::from)
        .collect();
    let find_stack = |name: &str| {
        let (mlp, rest) = name.rsplit_once(".experts.")?;
        let (expert, parameter) = rest.split_once('.')?;
        let expert: usize = expert.parse().ok()?;
        let parameter = parameter.replace(".weight", "").replace(".bias", "_bias");
        stacked_mlps
            .contains(mlp)
            .then(|| (format!("{mlp}.experts.{parameter}"), expert))
    };
    let mut outputs = Vec::new();
    let mut stacks = BTreeMap::<String, BTreeMap<usize, Tensor>>::new();
    for tensor in tensors {
        if let Some((stack, expert)) = find_stack(&tensor.name) {
            stacks.entry(stack).or_default().insert(expert, tensor);
        } else {
            outputs.push(OutputTensor::from(tensor));
        }
    }
    for (name, experts) in stacks {
        outputs.push(OutputTensor::stack(name, experts.into_values().collect()));
    }
    outputs
}
