//! PEFT's `adapter_config.json`.

use ops::{Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::unsupported;
use crate::Config;
use crate::patterns::regex_matches;
use crate::settings::Setting::{self, Any, OneOf, Unsupported};
use crate::settings::check;

const SETTINGS: &[Setting] = &[
    Any("peft_type r rank_pattern lora_alpha alpha_pattern use_rslora"),
    Any("target_modules exclude_modules layers_to_transform layers_pattern"),
    // The others, such as PiSSA and OLoRA, also change the base model's weights.
    OneOf(
        "init_lora_weights",
        "true gaussian eva orthogonal mica nora",
    ),
    // What these add is stored as tensors, which are refused if there are any.
    Any("bias modules_to_save ensure_weight_tying"),
    // These matter only in training, or only with a variant that is refused.
    Any(
        "astra_config auto_mapping base_model_name_or_path corda_config eva_config fan_in_fan_out \
         inference_mode loftq_config lora_dropout lora_dtype lora_ga_config lorap_emb_lr \
         lorap_lr_ratio megatron_config megatron_core merge_weights monteclora_config \
         peft_version qalora_group_size revision runtime_config task_type velora_config",
    ),
    Unsupported("use_dora", "rescales the base's weights"),
    Unsupported("use_qalora", "pools the adapter's inputs"),
    Unsupported("use_bdlora", "makes the matrices block-diagonal"),
    Unsupported("lora_bias", "adds a bias"),
    Unsupported(
        "alora_invocation_tokens",
        "applies the adapter only from those tokens on",
    ),
    Unsupported("layer_replication", "repeats layers"),
    Unsupported("arrow_config", "routes between adapters"),
    Unsupported("kasa_config", "truncates the base's weights"),
    Unsupported("trainable_token_indices", "replaces rows of the embedding"),
    Unsupported(
        "target_parameters",
        "adapts bare parameters, such as stacked experts",
    ),
];

pub struct LoraConfig {
    pub json: Config,
    defaults: Hyperparameters,
    /// Whether the matrices count as they are, whatever their rank.
    is_unscaled: bool,
}

/// For the modules that `rank_pattern` and `alpha_pattern` do not match.
#[derive(Deserialize)]
#[serde(default)]
struct Hyperparameters {
    r: Option<f64>,
    lora_alpha: f64,
    use_rslora: bool,
}

impl Default for Hyperparameters {
    fn default() -> Self {
        Self {
            r: None,
            lora_alpha: 8.0,
            use_rslora: false,
        }
    }
}

impl LoraConfig {
    pub fn new(json: Config) -> Result<Self> {
        let peft_type = json.or("peft_type", String::from("LORA"))?;
        if !peft_type.eq_ignore_ascii_case("lora") {
            return Err(json.invalid("peft_type", "LORA"));
        }
        check(&json, SETTINGS).map_err(unsupported)?;
        Ok(Self {
            defaults: json.deserialize()?,
            is_unscaled: false,
            json,
        })
    }

    /// llama.cpp takes an alpha of 0 for none.
    pub fn of_gguf(json: Config) -> Result<Self> {
        let mut config = Self::new(json)?;
        config.is_unscaled = config.alpha() == 0.0;
        Ok(config)
    }

    /// For the modules that `alpha_pattern` does not match.
    pub fn alpha(&self) -> f64 {
        self.defaults.lora_alpha
    }

    /// The factor on a module's `lora_B × lora_A`: alpha over the rank, or over its root in rsLoRA.
    pub fn scaling(&self, module: &str, rank: usize) -> Result<f64> {
        if self.is_unscaled {
            return Ok(1.0);
        }
        let declared = self
            .pattern_value("rank_pattern", module)?
            .or(self.defaults.r);
        // PEFT divides by the config's rank, and does not load matrices of another.
        if let Some(declared) = declared
            && declared != rank as f64
        {
            bail!(
                "misshapen-tensor",
                "{module} has the rank {rank}, but r and rank_pattern give it {declared}; use the \
                 adapter_config.json that came with these weights"
            );
        }
        let alpha = self
            .pattern_value("alpha_pattern", module)?
            .unwrap_or(self.alpha());
        let divisor = if self.defaults.use_rslora {
            (rank as f64).sqrt()
        } else {
            rank as f64
        };
        Ok(alpha / divisor)
    }

    /// The value of the first pattern that matches the end of the module's path.
    fn pattern_value(&self, key: &str, module: &str) -> Result<Option<f64>> {
        let Some(Value::Object(patterns)) = self.json.raw(key) else {
            return Ok(None);
        };
        for (pattern, value) in patterns {
            let matches = regex_matches(
                &format!(r"(.*\.)?({pattern})$"),
                without_peft_prefix(module),
            );
            match (matches, value.as_f64()) {
                (Some(false), _) => {}
                (Some(true), Some(value)) => return Ok(Some(value)),
                _ => {
                    let expected =
                        "numbers by regular expression, with no lookaround or backreference";
                    return Err(self.json.invalid(key, expected));
                }
            }
        }
        Ok(None)
    }

    /// Refuses matrices for a module that the config does not target. PEFT would drop them, and
    /// other engines would apply them.
    pub fn expect_targeted(&self, module: &str) -> Result<()> {
        let path = without_peft_prefix(module);
        let key = if self.matches("exclude_modules", path) == Some(true) {
            "exclude_modules"
        } else if self.matches("target_modules", path) == Some(false) {
            "target_modules"
        } else if !self.transforms_layer(path)? {
            "layers_to_transform"
        } else {
            return Ok(());
        };
        Err(unsupported(format_args!(
            "it holds matrices for {module}, which its {key} leaves out"
        )))
    }

    /// Whether the key's suffixes, or its regular expression, match the module. `None` if that
    /// cannot be told.
    fn matches(&self, key: &str, path: &str) -> Option<bool> {
        match self.json.raw(key)? {
            Value::String(regex) if !regex.eq_ignore_ascii_case("all-linear") => {
                regex_matches(&format!("(?:{regex})$"), path)
            }
            Value::Array(suffixes) if !suffixes.is_empty() && *suffixes != ["all-linear"] => {
                let mut suffixes = suffixes.iter().filter_map(Value::as_str);
                Some(suffixes.any(|suffix| path == suffix || path.ends_with(&format!(".{suffix}"))))
            }
            _ => None,
        }
    }

    fn transforms_layer(&self, path: &str) -> Result<bool> {
        let layers: Vec<u32> = self.json.one_or_many("layers_to_transform")?;
        // A module that is named in full is adapted in any layer.
        let targets = self.json.raw("target_modules").and_then(Value::as_array);
        let is_named = targets.is_some_and(|targets| targets.iter().any(|target| target == path));
        let layer = path.split('.').find_map(|part| part.parse().ok());
        Ok(layers.is_empty() || is_named || layer.is_some_and(|layer| layers.contains(&layer)))
    }
}

/// The config names modules without PEFT's wrapper.
fn without_peft_prefix(module: &str) -> &str {
    module.strip_prefix("base_model.model.").unwrap_or(module)
}
