//! What a config says about quantization. The tensors are the truth; this is for checking them, and for when there are none.

use std::cell::RefCell;
use std::collections::HashMap;

use ops::{Form, Result, Role, WeightSpec, bail, error};
use regex_lite::Regex;
use serde_json::json;

use crate::formats::{self, Format};
use crate::{Config, Folder};

/// The keys under which libraries list the modules that they leave alone.
const IGNORE_KEYS: [&str; 4] = ["ignore", "ignored_layers", "modules_to_not_convert", "llm_int8_skip_modules"];

/// The quantization config. Empty if there is none.
#[derive(Clone, Default)]
pub struct Declared(pub(crate) Config);

impl Declared {
    pub fn read(folder: &Folder, config: &Config) -> Result<Self> {
        let mut settings = Config::default();
        // Older GPTQ and AWQ checkpoints keep their settings in a file of their own.
        for (file, method) in [("quantize_config.json", "gptq"), ("quant_config.json", "awq")] {
            settings = folder.config(file)?.map_or(settings, |own| own.with_defaults(json!({"quant_method": method})));
        }
        if let Some(own) = config.section("quantization_config")?.or(config.section("compression_config")?) {
            settings = own.with_defaults(settings.entries().clone().into());
        }
        if settings.mentions("load_in_4bit") || settings.mentions("load_in_8bit") {
            settings = settings.with_defaults(json!({"quant_method": "bitsandbytes"}));
        }
        if settings.section("transform_config")?.is_some_and(|transforms| !transforms.entries().is_empty()) {
            bail!(
                "unknown-format",
                "config.json has a transform_config: these weights need their activations rotated, which is not supported. \
                 Quantize the model without transforms"
            );
        }
        settings.get::<String>("quant_method")?;
        Ok(Self(settings))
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
        self.0.raw("kv_cache_scheme").is_some_and(|scheme| scheme["type"] == "float" && scheme["num_bits"] == 8)
    }

    /// torchao's name for how it was quantized.
    pub fn recipe(&self) -> Option<&str> {
        self.0.raw("quant_type")?["default"]["_type"].as_str()
    }

    fn format(&self) -> Result<Option<&'static Format>> {
        let unknown = |method| {
            error!(
                "unknown-format",
                "config.json declares the quant_method {method:?}, which is not supported. Use the unquantized model with --quantization int8 or int4"
            )
        };
        self.method().map(|method| formats::by_method(method).ok_or_else(|| unknown(method))).transpose()
    }

    /// The format and spec that a module would have, if it were quantized as declared.
    pub fn spec(
        &self,
        module: &str,
        outputs: usize,
        inputs: usize,
        role: Role,
    ) -> Result<Option<(&'static str, WeightSpec)>> {
        let Some(format) = self.format()?.filter(|_| !matches!(role, Role::Vocabulary | Role::Exact)) else {
            return Ok(None);
        };
        for key in IGNORE_KEYS {
            // With no tensors to go by, a tower has its older name, and the list may have the newer one.
            let patterns = self.0.one_or_many::<String>(key)?;
            if matches_module(&patterns, module)
                || module.starts_with("visual.") && matches_module(&patterns, &format!("model.{module}"))
            {
                return Ok(None);
            }
        }
        let scheme = (format.declared)(&self.0, module)?;
        let spec = WeightSpec::quantized(outputs, inputs, scheme.form, scheme.group.unwrap_or(inputs), scheme.scale);
        let spec = WeightSpec { permuted: scheme.permuted, input_scaled: scheme.input_scaled, ..spec };
        Ok((!matches!(scheme.form, Form::Dense(_))).then_some((format.methods[0], spec)))
    }
}

thread_local! {
    /// A model with experts holds each pattern against many thousands of modules.
    static COMPILED: RefCell<HashMap<String, Option<Regex>>> = RefCell::default();
}

/// Whether any pattern names the module: by `re:` and a regular expression, or by whole parts of its path.
pub(crate) fn matches_module(patterns: &[String], module: &str) -> bool {
    let path = format!(".{module}.");
    patterns.iter().any(|pattern| match pattern.strip_prefix("re:") {
        Some(expression) => COMPILED.with_borrow_mut(|compiled| {
            let compile = || Regex::new(&format!("^(?:{})", expression.replace(r"\Z", r"\z"))).ok();
            compiled
                .entry(expression.into())
                .or_insert_with(compile)
                .as_ref()
                .is_some_and(|regex| regex.is_match(module))
        }),
        None => path.contains(&format!(".{pattern}.")),
    })
}
