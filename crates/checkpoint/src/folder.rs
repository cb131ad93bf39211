use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ops::{Bytes, Result, bail, error};

use crate::file::File;
use crate::gguf::{self, Gguf};
use crate::hub::{self, Found, HubSettings};
use crate::{Config, containers, decode_text, redact};

/// The most that a config, tokenizer or template may hold. The largest tokenizers have about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A model's files: a folder here, or a Hub repository that fills its cache folder as files are
/// asked for.
pub struct Folder {
    /// As the user gave it.
    pub name: String,
    root: PathBuf,
    names: BTreeSet<String>,
    hub: Option<Found>,
    /// It stands in for all of the folder's other files.
    pub(crate) gguf: Option<Gguf>,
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

impl Folder {
    /// Also takes a GGUF file, and a folder or repository with a colon and the end of such a file's
    /// name.
    pub fn open(name: &str, hub: &HubSettings) -> Result<Self> {
        let path = Path::new(name);
        // Such as one of Ollama's blobs.
        if !name.ends_with(".gguf")
            && let Ok(file) = File::local(name, path)
            && file.read(0, 4).is_ok_and(|magic| magic == b"GGUF")
        {
            let gguf = Some(Gguf::open(vec![Arc::new(file)])?);
            return Ok(Self {
                name: name.into(),
                root: path.into(),
                names: BTreeSet::new(),
                hub: None,
                gguf,
            });
        }
        let (mut folder, tag) = match (path.parent().zip(path.file_name()), name.rsplit_once(':')) {
            (Some((parent, file)), _) if name.ends_with(".gguf") && path.is_file() => (
                Self::local(name, Path::new(".").join(parent))?,
                file.to_str(),
            ),
            (_, Some((place, tag)))
                if !path.exists() && (hub::is_repo_name(place) || Path::new(place).is_dir()) =>
            {
                (Self::find(place, Some(tag), hub)?, Some(tag))
            }
            _ => (Self::find(name, None, hub)?, None),
        };
        if tag.is_some()
            || folder.names().any(|name| name.ends_with(".gguf"))
                && !folder.names().any(containers::is_weights)
        {
            let parts = gguf::choose(&folder.name, &folder.with_subfolders(), tag)?;
            let parts = parts
                .iter()
                .map(|part| folder.file(part).map(Arc::new))
                .collect::<Result<_>>()?;
            folder.gguf = Some(Gguf::open(parts)?);
            folder.names = BTreeSet::new();
        }
        Ok(folder)
    }

    /// Repositories keep a large model's parts in a folder of their own.
    fn with_subfolders(&self) -> BTreeSet<String> {
        let within = |folder: &String| {
            let entries = self
                .root
                .join(folder)
                .read_dir()
                .into_iter()
                .flatten()
                .flatten();
            Vec::from_iter(entries.map(|entry| format!("{folder}/{}", entry.file_name().display())))
        };
        self.names
            .iter()
            .flat_map(within)
            .chain(self.names.iter().cloned())
            .collect()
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
        let found = hub::find(hub::Kind::Model, name, hub, |cached| cached.has_model(tag))?;
        let (root, names) = match &found {
            Found::Online(repo) => (repo.folder(), repo.files.clone()),
            Found::Cached(cached) => {
                if let Some(doubt) = cached.doubt(name) {
                    tracing::warn!("{doubt}");
                }
                (cached.snapshot.path(), cached.names())
            }
        };
        Ok(Self {
            name: name.into(),
            root,
            names,
            hub: Some(found),
            gguf: None,
        })
    }

    fn local(name: &str, root: PathBuf) -> Result<Self> {
        let entries = root.read_dir().map_err(|cause| {
            error!("unreadable-file", "cannot read {}: {cause}", root.display())
        })?;
        let names = entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect();
        Ok(Self {
            name: name.into(),
            root,
            names,
            hub: None,
            gguf: None,
        })
    }

    /// Call this once all that is needed has been fetched, so that a failed update leaves the older
    /// copy in use offline.
    pub fn remember_revision(&self) {
        let Some(Found::Online(repo)) = &self.hub else {
            return;
        };
        // The copy must serve every command, since it takes the place of one that may have.
        match if self.is_gguf() {
            Ok(())
        } else {
            repo.fetch_settings()
        } {
            Ok(()) => repo.remember_revision(),
            Err(error) => {
                tracing::warn!("the cached copy of {} is not complete: {error}", self.name)
            }
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.gguf.as_ref().is_some_and(|gguf| gguf.has(name))
            || self.names.contains(name)
            || matches!(&self.hub, Some(Found::Cached(cached)) if !self.is_gguf() && cached.unfetched.contains(name))
            || (name.contains('/') && hub::is_relative(name) && self.root.join(name).exists())
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.names.iter().map(String::as_str)
    }

    pub(crate) fn file(&self, name: &str) -> Result<File> {
        let path = self.root.join(name);
        match &self.hub {
            Some(Found::Online(repo)) if !path.exists() => {
                Ok(File::remote(name, repo.describe(name)?.len, repo.clone()))
            }
            Some(Found::Cached(cached)) if !path.exists() => Err(cached.lacks(&self.name, name)),
            _ => File::local(name, &path),
        }
    }

    pub fn text(&self, name: &str) -> Result<Option<String>> {
        if !self.has(name) {
            if let Some(Found::Online(repo)) = &self.hub
                && !repo.files.contains(name)
            {
                repo.mark_absent(name);
            }
            return Ok(None);
        }
        if let Some(gguf) = &self.gguf {
            return gguf.text(name).map(Some);
        }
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
        decode_text(name, file.read(0, file.len as usize)?).map(Some)
    }

    pub fn config(&self, name: &str) -> Result<Option<Config>> {
        self.text(name)?
            .map(|text| Config::parse(name, &text))
            .transpose()
    }

    /// `config.json`, or why this folder is not a model.
    pub fn model_config(&self) -> Result<Config> {
        let name = &self.name;
        if let Some(config) = self.config("config.json")? {
            return Ok(config);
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
