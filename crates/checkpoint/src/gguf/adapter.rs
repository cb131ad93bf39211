//! LoRA adapters in GGUF, whose matrices the converter has changed as it does a model's weights.

use std::collections::BTreeMap;
use std::sync::Arc;

use ops::{Result, bail};
use serde_json::{Value, json};

use super::families::GgufFamily;
use super::{names, tensors};
use crate::Config;
use crate::file::File;
use crate::tensor::Tensor;

/// The only module whose inputs the converter may reorder. Of the others it reorders the outputs.
const REORDERED_INPUTS: &str = "ssm_out";

pub struct GgufAdapter {
    metadata: Config,
    family: &'static GgufFamily,
    pub file: Arc<File>,
    stored: BTreeMap<String, Tensor>,
}

impl GgufAdapter {
    pub(super) fn new(metadata: Config, files: &[Arc<File>], stored: Vec<Tensor>) -> Result<Self> {
        metadata.expect("adapter.type", "lora")?;
        let [file] = files else {
            return Err(metadata.invalid("split.count", "1 in an adapter"));
        };
        let mut by_name = BTreeMap::new();
        for tensor in stored {
            tensors::insert(&mut by_name, tensor)?;
        }
        Ok(Self {
            family: GgufFamily::of(&metadata)?,
            metadata,
            file: file.clone(),
            stored: by_name,
        })
    }

    /// In transformers.
    pub fn model_type(&self) -> &'static str {
        self.family.model_type
    }

    /// Its keys, as PEFT's.
    pub fn config(&self) -> Result<Config> {
        let config = json!({
            "lora_alpha": self.metadata.or("adapter.lora.alpha", 0.0)?,
            "alora_invocation_tokens": self.metadata.raw("adapter.alora.invocation_tokens"),
        });
        Config::new(&self.file.name, config)
    }

    /// By PEFT's names. The file does not have the model's sizes, so they come from `base`, its
    /// config. A tensor that is no low-rank matrix keeps its name.
    pub fn tensors(&self, base: &Config) -> Result<BTreeMap<String, Tensor>> {
        let config = with_heads(base)?;
        let mut renamed = BTreeMap::new();
        for (name, tensor) in &self.stored {
            match name.rsplit_once('.') {
                Some((weight, "lora_a")) => self.add_module(&mut renamed, weight, &config)?,
                Some((weight, "lora_b")) => drop(self.matrix(weight, "lora_a")?),
                _ => tensors::insert(&mut renamed, tensor.clone())?,
            }
        }
        Ok(renamed)
    }

    fn add_module(
        &self,
        renamed: &mut BTreeMap<String, Tensor>,
        weight: &str,
        config: &Config,
    ) -> Result<()> {
        let mut matrices = [
            ("lora_B", self.matrix(weight, "lora_b")?),
            ("lora_A", self.matrix(weight, "lora_a")?),
        ];
        if names::module(weight) == REORDERED_INPUTS {
            matrices.reverse();
        }
        let [(changed_name, changed), (kept_name, kept)] = matrices;
        for part in tensors::restore(self.family, config, changed)? {
            let module = part.name.trim_end_matches(".weight").to_owned();
            for (name, mut matrix) in [(changed_name, part), (kept_name, kept.clone())] {
                matrix.name = format!("{module}.{name}.weight");
                tensors::insert(renamed, matrix)?;
            }
        }
        Ok(())
    }

    /// Under the name of the weight that it adapts.
    fn matrix(&self, weight: &str, suffix: &str) -> Result<Tensor> {
        let Some(mut matrix) = self.stored.get(&format!("{weight}.{suffix}")).cloned() else {
            bail!(
                "missing-tensor",
                "{} has no {suffix} for {weight:.80?}; convert the adapter again",
                self.file.name
            );
        };
        matrix.name = weight.into();
        Ok(matrix)
    }
}

/// The decoder's config, with its heads as a GGUF model's config has them.
fn with_heads(base: &Config) -> Result<Config> {
    let mut config = base.section("text_config")?.unwrap_or(base.clone());
    let num_heads = config.or("num_attention_heads", config.or("n_head", 1usize)?)?;
    let head_dim = config
        .get::<usize>("hidden_size")?
        .map(|size| size / num_heads);
    let defaults = [
        ("num_attention_heads", Value::from(num_heads)),
        ("num_key_value_heads", num_heads.into()),
        ("head_dim", head_dim.into()),
    ];
    for (key, default) in defaults {
        if config.raw(key).is_none() {
            config.set(key, default);
        }
    }
    Ok(config)
}
