//! A checkpoint's `quantization_config`. Formats are detected from tensors, so this serves to check
//! them, and to plan without them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use ops::{Error, Form, Result, Role, WeightSpec, bail, error};
use serde_json::{Value, json};

use crate::formats::{self, Format, QuantScheme};
use crate::patterns::Patterns;
use crate::{Config, Folder, mlx, settings};

/// The keys under which libraries list the modules that they do not quantize.
const IGNORE_KEYS: [&str; 6] = [
    "exclude",
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "exclude_modules",
];
/// The other keys that any method may have.
const COMMON_KEYS: [&str; 5] = [
    "quant_method",
    "group_size",
    "producer",
    "provider",
    "transformers_version",
];

/// Files that hold a library's quantization config, and the method that each implies.
const CONFIG_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];

const FIX: &str = "Use the unquantized model with --quantization int8 or int4";

/// The quantization config. Empty if there is none.
#[derive(Clone, Default)]
pub struct Declared {
    pub(crate) config: Arc<Config>,
    format: Option<&'static Format>,
    ignored: Arc<Patterns>,
    /// MiMo's keys were quantized in this many tensor-parallel shards, and then joined.
    key_shards: Option<usize>,
    /// By [`Format::variant`], since an MoE model has very many modules that are declared alike.
    schemes: Arc<Mutex<HashMap<usize, QuantScheme>>>,
}

impl Declared {
    /// Refuses a method or a setting that is not understood.
    pub fn read(folder: &Folder, config: &Config) -> Result<Self> {
        let mut sources = find_sources(folder, config)?;
        let mut method = None;
        for source in &sources {
            method = method.or(source.get::<String>("quant_method")?);
        }
        let Some(method) = method else {
            return match sources.first() {
                Some(source) => Err(missing_method(source)),
                None => Ok(Self::default()),
            };
        };
        let Some(format) = formats::by_method(&method) else {
            bail!(
                "unknown-format",
                "{} declares the quant_method {method:.80?}, which is not supported. {FIX}",
                folder.name
            );
        };
        // A file for another method is left over from the model that this one was made from.
        sources.retain(|source| {
            let method = source.raw("quant_method").and_then(Value::as_str);
            method.is_none_or(|method| Self::canonical(method) == format.name())
        });
        let mut merged: Option<Config> = None;
        for source in sources {
            check(&source, format, merged.as_ref())?;
            merged = Some(match merged {
                Some(earlier) => earlier.with_defaults(source.entries().clone().into()),
                None => source,
            });
        }
        let mut merged = merged.unwrap_or_default();
        merged.set("quant_method", method.into());
        formats::index_module_settings(&mut merged);
        let lists = IGNORE_KEYS.into_iter().filter_map(|key| merged.raw(key));
        let patterns = lists.flat_map(|list| {
            list.as_array()
                .map_or(std::slice::from_ref(list), Vec::as_slice)
        });
        let is_mimo = config
            .or("model_type", String::new())?
            .starts_with("mimo_v2");
        Ok(Self {
            key_shards: if is_mimo {
                config.get("num_key_value_heads")?
            } else {
                None
            },
            ignored: Patterns::new(patterns.filter_map(Value::as_str)).into(),
            config: merged.into(),
            format: Some(format),
            schemes: Arc::default(),
        })
    }

    /// The names of all supported methods.
    pub fn methods() -> impl Iterator<Item = &'static str> {
        formats::methods()
    }

    /// The canonical name of a method that may have aliases.
    pub fn canonical(method: &str) -> &str {
        formats::by_method(method).map_or(method, |format| format.name())
    }

    pub fn method(&self) -> Option<&str> {
        self.config
            .raw("quant_method")?
            .as_str()
            .map(Self::canonical)
    }

    /// Whether it declares an FP8 KV cache.
    pub fn has_fp8_cache(&self) -> bool {
        let scheme = self.config.raw("kv_cache_scheme").unwrap_or(&Value::Null);
        let algorithm = self
            .config
            .raw("kv_cache_quant_algo")
            .unwrap_or(&Value::Null);
        (scheme["type"] == "float" && scheme["num_bits"] == 8) || algorithm == "FP8"
    }

    /// The name of torchao's config class.
    pub fn recipe(&self) -> Option<&str> {
        self.config.raw("quant_type")?["default"]["_type"].as_str()
    }

    fn ignores(&self, module: &str) -> bool {
        // A plan without weights uses a vision tower's older name, and the list may have the newer
        // one.
        self.ignored.matches(module)
            || module.starts_with("visual.") && self.ignored.matches(&format!("model.{module}"))
    }

    /// The number of shards that a module may have been quantized in.
    pub(crate) fn shards(&self, module: &str) -> Option<usize> {
        let has_keys = module.ends_with(".k_proj") || module.ends_with(".qkv_proj");
        self.key_shards.filter(|_| has_keys)
    }

    pub(crate) fn is(&self, format: &Format) -> bool {
        self.format.is_some_and(|own| own.name() == format.name())
    }

    /// How a module is quantized, unless the config ignores it. `None` if no method is declared.
    pub(crate) fn scheme(&self, module: &str) -> Option<Result<QuantScheme>> {
        let format = self.format?;
        let read = || (format.declared)(&self.config, module);
        let Some(variant) = (format.variant)(&self.config, module) else {
            return Some(read());
        };
        let mut schemes = self.schemes.lock().unwrap_or_else(PoisonError::into_inner);
        Some(match schemes.get(&variant) {
            Some(&scheme) => Ok(scheme),
            // An error may name the module, and so is not kept.
            None => read().map(|scheme| *schemes.entry(variant).or_insert(scheme)),
        })
    }

    /// The format and spec that a module would have, if it were quantized as declared.
    pub fn spec(
        &self,
        module: &str,
        outputs: usize,
        inputs: usize,
        role: Role,
    ) -> Result<Option<(&'static str, WeightSpec)>> {
        let Some(format) = self.format.filter(|_| role != Role::Exact) else {
            return Ok(None);
        };
        if self.ignores(module)
            || role == Role::Vocabulary && !format.covers_vocabulary(&self.config, module)?
        {
            return Ok(None);
        }
        let Some(scheme) = self.scheme(module).transpose()? else {
            return Ok(None);
        };
        // MLX leaves a module as it is unless its groups are whole.
        if format.name() == "mlx"
            && scheme
                .group
                .is_some_and(|size| !inputs.is_multiple_of(size))
        {
            return Ok(None);
        }
        let spec = WeightSpec::quantized(
            outputs,
            inputs,
            scheme.form,
            scheme.group.unwrap_or(inputs),
            scheme.scale,
        );
        let spec = WeightSpec {
            permuted: scheme.permuted,
            input_scaled: scheme.input_scaled,
            ..spec
        };
        Ok((!matches!(scheme.form, Form::Dense(_))).then_some((format.name(), spec)))
    }
}

