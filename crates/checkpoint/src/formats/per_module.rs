//! Settings that single modules have of their own: GPTQModel's `dynamic`, AutoRound's
//! `extra_config` and ModelOpt's `quantized_layers`.

use ops::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::Config;
use crate::patterns::{regex_matches, short_name};

const BY_NAME: &str = "settings by name";
const BY_PATTERN: &str = "settings by pattern";

/// Gives the three one form, in which a module is quick to find among many thousands.
pub fn index(config: &mut Config) {
    let entries = |key: &str| {
        config
            .raw(key)
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
    };
    let mut by_name = Map::new();
    let mut by_pattern = Map::new();
    for (pattern, own) in entries("dynamic") {
        match pattern.strip_prefix("-:") {
            Some(skipped) => by_pattern.insert(skipped.into(), json!({"bits": 16})),
            None => by_pattern.insert(pattern.trim_start_matches("+:").into(), own.clone()),
        };
    }
    for (name, own) in entries("extra_config").chain(entries("quantized_layers")) {
        if name.contains(|letter| r"*+?^$()[]{}|\".contains(letter)) {
            by_pattern.insert(format!(".*(?:{name})"), own.clone());
        } else {
            by_name.insert(short_name(name).into(), own.clone());
            if name.contains("block_sparse_moe") {
                by_name.insert(with_usual_expert_names(short_name(name)), own.clone());
            }
        }
    }
    for (key, found) in [(BY_NAME, by_name), (BY_PATTERN, by_pattern)] {
        if !found.is_empty() {
            config.set(key, found.into());
        }
    }
}

/// With no tensors to go by, a plan calls Mixtral's experts what other models call theirs.
fn with_usual_expert_names(module: &str) -> String {
    let parts = module.split('.').map(|part| match part {
        "block_sparse_moe" => "mlp",
        "w1" => "gate_proj",
        "w2" => "down_proj",
        "w3" => "up_proj",
        other => other,
    });
    parts.collect::<Vec<_>>().join(".")
}

/// A module's own settings, over those of the whole model.
pub struct ModuleSettings<'a> {
    own: Option<Config>,
    shared: &'a Config,
}

impl<'a> ModuleSettings<'a> {
    /// `config` must have been through [`index`].
    pub fn of(config: &'a Config, module: &str) -> Result<Self> {
        let own = by_name(config, module)
            .or_else(|| by_pattern(config, module))
            .filter(|own| own.is_object());
        let own = own.map(|own| {
            Config::new(
                &format!("the quantization config, for {module}"),
                own.clone(),
            )
        });
        Ok(Self {
            own: own.transpose()?,
            shared: config,
        })
    }

    pub fn has_own(&self) -> bool {
        self.own.is_some()
    }

    /// The config that has the say on a key.
    pub fn holding(&self, key: &str) -> &Config {
        self.own
            .as_ref()
            .filter(|own| own.raw(key).is_some())
            .unwrap_or(self.shared)
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        self.holding(key).or(key, default)
    }
}

/// An entry may also name a module's parent, such as all of a layer's experts.
fn by_name<'a>(config: &'a Config, module: &str) -> Option<&'a Value> {
    let names = config.raw(BY_NAME)?;
    let mut paths = std::iter::successors(Some(short_name(module)), |path| {
        Some(path.rsplit_once('.')?.0)
    });
    paths.find_map(|path| names.get(path))
}

fn by_pattern<'a>(config: &'a Config, module: &str) -> Option<&'a Value> {
    let mut patterns = config.raw(BY_PATTERN)?.as_object()?.iter();
    patterns
        .find(|(pattern, _)| regex_matches(pattern, module) == Some(true))
        .map(|(_, own)| own)
}
