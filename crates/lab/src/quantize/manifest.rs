//! Which files of a folder `quantize` wrote, and so may replace.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use checkpoint::{Companions, Export};
use ops::{Result, bail, error};
use output::{Displaced, Inputs};
use serde_json::{Value, json};

use crate::files::is_model_file;

/// Has the hash of each file that was copied from the source. The config and the weights are known by their form.
const MANIFEST: &str = ".tokenmill-manifest.json";
const FORMAT_VERSION: u64 = 1;
const CONFIG: &str = "config.json";
const SOLE_SHARD: &str = "model.safetensors";

pub fn write(folder: &Path, companions: &Companions) -> Result<()> {
    let hashes: BTreeMap<_, _> = companions.iter().map(|(name, bytes)| (name, hash(bytes))).collect();
    let manifest = json!({"format_version": FORMAT_VERSION, "blake3": hashes});
    fs::write(folder.join(MANIFEST), format!("{manifest:#}\n"))
        .map_err(|cause| error!("unwritable-output", "cannot write in {} ({cause}); free some space", folder.display()))
}

fn hash(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_string()
}

fn read_json(path: &Path) -> Option<Value> {
    let bytes = fs::read(path.is_file().then_some(path)?).ok()?;
    checkpoint::parse_json("", &checkpoint::decode_text("", bytes).ok()?).ok()
}

/// What an earlier run left in a folder.
struct Earlier<'a> {
    folder: &'a Path,
    manifest: Option<Value>,
}

impl<'a> Earlier<'a> {
    fn find(folder: &'a Path) -> Result<Option<Self>> {
        let manifest = read_json(&folder.join(MANIFEST));
        if manifest.as_ref().is_some_and(|manifest| manifest["format_version"] != FORMAT_VERSION) {
            bail!("bad-file", "{} is from a newer tokenmill; use that, or choose another --output", folder.display());
        }
        // A hidden manifest can outlive its model, so the config decides wherever it can be read.
        let is_ours = match read_json(&folder.join(CONFIG)) {
            Some(config) => Export::wrote_config(&config),
            None => manifest.is_some(),
        };
        Ok(is_ours.then_some(Self { folder, manifest }))
    }

    fn holds(&self, name: &str, expected: &str) -> bool {
        fs::read(self.folder.join(name)).is_ok_and(|bytes| hash(&bytes) == expected)
    }

    /// With no manifest, the copied files are taken to be those that the new model brings too.
    fn wrote(&self, name: &str, companions: &Companions) -> bool {
        if !self.folder.join(name).symlink_metadata().is_ok_and(|metadata| metadata.is_file()) {
            return false;
        }
        match &self.manifest {
            _ if name == CONFIG || name == SOLE_SHARD => true,
            // A run writes either one file of weights, or several and their index.
            _ if Export::is_weights(name) => !self.folder.join(SOLE_SHARD).exists(),
            Some(manifest) => manifest["blake3"][name].as_str().is_some_and(|expected| self.holds(name, expected)),
            None => companions.contains_key(name),
        }
    }

    /// Whether a file that stays may have come with another source, whose template or tokens would be wrong for this one.
    fn may_be_stale(&self, name: &str, companions: &Companions) -> bool {
        self.manifest.is_none()
            && Export::is_companion(name)
            && is_model_file(name)
            && (!name.ends_with(".jinja") || name == "chat_template.jinja")
            && !companions.iter().all(|(name, bytes)| self.holds(name, &hash(bytes)))
    }
}

/// The files that make way for a model with these companions. Fails if an input or a file of the user's would have to.
pub fn displaced(folder: &Path, companions: &Companions, force: bool, inputs: &Inputs) -> Result<Displaced> {
    let shown = folder.display();
    let names = output::visible_names(folder)?;
    let earlier = Earlier::find(folder)?;
    let mut displaced = Displaced::default();
    for name in &names {
        if earlier.as_ref().is_some_and(|earlier| earlier.wrote(name, companions)) {
            inputs.protect(&folder.join(name))?;
            displaced.removed.push(name.clone());
        } else if name == CONFIG || Export::is_weights(name) || companions.contains_key(name) {
            bail!(
                "output-exists",
                "{} is not as quantize wrote it, so not even --force replaces it; move it away, or choose another --output",
                folder.join(name).display()
            );
        } else if earlier.as_ref().is_some_and(|earlier| earlier.may_be_stale(name, companions)) {
            inputs.protect(&folder.join(name))?;
            let mut aside = format!("{name}.old");
            while names.contains(&aside) {
                aside += ".old";
            }
            displaced.renamed.push((name.clone(), aside));
        }
    }
    if earlier.is_none() && names.iter().any(|name| folder.join(name).is_dir()) {
        bail!("output-exists", "{shown} holds more than a model's files, and no model; name a new folder in it");
    }
    if !force && !displaced.removed.is_empty() {
        bail!("output-exists", "{shown} already holds a model; pass --force to replace it, or choose another --output");
    }
    if !force && !names.is_empty() {
        bail!(
            "output-exists",
            "{shown} is not empty; pass --force to write beside its files, or choose another --output"
        );
    }
    if folder.join(MANIFEST).exists() {
        displaced.removed.push(MANIFEST.into());
    }
    Ok(displaced)
}
