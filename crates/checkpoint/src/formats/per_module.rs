//! Per-module overrides of a quantization config: GPTQModel's `dynamic`, AutoRound's `extra_config`
//! and ModelOpt's `quantized_layers`, where MLX's are put too.

use std::collections::HashMap;

use ops::Result;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::Config;
use crate::patterns::{regex_matches, short_name};

/// The distinct overrides. The two indexes hold positions in this list.
const OVERRIDES: &str = "settings of modules";
const BY_NAME: &str = "settings by name";
const BY_PATTERN: &str = "settings by pattern";

/// Indexes all three by name or by pattern, so that a lookup is fast among thousands of modules.
pub fn index(config: &mut Config) {
    let entries = |key: &str| {
        config
            .raw(key)
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
    };
    let unquantized = json!({"bits": 16});
    let mut distinct = Vec::new();
    let mut positions = HashMap::new();
    let mut position_of = |overrides| {
        Value::from(*positions.entry(overrides).or_insert_with(|| {
            distinct.push(Value::clone(overrides));
            distinct.len() - 1
        }))
    };
    let mut by_name = Map::new();
    let mut by_pattern = Map::new();
    for (pattern, overrides) in entries("dynamic") {
        match pattern.strip_prefix("-:") {
            Some(skipped) => by_pattern.insert(skipped.into(), position_of(&unquantized)),
            None => by_pattern.insert(
                pattern.trim_start_matches("+:").into(),
                position_of(overrides),
            ),
        };
    }
    for (name, overrides) in entries("extra_config").chain(entries("quantized_layers")) {
        let position = position_of(overrides);
        if name.contains(|character| r"*+?^$()[]{}|\".contains(character)) {
            by_pattern.insert(format!(".*(?:{name})"), position);
        } else {
            by_name.insert(short_name(name).into(), position.clone());
            if name.contains("block_sparse_moe") {
                by_name.insert(with_canonical_expert_names(short_name(name)), position);
            }
        }
    }
    if !distinct.is_empty() {
        config.set(OVERRIDES, distinct.into());
        config.set(BY_NAME, by_name.into());
        config.set(BY_PATTERN, by_pattern.into());
    }
}

/// Equal for modules with the same overrides.
pub fn variant(config: &Config, module: &str) -> Option<usize> {
    Some(position(config, module).map_or(0, |position| position + 1))
}

/// A plan without weights names Mixtral's experts as other families do.
fn with_canonical_expert_names(module: &str) -> String {
    let parts = module.split('.').map(|part| match part {
        "block_sparse_moe" => "mlp",
        "w1" => "gate_proj",
        "w2" => "down_proj",
        "w3" => "up_proj",
        other => other,
    });
    parts.collect::<Vec<_>>().join(".")
}

/// A module's overrides, over the settings of the whole model.
pub struct ModuleSettings<'a> {
    overrides: Option<Config>,
    defaults: &'a Config,
}

impl<'a> ModuleSettings<'a> {
    /// `config` must have been through [`index`].
    pub fn of(config: &'a Config, module: &str) -> Result<Self> {
        let found = position(config, module)
            .and_then(|position| config.entries().get(OVERRIDES)?.get(position));
        let overrides = match found {
            Some(object @ Value::Object(_)) => {
                let name = format!("the quantization config, for {module}");
                Some(Config::new(&name, object.clone())?)
            }
            _ => None,
        };
        Ok(Self {
            overrides,
            defaults: config,
        })
    }

    pub fn has_overrides(&self) -> bool {
        self.overrides.is_some()
    }

    pub fn overrides(&self) -> Option<&Config> {
        self.overrides.as_ref()
    }

    /// The overrides if they have the key, or else the model's config.
    pub fn config_for(&self, key: &str) -> &Config {
        self.overrides
            .as_ref()
            .filter(|overrides| overrides.raw(key).is_some())
            .unwrap_or(self.defaults)
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        self.config_for(key).or(key, default)
    }
}

fn position(config: &Config, module: &str) -> Option<usize> {
    let position = by_name(config, module).or_else(|| by_pattern(config, module))?;
    Some(position.as_u64()? as usize)
}

/// An entry may also name a module's parent, such as all of a layer's experts, or their stack.
fn by_name<'a>(config: &'a Config, module: &str) -> Option<&'a Value> {
    let names = config.entries().get(BY_NAME)?;
    let mut paths = std::iter::successors(Some(short_name(module)), |path| {
        Some(path.rsplit_once('.')?.0)
    });
    paths.find_map(|path| names.get(path)).or_else(|| {
        let (mlp, expert) = short_name(module).split_once(".experts.")?;
        let (_, projection) = expert.split_once('.')?;
        names.get(format!("{mlp}.experts.{projection}"))
    })
}

fn by_pattern<'a>(config: &'a Config, module: &str) -> Option<&'a Value> {
    let mut patterns = config.entries().get(BY_PATTERN)?.as_object()?.iter();
    patterns
        .find(|(pattern, _)| regex_matches(pattern, module) == Some(true))
        .map(|(_, position)| position)
}
