//! A model's config, with `--hf-overrides` merged into it as vLLM merges them.

use std::collections::BTreeSet;

use checkpoint::{Config, Folder};
use config::Options;
use ops::{Error, Result, bail, error};
use serde_json::{Map, Value};

use crate::generation_config;

type Object = Map<String, Value>;

const TEXT_CONFIG: &str = "text_config";
const QUANTIZATION_CONFIG: &str = "quantization_config";
/// Two names for one setting.
const ROPE_KEYS: [&str; 2] = ["rope_scaling", "rope_parameters"];
/// These may also stand beside rope's settings, as older configs have them.
const FLAT_ROPE_KEYS: [&str; 2] = ["rope_theta", "partial_rotary_factor"];
/// What the model was trained with, which a new scaling leaves as it is.
const TRAINED_ROPE_KEYS: [&str; 4] = [
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
];
const FULL_ATTENTION: &str = "full_attention";
const LAYER_TYPES: [&str; 2] = [FULL_ATTENTION, "sliding_attention"];

/// What an object among the overrides does to the model's own.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MergeMode {
    /// At the top level.
    Replace,
    /// Within a sub-config.
    Merge,
}

/// The config tracks which of its keys are read, for [`unread_overrides`].
pub fn read_config(folder: &Folder, options: &Options) -> Result<Config> {
    let overrides = &options.hf_overrides;
    let mut config = folder.model_config()?;
    let mut flat = Object::new();
    for (key, value) in overrides.entries() {
        match value {
            Value::Object(_) if key == TEXT_CONFIG => {}
            // vLLM would put part of a quantization config in the place of the whole, and misread
            // the weights.
            Value::Object(given)
                if is_sub_config(key)
                    || key == QUANTIZATION_CONFIG && !given.contains_key("quant_method") =>
            {
                let mut base = config.section(key)?.unwrap_or_default().entries().clone();
                merge(&mut base, given);
                config.set(key, base.into());
            }
            _ if key.ends_with("_config") || key == "model_type" || key == "architectures" => {
                config.set(key, value.clone());
            }
            _ => {
                flat.insert(key.clone(), value.clone());
            }
        }
    }
    let nested = overrides.section(TEXT_CONFIG)?.unwrap_or_default();
    apply(&mut config, &flat, MergeMode::Replace)?;
    // Overrides are written for the decoder, whether or not a vision model nests its config.
    if let Some(mut text) = config.section(TEXT_CONFIG)? {
        apply(&mut text, &flat, MergeMode::Replace)?;
        apply(&mut text, nested.entries(), MergeMode::Merge)?;
        config.set(TEXT_CONFIG, text.entries().clone().into());
    } else {
        apply(&mut config, nested.entries(), MergeMode::Merge)?;
    }
    config.track_reads();
    Ok(config)
}

fn is_sub_config(key: &str) -> bool {
    key.ends_with("_config") && key != QUANTIZATION_CONFIG && key != "compression_config"
}

fn merge(base: &mut Object, given: &Object) {
    for (key, value) in given {
        if let Value::Object(given) = value
            && let Some(Value::Object(base)) = base.get_mut(key)
        {
            merge(base, given);
        } else {
            base.insert(key.clone(), value.clone());
        }
    }
}

fn apply(config: &mut Config, overrides: &Object, mode: MergeMode) -> Result<()> {
    for (key, value) in overrides {
        if ROPE_KEYS.contains(&key.as_str()) {
            continue;
        }
        let mut value = value.clone();
        if mode == MergeMode::Merge
            && let Value::Object(given) = &value
            && let Some(Value::Object(base)) = config.raw(key)
        {
            let mut merged = base.clone();
            merge(&mut merged, given);
            value = merged.into();
        }
        config.set(key, value);
    }
    apply_rope(config, overrides, mode)
}

