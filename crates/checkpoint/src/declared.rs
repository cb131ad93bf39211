//! What a config says about quantization. The tensors are the truth; this is for checking them, and
//! for when there are none.

use ops::{Error, Form, Result, Role, WeightSpec, bail, error};
use serde_json::{Value, json};

use crate::formats::{self, Format};
use crate::patterns::matches_module;
use crate::{Config, Folder, settings};

/// The keys under which libraries list the modules that they leave alone.
const IGNORE_KEYS: [&str; 5] = [
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
    "llm_int8_skip_modules",
    "exclude_modules",
];
/// With those, the keys that any method may have.
const COMMON_KEYS: [&str; 5] = [
    "quant_method",
    "group_size",
    "producer",
    "provider",
    "transformers_version",
];

/// Files in which a library keeps its settings, beside `config.json` or in its place, and the
/// method of each.
const OWN_FILES: [(&str, &str); 3] = [
    ("hf_quant_config.json", "modelopt"),
    ("quantize_config.json", "gptq"),
    ("quant_config.json", "awq"),
];

const FIX: &str = "Use the unquantized model with --quantization int8 or int4";

/// The quantization config. Empty if there is none.
#[derive(Clone, Default)]
pub struct Declared(pub(crate) Config);

impl Declared {
    /// Refuses a method or a setting that is not understood.
    pub fn read(folder: &Folder, config: &Config) -> Result<Self> {
        let mut sources = Vec::from_iter(in_model_config(config)?);
        for (file, method) in OWN_FILES {
            if let Some(own) = folder.config(file)? {
                sources.push(in_usual_spelling(own, Some(method))?);
            }
        }
        // AutoRound's copy of what it puts in config.json, which other tools may have dropped from
        // there.
        if sources.is_empty() {
            let copy = folder
                .config("quantization_config.json")?
                .filter(|own| own.mentions("quant_method"));
            sources.extend(copy.map(|own| in_usual_spelling(own, None)).transpose()?);
        }
        let mut method = None;
        for source in &sources {
            method = method.or(source.get::<String>("quant_method")?);
        }
        let Some(method) = method else {
            return sources
                .first()
                .map_or(Ok(Self::default()), |unnamed| Err(without_method(unnamed)));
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
            let own = source.raw("quant_method").and_then(Value::as_str);
            own.is_none_or(|own| Self::canonical(own) == format.methods[0])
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
        Ok(Self(merged))
    }

    /// The names of all supported methods.
    pub fn methods() -> impl Iterator<Item = &'static str> {
        formats::methods()
    }

    /// The usual name of a method.
    pub fn canonical(method: &str) -> &str {
        formats::by_method(method).map_or(method, |format| format.methods[0])
    }

    pub fn method(&self) -> Option<&str> {
        self.0.raw("quant_method")?.as_str().map(Self::canonical)
    }

    /// Whether it says that the KV cache is kept in FP8.
    pub fn has_fp8_cache(&self) -> bool {
        self.0
            .raw("kv_cache_scheme")
            .is_some_and(|scheme| scheme["type"] == "float" && scheme["num_bits"] == 8)
            || self
                .0
                .raw("kv_cache_quant_algo")
                .is_some_and(|algorithm| algorithm == "FP8")
    }

    /// torchao's name for how it was quantized.
    pub fn recipe(&self) -> Option<&str> {
        self.0.raw("quant_type")?["default"]["_type"].as_str()
    }

    fn ignores(&self, module: &str) -> bool {
        let lists = IGNORE_KEYS.into_iter().filter_map(|key| self.0.raw(key));
        let patterns = lists.flat_map(|list| {
            list.as_array()
                .map_or(std::slice::from_ref(list), Vec::as_slice)
        });
        // With no tensors to go by, a tower has its older name, and the list may have the newer
        // one.
        let newer = module
            .starts_with("visual.")
            .then(|| format!("model.{module}"));
        patterns.filter_map(Value::as_str).any(|pattern| {
            matches_module(pattern, module)
                || newer
                    .as_ref()
                    .is_some_and(|newer| matches_module(pattern, newer))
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
        let Some(format) = formats::declared_format(&self.0)
            .filter(|_| !matches!(role, Role::Vocabulary | Role::Exact))
        else {
            return Ok(None);
        };
        if self.ignores(module) {
            return Ok(None);
        }
        let scheme = (format.declared)(&self.0, module)?;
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
        Ok((!matches!(scheme.form, Form::Dense(_))).then_some((format.methods[0], spec)))
    }
}

fn in_model_config(config: &Config) -> Result<Option<Config>> {
    let text = config.section("text_config")?.unwrap_or_default();
    let places = [
        (config, "quantization_config", None),
        (&text, "quantization_config", None),
        (config, "compression_config", Some("compressed-tensors")),
    ];
    for (holder, key, method) in places {
        if let Some(own) = holder
            .section(key)?
            .filter(|own| own.entries().values().any(settings::is_set))
        {
            return in_usual_spelling(own, method).map(Some);
        }
    }
    // MLX keeps its settings here, and only sometimes copies them to the usual place.
    match config
        .raw("quantization")
        .filter(|own| own.get("bits").is_some())
    {
        Some(_) => Ok(config.section("quantization")?),
        None => Ok(None),
    }
}

/// Undoes older and other ways to write the same settings. `method` is the one that their place
/// implies.
fn in_usual_spelling(mut own: Config, method: Option<&str>) -> Result<Config> {
    // ModelOpt and the first compressed-tensors nest theirs.
    for key in ["quantization", "quantization_config"] {
        if let Some(inner) = own.section(key)? {
            own.set(key, Value::Null);
            own.overlay(&inner);
        }
    }
    let method = match own.get::<String>("quant_method")?.as_deref() {
        Some("intel/auto-round") => Some("auto-round"),
        Some("sparseml") => Some("compressed-tensors"),
        Some(_) => None,
        None if own.mentions("load_in_4bit") || own.mentions("load_in_8bit") => {
            Some("bitsandbytes")
        }
        None if own.mentions("quant_algo") => Some("modelopt"),
        None => method,
    };
    if let Some(method) = method {
        own.set("quant_method", json!(method));
    }
    let is_modelopt =
        formats::declared_format(&own).is_some_and(|format| format.methods[0] == "modelopt");
    if let Some(name) = own
        .raw("kv_cache_scheme")
        .filter(|scheme| is_modelopt && scheme.is_string())
        .cloned()
    {
        own.set("kv_cache_scheme", Value::Null);
        own.set("kv_cache_quant_algo", name);
    }
    Ok(own)
}

/// Holds one file's settings against their method's, apart from those that an `earlier` file
/// replaces.
fn check(source: &Config, format: &Format, earlier: Option<&Config>) -> Result<()> {
    for key in IGNORE_KEYS {
        source.one_or_many::<String>(key)?;
    }
    let earlier = earlier.into_iter().flat_map(Config::entries);
    let replaced = earlier
        .filter(|(_, value)| settings::is_set(value))
        .map(|(key, _)| key.as_str());
    let mut rest = source.clone();
    for key in IGNORE_KEYS.into_iter().chain(COMMON_KEYS).chain(replaced) {
        rest.set(key, Value::Null);
    }
    settings::check(&rest, format.settings).map_err(|cause| {
        error!(
            "unknown-format",
            "this {} checkpoint cannot run: {cause}. {FIX}", format.methods[0]
        )
    })
}

fn without_method(own: &Config) -> Error {
    let cause = own.invalid(
        "quant_method",
        "given; MLX's quantization, which has none, is not supported",
    );
    error!("unknown-format", "{cause}. {FIX}")
}
