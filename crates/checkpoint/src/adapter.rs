//! LoRA adapters, as PEFT saves them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ops::{Error, Float, Result, Stored, bail, error};
use serde_json::Value;

use crate::declared::matches_module;
use crate::file::File;
use crate::tensor::Tensor;
use crate::{Config, Folder, containers};

const CONFIG: &str = "adapter_config.json";
/// Each changes the arithmetic unless it is absent, false or empty.
const VARIANTS: [&str; 7] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "layer_replication",
    "arrow_config",
];

pub struct Adapter {
    pub name: String,
    config: Config,
    file: Arc<File>,
    /// By their modules' names.
    pairs: BTreeMap<String, Pair>,
}

struct Pair {
    tensors: [Tensor; 2],
    is_used: AtomicBool,
}

/// `up × down` is added to a module's weight.
#[derive(Clone)]
pub struct LowRank {
    pub down: Stored,
    pub up: Stored,
}

impl Adapter {
    pub fn open(name: &str, folder: &Folder) -> Result<Self> {
        Self::read(name, folder).map_err(|error| blame(name, error))
    }

    fn read(name: &str, folder: &Folder) -> Result<Self> {
        let lacks = |file: &str| {
            error!("missing-file", "{} has no {file}; give the folder that PEFT's save_pretrained() wrote", folder.name)
        };
        let config = folder.config(CONFIG)?.ok_or_else(|| lacks(CONFIG))?;
        if !config.or("peft_type", String::from("LORA"))?.eq_ignore_ascii_case("lora") {
            return Err(config.invalid("peft_type", "LORA"));
        }
        let is_on = |key: &&str| {
            config.raw(key).is_some_and(|value| *value != false && value.as_array().is_none_or(|list| !list.is_empty()))
        };
        if let Some(key) = VARIANTS.into_iter().find(is_on) {
            return Err(unsupported(format_args!("it sets {key}")));
        }
        let (file, tensors) = containers::read_adapter(folder)?.ok_or_else(|| lacks("adapter_model.safetensors"))?;
        let mut pairs = BTreeMap::new();
        for (name, tensor) in &tensors {
            let Some((module, rest)) = name.split_once(".lora_A.").or(name.split_once(".lora_B.")) else {
                return Err(unsupported(format_args!("it holds {name}, which is no low-rank matrix")));
            };
            let half = |letter| {
                let other = tensors.get(&format!("{module}.lora_{letter}.{rest}")).cloned();
                other.ok_or_else(|| {
                    error!("missing-tensor", "{tensor} has no lora_{letter} beside it; save the adapter again")
                })
            };
            pairs.insert(module.into(), Pair { tensors: [half('A')?, half('B')?], is_used: false.into() });
        }
        if pairs.is_empty() {
            bail!("missing-tensor", "{} holds no tensors; save the adapter again", file.name);
        }
        Ok(Self { name: name.into(), config, file, pairs })
    }

    pub fn fetch(&self) -> Result<()> {
        self.file.fetch()
    }

    /// Text that differs for any adapter that could give other weights.
    pub fn identity(&self) -> Option<String> {
        Some(format!("{} {:?}", self.file.identity()?, self.config.entries()))
    }

    /// For modules that `alpha_pattern` does not name.
    pub fn alpha(&self) -> Result<f64> {
        self.config.or("lora_alpha", 8.0)
    }

    /// As [`crate::Checkpoint::samples`].
    pub fn samples(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.pairs.values().flat_map(|pair| &pair.tensors).map(Tensor::sample)
    }

    /// `module` is a decoder's, from its list of layers on, since what comes before that differs between libraries.
    pub fn find(&self, module: &str, outputs: usize, inputs: usize) -> Result<Option<LowRank>> {
        let is_wanted = |name: &str| {
            name.strip_suffix(module)
                .is_some_and(|start| (start.is_empty() || start.ends_with('.')) && !start.contains("vis"))
        };
        let Some((name, pair)) = self.pairs.iter().find(|(name, _)| is_wanted(name)) else {
            return Ok(None);
        };
        pair.is_used.store(true, Ordering::Relaxed);
        self.low_rank(name, pair, [outputs, inputs]).map(Some).map_err(|error| blame(&self.name, error))
    }

    fn low_rank(
        &self,
        module: &str,
        Pair { tensors: [down, up], .. }: &Pair,
        [outputs, inputs]: [usize; 2],
    ) -> Result<LowRank> {
        let rank = down.shape.first().copied().unwrap_or(0);
        if down.shape != [rank, inputs] || up.shape != [outputs, rank] || !(1..=1024).contains(&rank) {
            bail!(
                "misshapen-tensor",
                "{module} has the shapes {:?} and {:?}, which do not fit a projection from {inputs} to {outputs} at a rank of up to 1024; use the model that it was trained on",
                down.shape,
                up.shape
            );
        }
        let patterns = self.config.section("alpha_pattern")?.unwrap_or_default();
        let own = patterns
            .entries()
            .iter()
            .find(|(key, _)| matches_module(&[format!(r"re:(.*\.)?({})$", key.trim_start_matches('^'))], module));
        let alpha = own.map(|(_, alpha)| alpha).and_then(Value::as_f64).map_or_else(|| self.alpha(), Ok)?;
        let scale = alpha / if self.config.or("use_rslora", false)? { (rank as f64).sqrt() } else { rank as f64 };
        let scaled = |tensor: &Tensor, scale: f32| {
            let (tensor, width) = (tensor.clone(), tensor.shape[1]);
            Stored::dense([tensor.shape[0], width], Float::F32, move |rows| {
                Ok(tensor
                    .floats(rows.start * width..rows.end * width)?
                    .into_iter()
                    .map(|value| value * scale)
                    .collect())
            })
        };
        down.float().and(up.float())?;
        Ok(LowRank { down: scaled(down, 1.0), up: scaled(up, scale as f32) })
    }

    /// Fails if the model has not asked for all of its matrices.
    pub fn expect_all_used(&self) -> Result<()> {
        match self.pairs.iter().find(|(_, pair)| !pair.is_used.load(Ordering::Relaxed)) {
            None => Ok(()),
            Some((module, _)) => {
                let cause =
                    format!("it adapts {module}, which is no attention or MLP projection of this model's decoder");
                Err(blame(&self.name, unsupported(cause)))
            }
        }
    }
}

fn unsupported(cause: impl fmt::Display) -> Error {
    error!(
        "unsupported-adapter",
        "{cause}. Check that it is for this model, or merge it in with PEFT's merge_and_unload()"
    )
}

fn blame(name: &str, error: Error) -> Error {
    Error::new(error.code, format!("the adapter {name:?}: {error}"))
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