/// Writes all RoPE settings to `rope_parameters` and clears `rope_scaling`, so that no key of the
/// file takes precedence over an override.
fn apply_rope(config: &mut Config, overrides: &Object, mode: MergeMode) -> Result<()> {
    let mut is_per_layer = ROPE_KEYS
        .iter()
        .filter_map(|key| config.raw(key)?.as_object())
        .any(has_layer_types);
    let mut ropes = LAYER_TYPES.map(|layer_type| base_rope(config, layer_type));
    let mut is_changed = false;
    let [full, _sliding] = &mut ropes;
    for key in FLAT_ROPE_KEYS {
        if let Some(value) = overrides.get(key)
            && let Some(base) = full.get_mut(key)
        {
            *base = value.clone();
            is_changed = true;
        }
    }
    for spelling in ROPE_KEYS {
        let given = match overrides.get(spelling) {
            None => continue,
            Some(Value::Null) => Object::new(),
            Some(Value::Object(given)) => given.clone(),
            Some(_) => bail!(
                "bad-flag",
                "{spelling} in --hf-overrides must be a JSON object or null"
            ),
        };
        is_changed = true;
        if has_layer_types(&given) {
            is_per_layer = true;
            for (layer_type, rope) in LAYER_TYPES.iter().zip(&mut ropes) {
                if let Some(Value::Object(given)) = given.get(*layer_type) {
                    update_rope(rope, given, mode);
                }
            }
            continue;
        }
        let [full, _] = &mut ropes;
        // Such a rope pairs other dimensions than any scaling does.
        if full
            .get("rope_type")
            .is_some_and(|kind| kind == "proportional")
        {
            if given.is_empty() {
                continue;
            }
            bail!(
                "bad-flag",
                "this model has a rope for each type of layer; give {spelling} as \
                 {{\"{FULL_ATTENTION}\": {{...}}}}"
            );
        }
        if overrides[spelling].is_null() {
            update_rope(full, &given, MergeMode::Replace);
        } else {
            update_rope(full, &given, mode);
        }
    }
    if !is_changed {
        return Ok(());
    }
    let parameters = if is_per_layer {
        LAYER_TYPES
            .into_iter()
            .map(String::from)
            .zip(ropes.map(Value::Object))
            .collect()
    } else {
        let [full, _] = ropes;
        full
    };
    config.set("rope_parameters", parameters.into());
    config.set("rope_scaling", Value::Null);
    Ok(())
}

fn has_layer_types(settings: &Object) -> bool {
    LAYER_TYPES
        .iter()
        .any(|layer_type| settings.contains_key(*layer_type))
}

/// The file's settings for one type of layer. Those that name no type are for full attention.
fn base_rope(config: &Config, layer_type: &str) -> Object {
    let spelled = |key: &str| match config.raw(key)?.as_object()? {
        settings if has_layer_types(settings) => settings.get(layer_type)?.as_object(),
        settings => Some(settings).filter(|_| layer_type == FULL_ATTENTION),
    };
    let mut rope = spelled("rope_parameters").cloned().unwrap_or_default();
    if let Some(scaling) = spelled("rope_scaling").filter(|scaling| !scaling.is_empty()) {
        update_rope(&mut rope, scaling, MergeMode::Replace);
    }
    rope
}

fn update_rope(rope: &mut Object, given: &Object, mode: MergeMode) {
    if mode == MergeMode::Replace {
        rope.retain(|key, _| TRAINED_ROPE_KEYS.contains(&key.as_str()));
    }
    if given.contains_key("type") {
        // `type` is the older name of `rope_type`, which would take precedence.
        rope.remove("rope_type");
    }
    rope.extend(given.clone());
}

/// A notice for each override that was never read from `config`. Call it after the architecture has
/// been built.
pub fn unread_overrides(folder: &Folder, config: &Config, options: &Options) -> Vec<Error> {
    let mut reads = config.read_paths();
    reads.extend(
        generation_config::keys_of_model_config(folder)
            .into_iter()
            .map(String::from),
    );
    // The decoder's keys count in either place.
    let reads: BTreeSet<&str> = reads
        .iter()
        .map(|path| path.strip_prefix("text_config.").unwrap_or(path))
        .collect();
    let mut paths = Vec::new();
    find_unread(options.hf_overrides.entries(), "", &reads, &mut paths);
    let notice = |path: String| {
        error!(
            "no-effect",
            "{path:.80?} in --hf-overrides has no effect: this model does not read it"
        )
    };
    paths.into_iter().map(notice).collect()
}

fn find_unread(overrides: &Object, prefix: &str, reads: &BTreeSet<&str>, unread: &mut Vec<String>) {
    let is_rope = |path: &str| ROPE_KEYS.iter().any(|spelling| path.contains(spelling));
    for (key, value) in overrides {
        let path = format!("{prefix}{key}");
        if let Value::Object(within) = value
            && (is_sub_config(key) || is_rope(&path))
        {
            find_unread(within, &format!("{path}."), reads, unread);
            continue;
        }
        let is_read = if is_rope(prefix) {
            // The merge may have moved it to another spelling, or under a type of layer.
            reads
                .iter()
                .any(|read| is_rope(read) && read.rsplit('.').next() == Some(key))
        } else {
            reads.contains(path.strip_prefix("text_config.").unwrap_or(&path))
        };
        if !is_read {
            unread.push(path);
        }
    }
}
