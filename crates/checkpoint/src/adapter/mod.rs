//! LoRA adapters, as PEFT saves them.

mod config;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ops::{Error, Float, Result, Stored, bail, error};

use self::config::LoraConfig;
use crate::file::File;
use crate::tensor::Tensor;
use crate::{Folder, containers};

const CONFIG: &str = "adapter_config.json";
/// Tensors that VeLoRA and MonteCLoRA use only in training.
const TRAINING_STATE: [&str; 2] = [".lora_velora_embed", ".lora_monteclora_sampler."];

pub struct Adapter {
    pub name: String,
    config: LoraConfig,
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
            error!(
                "missing-file",
                "{} has no {file}; give the folder that PEFT's save_pretrained() wrote",
                folder.name
            )
        };
        let config = LoraConfig::new(folder.config(CONFIG)?.ok_or_else(|| lacks(CONFIG))?)?;
        let (file, tensors) =
            containers::read_adapter(folder)?.ok_or_else(|| lacks("adapter_model.safetensors"))?;
        let mut pairs = BTreeMap::new();
        for (name, tensor) in &tensors {
            if TRAINING_STATE.iter().any(|part| name.contains(part)) {
                continue;
            }
            let Some((module, rest)) = name.split_once(".lora_A.").or(name.split_once(".lora_B."))
            else {
                return Err(unsupported(format_args!(
                    "it holds {name}, which is no low-rank matrix"
                )));
            };
            let half = |letter| {
                let other = tensors
                    .get(&format!("{module}.lora_{letter}.{rest}"))
                    .cloned();
                other.ok_or_else(|| {
                    error!(
                        "missing-tensor",
                        "{tensor} has no lora_{letter} beside it; save the adapter again"
                    )
                })
            };
            let pair = Pair {
                tensors: [half('A')?, half('B')?],
                is_used: false.into(),
            };
            let down = pair.tensors[0].name.clone();
            if let Some(other) = pairs
                .insert(module.into(), pair)
                .filter(|other: &Pair| other.tensors[0].name != down)
            {
                return Err(unsupported(format_args!(
                    "it holds both {} and {down}",
                    other.tensors[0].name
                )));
            }
            config.expect_targeted(module)?;
        }
        if pairs.is_empty() {
            bail!(
                "missing-tensor",
                "{} holds no tensors; save the adapter again",
                file.name
            );
        }
        Ok(Self {
            name: name.into(),
            config,
            file,
            pairs,
        })
    }

    pub fn fetch(&self) -> Result<()> {
        self.file.fetch()
    }

    /// Text that differs for any adapter that could give other weights.
    pub fn identity(&self) -> Option<String> {
        Some(format!(
            "{} {:?}",
            self.file.identity()?,
            self.config.0.entries()
        ))
    }

    /// For modules that `alpha_pattern` does not name.
    pub fn alpha(&self) -> Result<f64> {
        self.config.alpha()
    }

    /// As [`crate::Checkpoint::samples`].
    pub fn samples(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.pairs
            .values()
            .flat_map(|pair| &pair.tensors)
            .map(Tensor::sample)
    }

    /// `module` is a decoder's, from its list of layers on, since what comes before that differs
    /// between libraries.
    pub fn find(&self, module: &str, outputs: usize, inputs: usize) -> Result<Option<LowRank>> {
        let is_wanted = |name: &str| {
            name.strip_suffix(module).is_some_and(|start| {
                (start.is_empty() || start.ends_with('.')) && !start.contains("vis")
            })
        };
        let Some((name, pair)) = self.pairs.iter().find(|(name, _)| is_wanted(name)) else {
            return Ok(None);
        };
        pair.is_used.store(true, Ordering::Relaxed);
        self.low_rank(name, pair, [outputs, inputs])
            .map(Some)
            .map_err(|error| blame(&self.name, error))
    }

    fn low_rank(
        &self,
        module: &str,
        Pair {
            tensors: [down, up],
            ..
        }: &Pair,
        [outputs, inputs]: [usize; 2],
    ) -> Result<LowRank> {
        let rank = down.shape.first().copied().unwrap_or(0);
        if down.shape != [rank, inputs]
            || up.shape != [outputs, rank]
            || !(1..=1024).contains(&rank)
        {
            bail!(
                "misshapen-tensor",
                "{module} has the shapes {:?} and {:?}, which do not fit a projection from \
                 {inputs} to {outputs} at a rank of up to 1024; use the model that it was trained \
                 on",
                down.shape,
                up.shape
            );
        }
        let scale = self.config.scale(module, rank)?;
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
        Ok(LowRank {
            down: scaled(down, 1.0),
            up: scaled(up, scale as f32),
        })
    }

    /// Fails if the model has not asked for all of its matrices.
    pub fn expect_all_used(&self) -> Result<()> {
        match self
            .pairs
            .iter()
            .find(|(_, pair)| !pair.is_used.load(Ordering::Relaxed))
        {
            None => Ok(()),
            Some((module, _)) => {
                let cause = format!(
                    "it adapts {module}, which is no attention or MLP projection of this model's \
                     decoder"
                );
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
