//! Resolves a model's name to its files: a local folder, a GGUF file or a Hub repository.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ops::{Bytes, Result, bail, error};

use crate::file::File;
use crate::gguf::{self, Gguf, GgufAdapter};
use crate::hub::{self, HubSettings, Resolved};
use crate::{Config, Layout, TokenizerMode, containers, decode_text, mistral, redact};

/// The limit for a config, tokenizer or template. The largest tokenizers have about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Which files to read, of a model that has both transformers' and Mistral's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Formats {
    pub config: Layout,
    pub load: Layout,
    pub tokenizer: TokenizerMode,
}

impl Formats {
    /// An export has transformers' config and weights, and its source's tokenizer files.
    pub fn of_export(self) -> Self {
        Self {
            tokenizer: self.tokenizer,
            ..Self::default()
        }
    }
}

/// A model's files. Those of a Hub repository are downloaded to its cache folder on demand.
pub struct Folder {
    /// As the user gave it.
    pub name: String,
    root: PathBuf,
    names: BTreeSet<String>,
    hub: Option<Resolved>,
    /// If present, it replaces all of the folder's other files.
    pub(crate) gguf: Option<Gguf>,
    pub(crate) formats: Formats,
    /// Decided once, since downloads change what it depends on.
    pub(crate) prefers_consolidated: bool,
}

/// Whether a subfolder is part of a model: its named chat templates, or a sentence-transformers
/// module such as `1_Pooling`.
pub fn is_part_folder(name: &str) -> bool {
    name == "additional_chat_templates"
        || name
            .split_once('_')
            .is_some_and(|(index, _)| index.parse::<u8>().is_ok())
}

pub(crate) fn is_in_part_folder(path: &str) -> bool {
    path.split_once('/')
        .is_some_and(|(folder, name)| is_part_folder(folder) && !name.contains('/'))
}

fn is_peft_weights(name: &str) -> bool {
    name.starts_with("adapter_model.") && !name.ends_with(".gguf")
}

impl Folder {
    /// `name` may also be a GGUF file, or `FOLDER:TAG` or `REPOSITORY:TAG` with a tag such as
    /// `Q4_K_M`.
    pub fn open(name: &str, hub: &HubSettings) -> Result<Self> {
        let path = Path::new(name);
        // A GGUF file without the extension, such as one of Ollama's blobs.
        if !name.ends_with(".gguf")
            && let Ok(file) = File::local(name, path)
            && file.read(0, 4).is_ok_and(|magic| magic == b"GGUF")
        {
            return Ok(Self {
                gguf: Some(Gguf::open(vec![Arc::new(file)])?),
                ..Self::new(name, path.into(), BTreeSet::new())
            });
        }
        let (mut folder, tag) = Self::find_with_tag(name, hub)?;
        let has_only_gguf = folder.names().any(|name| name.ends_with(".gguf"))
            && !folder
                .names()
                .any(|name| containers::is_weights(name) || is_peft_weights(name));
        if tag.is_some() || has_only_gguf {
            let mut shards = Vec::new();
            for shard in gguf::choose(&folder.name, &folder.with_subfolders(), tag)? {
                shards.push(Arc::new(folder.file(&shard)?));
            }
            folder.gguf = Some(Gguf::open(shards)?);
            folder.names = BTreeSet::new();
        }
        folder.prefers_consolidated = folder.has_only_consolidated_at_hand();
        Ok(folder)
    }

    fn new(name: &str, root: PathBuf, names: BTreeSet<String>) -> Self {
        Self {
            name: name.into(),
            root,
            names,
            hub: None,
            gguf: None,
            formats: Formats::default(),
            prefers_consolidated: false,
        }
    }

    pub fn with_formats(self, formats: Formats) -> Self {
        Self { formats, ..self }
    }

