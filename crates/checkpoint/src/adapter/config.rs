//! What PEFT's `adapter_config.json` says.

use ops::{Result, bail};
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

pub struct LoraConfig(pub Config);

impl LoraConfig {
    pub fn new(config: Config) -> Result<Self> {
        if !config
            .or("peft_type", String::from("LORA"))?
            .eq_ignore_ascii_case("lora")
        {
            return Err(config.invalid("peft_type", "LORA"));
        }
        check(&config, SETTINGS).map_err(unsupported)?;
        Ok(Self(config))
    }

    /// For modules that `alpha_pattern` does not name.
    pub fn alpha(&self) -> Result<f64> {
        self.0.or("lora_alpha", 8.0)
    }

    /// What a module's product is multiplied by, given the rank of its matrices.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f64> {
        let declared = self
            .by_pattern("rank_pattern", module)?
            .or(self.0.get("r")?);
        // PEFT divides by the config's rank, and does not load matrices of another.
        if let Some(declared) = declared.filter(|&declared| declared != rank as f64) {
            bail!(
                "misshapen-tensor",
                "{module} has the rank {rank}, but r and rank_pattern give it {declared}; use the \
                 adapter_config.json that came with these weights"
            );
        }
        let alpha = self
            .by_pattern("alpha_pattern", module)?
            .map_or_else(|| self.alpha(), Ok)?;
        Ok(alpha
            / if self.0.or("use_rslora", false)? {
                (rank as f64).sqrt()
            } else {
                rank as f64
            })
    }

    /// The number of the first pattern that matches the end of the module's path.
    fn by_pattern(&self, key: &str, module: &str) -> Result<Option<f64>> {
        for (pattern, number) in self
            .0
            .raw(key)
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
        {
            match (
                regex_matches(&format!(r"(.*\.)?({pattern})$"), in_base_model(module)),
                number.as_f64(),
            ) {
                (Some(false), _) => {}
                (Some(true), Some(number)) => return Ok(Some(number)),
                _ => {
                    return Err(self.0.invalid(
                        key,
                        "numbers by regular expression, with no lookaround or backreference",
                    ));
                }
            }
        }
        Ok(None)
    }

    /// Refuses matrices for a module that the config leaves alone, which PEFT would drop and other
    /// engines would apply.
    pub fn expect_targeted(&self, module: &str) -> Result<()> {
        let path = in_base_model(module);
        let key = if self.names("exclude_modules", path) == Some(true) {
            "exclude_modules"
        } else if self.names("target_modules", path) == Some(false) {
            "target_modules"
        } else if !self.covers_layer(path)? {
            "layers_to_transform"
        } else {
            return Ok(());
        };
        Err(unsupported(format_args!(
            "it holds matrices for {module}, which its {key} leaves out"
        )))
    }

    /// Whether a list of paths' ends, or a regular expression, names the module. Gives nothing
    /// where that cannot be told.
    fn names(&self, key: &str, path: &str) -> Option<bool> {
        match self.0.raw(key)? {
            Value::String(expression) if !expression.eq_ignore_ascii_case("all-linear") => {
                regex_matches(&format!("(?:{expression})$"), path)
            }
            Value::Array(ends) if !ends.is_empty() && *ends != ["all-linear"] => {
                let mut ends = ends.iter().filter_map(Value::as_str);
                Some(ends.any(|end| path == end || path.ends_with(&format!(".{end}"))))
            }
            _ => None,
        }
    }

    fn covers_layer(&self, path: &str) -> Result<bool> {
        let layers: Vec<u32> = self.0.one_or_many("layers_to_transform")?;
        // A module that is named in full is adapted in any layer.
        let targets = self.0.raw("target_modules").and_then(Value::as_array);
        let is_named = targets.is_some_and(|targets| targets.iter().any(|target| target == path));
        let layer = path.split('.').find_map(|part| part.parse().ok());
        Ok(layers.is_empty() || is_named || layer.is_some_and(|layer| layers.contains(&layer)))
    }
}

/// The config names modules without PEFT's wrapper.
fn in_base_model(module: &str) -> &str {
    module.strip_prefix("base_model.model.").unwrap_or(module)
}