/// Every quantization config in the folder, in order of precedence.
fn find_sources(folder: &Folder, model_config: &Config) -> Result<Vec<Config>> {
    let mut sources = Vec::from_iter(in_model_config(model_config)?);
    for (file, method) in CONFIG_FILES {
        if let Some(config) = folder.config(file)? {
            sources.push(normalize(config, Some(method))?);
        }
    }
    // AutoRound saves a copy, which matters if another tool has dropped it from config.json.
    if sources.is_empty()
        && let Some(config) = folder.config("quantization_config.json")?
        && config.mentions("quant_method")
    {
        sources.push(normalize(config, None)?);
    }
    Ok(sources)
}

fn in_model_config(config: &Config) -> Result<Option<Config>> {
    // Beside MLX's settings, any others are left over from the model that it converted.
    if let Some(settings) = mlx::quantization_config(config)? {
        return Ok(Some(settings));
    }
    let text_config = config.section("text_config")?.unwrap_or_default();
    let locations = [
        (config, "quantization_config", None),
        (&text_config, "quantization_config", None),
        (config, "compression_config", Some("compressed-tensors")),
    ];
    for (parent, key, implied_method) in locations {
        if let Some(section) = parent.section(key)?
            && section.entries().values().any(settings::is_set)
        {
            let mut section = normalize(section, implied_method)?;
            // DeepSeek-V4 keeps this setting outside.
            if formats::declared_format(&section).is_some_and(|format| format.name() == "fp8") {
                section =
                    section.with_defaults(json!({"expert_dtype": config.raw("expert_dtype")}));
            }
            return Ok(Some(section));
        }
    }
    Ok(None)
}

/// Rewrites legacy and library-specific spellings. `method` is the one that the config's location
/// implies.
fn normalize(mut config: Config, method: Option<&str>) -> Result<Config> {
    // ModelOpt and the first compressed-tensors nest theirs.
    for key in ["quantization", "quantization_config"] {
        if let Some(inner) = config.section(key)? {
            config.set(key, Value::Null);
            config.overlay(&inner);
        }
    }
    let method = match config.get::<String>("quant_method")?.as_deref() {
        Some("intel/auto-round") => Some("auto-round"),
        Some("sparseml") => Some("compressed-tensors"),
        Some("mxfp8") => {
            config =
                config.with_defaults(json!({"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}));
            Some("fp8")
        }
        Some("quark") => {
            formats::normalize_quark(&mut config);
            None
        }
        // ModelOpt has quantized only the experts again. What it lists as ignored is still FP8.
        Some("fp8") if config.raw("moe_quant_algo").is_some() => {
            config.set("ignore", Value::Null);
            None
        }
        Some(_) => None,
        None if config.mentions("load_in_4bit") || config.mentions("load_in_8bit") => {
            Some("bitsandbytes")
        }
        None if config.mentions("quant_algo") => Some("modelopt"),
        None => method,
    };
    if let Some(method) = method {
        config.set("quant_method", json!(method));
    }
    let is_modelopt =
        formats::declared_format(&config).is_some_and(|format| format.name() == "modelopt");
    if is_modelopt && let Some(name @ Value::String(_)) = config.raw("kv_cache_scheme").cloned() {
        config.set("kv_cache_scheme", Value::Null);
        config.set("kv_cache_quant_algo", name);
    }
    Ok(config)
}

/// Checks one file's settings against the format's table, except those that `earlier` overrides.
fn check(source: &Config, format: &Format, earlier: Option<&Config>) -> Result<()> {
    for key in IGNORE_KEYS {
        source.one_or_many::<String>(key)?;
    }
    let earlier = earlier.into_iter().flat_map(Config::entries);
    let overridden = earlier
        .filter(|(_, value)| settings::is_set(value))
        .map(|(key, _)| key.as_str());
    let mut rest = source.clone();
    for key in IGNORE_KEYS.into_iter().chain(COMMON_KEYS).chain(overridden) {
        rest.set(key, Value::Null);
    }
    settings::check(&rest, format.settings).map_err(|cause| {
        error!(
            "unknown-format",
            "this {} checkpoint cannot run: {cause}. {FIX}",
            format.name()
        )
    })
}

fn missing_method(config: &Config) -> Error {
    let cause = config.invalid("quant_method", "given");
    error!("unknown-format", "{cause}. {FIX}")
}
