//! sentence-transformers' `modules.json`, and each module's settings.

use checkpoint::{Checkpoint, Config, Folder, parse_json};
use models::Task;
use ops::{Result, bail, error};

use super::files::{Origin, PoolerFiles};
use super::sentence_transformers::MODULES;
use super::token_head::TokenHead;
use super::{POOLING_MODES, PoolingType};

const MAX_MODULES: usize = 16;
const POOLED: &str = "sentence_embedding";

pub struct Module {
    entry: Config,
    /// Its class, without the library's path to it.
    pub kind: String,
    path: String,
}

impl Module {
    /// Empty for a folder that sentence-transformers did not save.
    pub fn list(folder: &Folder) -> Result<Vec<Self>> {
        let Some(text) = folder.text(MODULES)? else {
            return Ok(Vec::new());
        };
        let list = parse_json(MODULES, &text)?;
        let Some(list) = list.as_array().filter(|list| list.len() <= MAX_MODULES) else {
            bail!(
                "bad-config",
                "{MODULES} must be a list of at most {MAX_MODULES} modules"
            );
        };
        let mut modules = Vec::new();
        for entry in list {
            let entry = Config::new(MODULES, entry.clone())?;
            let class = entry.require::<String>("type")?;
            // Another package's class may have the same name, and do something else.
            if !class.starts_with("sentence_transformers.") {
                return Err(entry.invalid(
                    "type",
                    "one of sentence-transformers' own modules: custom code is not run",
                ));
            }
            modules.push(Self {
                kind: class_name(&class).into(),
                path: entry.or("path", String::new())?,
                entry,
            });
        }
        Ok(modules)
    }

    fn settings(&self, folder: &Folder) -> Result<Config> {
        let name = format!("{}/config.json", self.path);
        folder.config(&name)?.ok_or_else(|| {
            error!(
                "missing-file",
                "{} lacks {name:?}, which {MODULES} names; download it again", folder.name
            )
        })
    }
}

/// The last part of a Python path.
pub fn class_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or_default()
}

impl PoolerFiles {
    pub(super) fn add_modules(&mut self, origin: &Origin, modules: &[Module]) -> Result<()> {
        let folder = origin.folder;
        let mut is_pooled = false;
        for (index, module) in modules.iter().enumerate() {
            let is_last = index + 1 == modules.len();
            match module.kind.as_str() {
                "Transformer" if module.path.is_empty() && index == 0 => {
                    self.pooler.use_activation = false
                }
                "Pooling" if !is_pooled => {
                    let settings = module.settings(folder)?;
                    self.pooler.modes = modes(&settings)?;
                    self.pooler.width = self.pooler.modes.len() * self.pooler.hidden_size;
                    self.include_prompt = settings.or("include_prompt", true)?;
                    is_pooled = true;
                }
                "Dense" if is_pooled && self.pooler.task == Task::Embed => {
                    self.add_dense_module(folder, module)?
                }
                "Dropout" => {}
                "Normalize" if is_last => {
                    // Older versions save no settings for it.
                    let settings = folder.config(&format!("{}/config.json", module.path))?;
                    expect_pooled(&settings.unwrap_or_default())?;
                    self.pooler.use_activation = true;
                }
                "LogitScore" if is_last && index == 1 => {
                    if self.pooler.task == Task::Classify {
                        let head = TokenHead::from_module(
                            &module.settings(folder)?,
                            origin.model,
                            origin.source,
                        )?;
                        self.token_head = Some(head);
                    }
                }
                _ => {
                    let expected = "a Transformer in the folder itself, and then either a \
                                    LogitScore, or Pooling, any Dense and a last Normalize";
                    return Err(module.entry.invalid("type", expected));
                }
            }
        }
        Ok(())
    }

    fn add_dense_module(&mut self, folder: &Folder, module: &Module) -> Result<()> {
        let settings = module.settings(folder)?;
        let weights = Checkpoint::of_module(folder, &module.path)?;
        let has_tanh = match class_name(&settings.or("activation_function", String::from("Tanh"))?)
        {
            "Tanh" => true,
            "Identity" => false,
            _ => return Err(settings.invalid("activation_function", "Tanh or Identity")),
        };
        settings.expect("use_residual", false)?;
        expect_pooled(&settings)?;
        self.add_dense(
            &weights,
            "linear",
            settings.require("out_features")?,
            has_tanh,
        )?;
        self.modules.push(weights);
        Ok(())
    }
}

/// A module may also work on each token's vector, or give a score.
fn expect_pooled(settings: &Config) -> Result<()> {
    settings.expect("module_input_name", POOLED)?;
    settings.expect("module_output_name", POOLED)
}

fn modes(settings: &Config) -> Result<Vec<PoolingType>> {
    let mut modes = Vec::new();
    for name in settings.one_or_many::<String>("pooling_mode")? {
        match POOLING_MODES.iter().find(|mode| mode.name == name) {
            Some(mode) if modes.len() < POOLING_MODES.len() => modes.push(mode.pooling_type),
            _ => {
                let names = POOLING_MODES.map(|mode| mode.name).join(", ");
                return Err(settings.invalid("pooling_mode", &format!("some of {names}")));
            }
        }
    }
    if settings.raw("pooling_mode").is_none() {
        for mode in POOLING_MODES {
            if settings.or(&format!("pooling_mode_{}", mode.legacy_suffix), false)? {
                modes.push(mode.pooling_type);
            }
        }
    }
    if modes.is_empty() {
        modes.push(PoolingType::Mean);
    }
    Ok(modes)
}
