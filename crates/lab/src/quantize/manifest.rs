//! Which files of a folder `quantize` wrote, and so may replace.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use checkpoint::{Companions, Export};
use ops::{Result, bail, error};
use output::{Displaced, Inputs};
use serde_json::{Value, json};

use crate::files::is_model_file;

/// Has the hash of each file that was written.
const MANIFEST: &str = ".tokenmill-manifest.json";
const FORMAT_VERSION: u64 = 1;
const CONFIG: &str = "config.json";
const SOLE_SHARD: &str = "model.safetensors";

pub fn write(folder: &Path) -> Result<()> {
    let failed = |cause| {
        error!(
            "unwritable-output",
            "cannot write in {} ({cause}); free some space",
            folder.display()
        )
    };
    let mut hashes = BTreeMap::new();
    for name in output::visible_names(folder)? {
        for file in files_under(folder, &name) {
            let hash = hash_file(&folder.join(&file)).map_err(failed)?;
            hashes.insert(file, hash);
        }
    }
    let manifest = json!({"format_version": FORMAT_VERSION, "blake3": hashes});
    fs::write(folder.join(MANIFEST), format!("{manifest:#}\n")).map_err(failed)
}

/// The name itself, or the paths of what it holds if it is a subfolder.
fn files_under(folder: &Path, name: &str) -> Vec<String> {
    match folder.join(name).read_dir() {
        Ok(entries) => entries
            .flatten()
            .map(|entry| format!("{name}/{}", entry.file_name().display()))
            .collect(),
        Err(_) => vec![name.into()],
    }
}

fn hash_file(path: &Path) -> io::Result<String> {
    Ok(blake3::Hasher::new()
        .update_reader(fs::File::open(path)?)?
        .finalize()
        .to_string())
}

fn read_json(path: &Path) -> Option<Value> {
    let bytes = fs::read(path.is_file().then_some(path)?).ok()?;
    checkpoint::parse_json("", &checkpoint::decode_text("", bytes).ok()?).ok()
}

/// Which of an earlier run's files a new one may replace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replace {
    Nothing,
    Unchanged,
    /// `compare`'s checkpoints are its own work, which it does again if their weights have changed.
    ChangedWeightsToo,
}

/// What an earlier run left in a folder.
struct PreviousRun<'a> {
    folder: &'a Path,
    manifest: Option<Value>,
    replace: Replace,
}

impl<'a> PreviousRun<'a> {
    fn find(folder: &'a Path, replace: Replace) -> Result<Option<Self>> {
        let manifest = read_json(&folder.join(MANIFEST));
        if manifest
            .as_ref()
            .is_some_and(|manifest| manifest["format_version"] != FORMAT_VERSION)
        {
            bail!(
                "bad-file",
                "{} is from a newer tokenmill; use that, or choose another --output",
                folder.display()
            );
        }
        // A hidden manifest can outlive its model, so the config decides wherever it can be read.
        let is_ours = match read_json(&folder.join(CONFIG)) {
            Some(config) => Export::wrote_config(&config),
            None => manifest.is_some(),
        };
        Ok(is_ours.then_some(Self {
            folder,
            manifest,
            replace,
        }))
    }

    fn has_hash(&self, name: &str, expected: &str) -> bool {
        hash_file(&self.folder.join(name)).is_ok_and(|hash| hash == expected)
    }

    /// A subfolder counts only if all its files do.
    fn wrote(&self, name: &str, companions: &Companions) -> bool {
        let files = files_under(self.folder, name);
        !self.folder.join(name).is_symlink()
            && !files.is_empty()
            && files.iter().all(|file| self.wrote_file(file, companions))
    }

    /// With no manifest, the config and the weights are known by their form, and the copied files
    /// are taken to be those that the new model brings too.
    fn wrote_file(&self, name: &str, companions: &Companions) -> bool {
        if !self
            .folder
            .join(name)
            .symlink_metadata()
            .is_ok_and(|metadata| metadata.is_file())
        {
            return false;
        }
        match &self.manifest {
            Some(manifest)
                if self.replace == Replace::ChangedWeightsToo && Export::is_weights(name) =>
            {
                manifest["blake3"][name].is_string()
            }
            Some(manifest) => manifest["blake3"][name]
                .as_str()
                .is_some_and(|expected| self.has_hash(name, expected)),
            None if name == CONFIG || name == SOLE_SHARD => true,
            // A run writes either one file of weights, or several and their index.
            None if Export::is_weights(name) => !self.folder.join(SOLE_SHARD).exists(),
            None => !name.contains('/') && companions.contains_key(name),
        }
    }

    /// Whether a file that stays may have come with another source, whose template or tokens would
    /// be wrong for this one.
    fn may_be_stale(&self, name: &str, companions: &Companions) -> bool {
        self.manifest.is_none()
            && Export::is_companion(name)
            && is_model_file(name)
            && (!name.ends_with(".jinja") || name == "chat_template.jinja")
            && !companions
                .iter()
                .all(|(name, bytes)| self.has_hash(name, &blake3::hash(bytes).to_string()))
    }
}

/// The files that make way for a model with these companions. Fails if an input or a file of the
/// user's would have to.
pub fn displaced(
    folder: &Path,
    companions: &Companions,
    replace: Replace,
    inputs: &Inputs,
) -> Result<Displaced> {
    let shown = folder.display();
    let names = output::visible_names(folder)?;
    let earlier = PreviousRun::find(folder, replace)?;
    let force = replace != Replace::Nothing;
    let mut displaced = Displaced::default();
    for name in &names {
        let is_needed = companions
            .keys()
            .any(|path| path.split('/').next() == Some(name));
        if earlier
            .as_ref()
            .is_some_and(|earlier| earlier.wrote(name, companions))
        {
            for file in files_under(folder, name) {
                inputs.protect(&folder.join(file))?;
            }
            displaced.removed.push(name.clone());
        } else if name == CONFIG || Export::is_weights(name) || is_needed {
            bail!(
                "output-exists",
                "{} is not as quantize wrote it, so not even --force replaces it; move it away, \
                 or choose another --output",
                folder.join(name).display()
            );
        } else if earlier
            .as_ref()
            .is_some_and(|earlier| earlier.may_be_stale(name, companions))
        {
            inputs.protect(&folder.join(name))?;
            let mut aside = format!("{name}.old");
            while names.contains(&aside) {
                aside += ".old";
            }
            displaced.renamed.push((name.clone(), aside));
        }
    }
    if earlier.is_none() && names.iter().any(|name| folder.join(name).is_dir()) {
        bail!(
            "output-exists",
            "{shown} holds more than a model's files, and no model; name a new folder in it"
        );
    }
    if !force && !displaced.removed.is_empty() {
        bail!(
            "output-exists",
            "{shown} already holds a model; pass --force to replace it, or choose another --output"
        );
    }
    if !force && !names.is_empty() {
        bail!(
            "output-exists",
            "{shown} is not empty; pass --force to write beside its files, or choose another \
             --output"
        );
    }
    if folder.join(MANIFEST).exists() {
        displaced.removed.push(MANIFEST.into());
    }
    Ok(displaced)
}