    /// Also returns what selects a GGUF file in the folder: a tag, or the file's name.
    fn find_with_tag<'a>(name: &'a str, hub: &HubSettings) -> Result<(Self, Option<&'a str>)> {
        let path = Path::new(name);
        if name.ends_with(".gguf")
            && path.is_file()
            && let Some(parent) = path.parent()
            && let Some(file) = path.file_name()
        {
            return Ok((
                Self::local(name, Path::new(".").join(parent))?,
                file.to_str(),
            ));
        }
        if let Some((model, tag)) = name.rsplit_once(':')
            && !path.exists()
            && (hub::is_repo_name(model) || Path::new(model).is_dir())
        {
            return Ok((Self::find(model, Some(tag), hub)?, Some(tag)));
        }
        Ok((Self::find(name, None, hub)?, None))
    }

    /// Its files' names, with those one level down, where repositories keep large GGUF shards.
    fn with_subfolders(&self) -> BTreeSet<String> {
        let mut names = self.names.clone();
        for folder in &self.names {
            let Ok(entries) = self.root.join(folder).read_dir() else {
                continue;
            };
            for entry in entries.flatten() {
                names.insert(format!("{folder}/{}", entry.file_name().display()));
            }
        }
        names
    }

    /// Its files' names, with those of its subfolders' files that are part of the model.
    pub(crate) fn names_with_parts(&self) -> BTreeSet<String> {
        let mut names = self.with_subfolders();
        names.retain(|name| !name.contains('/') || is_in_part_folder(name));
        names
    }

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    pub(crate) fn gguf_adapter(&self) -> Option<&GgufAdapter> {
        self.gguf.as_ref()?.adapter.as_ref()
    }

    fn find(name: &str, tag: Option<&str>, hub: &HubSettings) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            return Self::local(name, path.into());
        }
        if path.exists() {
            bail!(
                "not-a-model",
                "{name} is a file; give the folder that holds it and its config.json"
            );
        }
        let shown = redact(name);
        if name.ends_with(".gguf") {
            bail!(
                "missing-file",
                "there is no file {shown:?}; for one on the Hub, write OWNER/REPOSITORY:Q4_K_M"
            );
        }
        if !hub::is_repo_name(name) {
            bail!(
                "not-a-model",
                "{shown:?} is neither a folder here nor a Hub name such as \
                 HuggingFaceTB/SmolLM2-135M-Instruct"
            );
        }
        let found = hub::find(hub::RepoType::Model, name, hub, |cached| {
            cached.has_model(tag)
        })?;
        let (root, names) = match &found {
            Resolved::Online(repo) => (repo.folder(), repo.files.clone()),
            Resolved::Cached(cached) => {
                if let Some(warning) = cached.completeness_warning(name) {
                    tracing::warn!("{warning}");
                }
                (cached.snapshot.path(), cached.names())
            }
        };
        Ok(Self {
            hub: Some(found),
            ..Self::new(name, root, names)
        })
    }

    fn local(name: &str, root: PathBuf) -> Result<Self> {
        let entries = root.read_dir().map_err(|cause| {
            error!("unreadable-file", "cannot read {}: {cause}", root.display())
        })?;
        let names = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        Ok(Self::new(name, root, names))
    }

    /// Call this once all that is needed has been fetched, so that a failed update leaves the older
    /// copy in use offline.
    pub fn remember_revision(&self) {
        let Some(Resolved::Online(repo)) = &self.hub else {
            return;
        };
        // This snapshot replaces the older one for every command, so it needs all config files.
        if !self.is_gguf()
            && let Err(error) = repo.fetch_config_files()
        {
            tracing::warn!("the cached copy of {} is not complete: {error}", self.name);
            return;
        }
        repo.remember_revision();
    }

    pub fn has(&self, name: &str) -> bool {
        let is_known = match (&self.gguf, &self.hub) {
            (Some(gguf), _) => gguf.has(name),
            (None, Some(Resolved::Cached(cached))) => cached.unfetched.contains(name),
            (None, _) => false,
        };
        is_known
            || self.names.contains(name)
            || (name.contains('/') && hub::is_relative(name) && self.root.join(name).exists())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    /// Its files' names, with those that a cached copy is known to lack.
    pub(crate) fn listing(&self) -> BTreeSet<String> {
        match &self.hub {
            Some(Resolved::Cached(cached)) if !self.is_gguf() => &self.names | &cached.unfetched,
            _ => self.names.clone(),
        }
    }

    /// Whether the file needs no download.
    pub(crate) fn is_at_hand(&self, name: &str) -> bool {
        self.root.join(name).exists()
    }

    pub(crate) fn file(&self, name: &str) -> Result<File> {
        let path = self.root.join(name);
        match &self.hub {
            Some(Resolved::Online(repo)) if !path.exists() => Ok(File::remote(
                name,
                repo.file_metadata(name)?.len,
                repo.clone(),
            )),
            Some(Resolved::Cached(cached)) if !path.exists() => {
                Err(cached.missing_file(&self.name, name))
            }
            _ => File::local(name, &path),
        }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.has(name) {
            if let Some(Resolved::Online(repo)) = &self.hub
                && !repo.files.contains(name)
            {
                repo.mark_absent(name);
            }
            return Ok(None);
        }
        if let Some(gguf) = &self.gguf {
            return gguf.text(name).map(Some);
        }
        decode_text(name, self.bytes(name)?).map(Some)
    }

    /// The whole of a file that is not weights.
    pub(crate) fn bytes(&self, name: &str) -> Result<Vec<u8>> {
        let file = self.file(name)?;
        if file.len > MAX_TEXT_BYTES {
            bail!(
                "bad-file",
                "{name} has {}, over the limit of {}",
                Bytes(file.len),
                Bytes(MAX_TEXT_BYTES)
            );
        }
        file.fetch()?;
        file.read(0, file.len as usize)
    }

    pub fn config(&self, name: &str) -> Result<Option<Config>> {
        match self.text(name)? {
            Some(text) => Config::parse(name, &text).map(Some),
            None => Ok(None),
        }
    }

    pub fn has_model_config(&self) -> bool {
        self.has("config.json") || self.uses_params()
    }

    /// `config.json` or what `params.json` amounts to, or why this folder is not a model.
    pub fn model_config(&self) -> Result<Config> {
        if self.uses_params() {
            return self.mistral_config();
        }
        let name = &self.name;
        if let Some(config) = self.config("config.json")? {
            return Ok(config);
        }
        if self.has(mistral::PARAMS) {
            bail!(
                "missing-file",
                "{name} has Mistral's params.json and no config.json; leave out --config-format hf"
            );
        }
        if self.gguf_adapter().is_some() {
            bail!(
                "adapter-as-model",
                "{name} is a LoRA adapter, not a model. Serve its base with --enable-lora \
                 --lora-modules NAME={name}"
            );
        }
        if let Some(adapter) = self.config("adapter_config.json")? {
            let base = adapter.or("base_model_name_or_path", String::from("its base model"))?;
            bail!(
                "adapter-as-model",
                "{name} is a LoRA adapter for {base}, not a model: it has adapter_config.json and \
                 no config.json. Serve the base with --enable-lora --lora-modules NAME={name}"
            );
        }
        bail!(
            "missing-file",
            "{name} has no config.json; give the folder that holds the model's config and weights"
        )
    }
}
