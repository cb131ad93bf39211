//! LoRA adapters (arXiv:2106.09685), as PEFT saves them or as llama.cpp converts them.

mod config;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ops::{Error, Float, Result, Stored, bail, error};

use self::config::LoraConfig;
use crate::file::File;
use crate::formats::BlockType;
use crate::renames::transformers_name;
use crate::tensor::Tensor;
use crate::{Config, Folder, containers};

const CONFIG: &str = "adapter_config.json";
/// Tensors that VeLoRA and MonteCLoRA use only in training.
const TRAINING_STATE: [&str; 2] = [".lora_velora_embed", ".lora_monteclora_sampler."];

pub struct Adapter {
    pub name: String,
    config: LoraConfig,
    file: Arc<File>,
    /// By module name.
    modules: BTreeMap<String, LoraWeights>,
}

struct LoraWeights {
    lora_a: Tensor,
    lora_b: Tensor,
    is_used: AtomicBool,
}

impl LoraWeights {
    fn rank(&self) -> usize {
        self.lora_a.shape.first().copied().unwrap_or(0)
    }
}

/// A module's weight is adapted by `up × down`: PEFT's `lora_B`, with the scaling, and `lora_A`.
#[derive(Clone)]
pub struct LowRank {
    pub down: Stored,
    pub up: Stored,
}

impl Adapter {
    pub const MAX_RANK: usize = 1024;

    /// `base` is the config of the model that it adapts.
    pub fn open(name: &str, folder: &Folder, base: &Config) -> Result<Self> {
        Self::read(name, folder, base).map_err(|error| with_adapter_name(name, error))
    }

    fn read(name: &str, folder: &Folder, base: &Config) -> Result<Self> {
        expect_same_multipliers(folder, base)?;
        if let Some(gguf) = folder.gguf_adapter() {
            let config = LoraConfig::of_gguf(gguf.config()?)?;
            return Self::new(name, config, gguf.file.clone(), &gguf.tensors(base)?);
        }
        if folder.is_gguf() {
            bail!(
                "unsupported-adapter",
                "{} is a model, not an adapter; give a file that convert_lora_to_gguf.py wrote",
                folder.name
            );
        }
        let missing_file = |file: &str| {
            error!(
                "missing-file",
                "{} has no {file}; give the folder that PEFT's save_pretrained() wrote",
                folder.name
            )
        };
        let config = LoraConfig::new(folder.config(CONFIG)?.ok_or_else(|| missing_file(CONFIG))?)?;
        let (file, tensors) = containers::read_adapter(folder)?
            .ok_or_else(|| missing_file("adapter_model.safetensors"))?;
        Self::new(name, config, file, &tensors)
    }

    fn new(
        name: &str,
        config: LoraConfig,
        file: Arc<File>,
        tensors: &BTreeMap<String, Tensor>,
    ) -> Result<Self> {
        let mut modules = BTreeMap::<String, LoraWeights>::new();
        for (name, tensor) in tensors {
            if TRAINING_STATE.iter().any(|part| name.contains(part)) {
                continue;
            }
            let Some((module, suffix)) =
                name.split_once(".lora_A.").or(name.split_once(".lora_B."))
            else {
                return Err(unsupported(format_args!(
                    "it holds {name}, which is no low-rank matrix"
                )));
            };
            let matrix = |letter| {
                let found = tensors.get(&format!("{module}.lora_{letter}.{suffix}"));
                found.cloned().ok_or_else(|| {
                    error!(
                        "missing-tensor",
                        "{tensor} has no lora_{letter} beside it; save the adapter again"
                    )
                })
            };
            let weights = LoraWeights {
                lora_a: matrix('A')?,
                lora_b: matrix('B')?,
                is_used: false.into(),
            };
            if let Some(other) = modules.get(module)
                && other.lora_a.name != weights.lora_a.name
            {
                return Err(unsupported(format_args!(
                    "it holds both {} and {}",
                    other.lora_a.name, weights.lora_a.name
                )));
            }
            modules.insert(module.into(), weights);
            config.expect_targeted(module)?;
        }
        if modules.is_empty() {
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
            modules,
        })
    }

    pub fn fetch(&self) -> Result<()> {
        self.file.fetch()
    }

    /// A cache key, which changes whenever the adapter's weights could.
    pub fn identity(&self) -> Option<String> {
        Some(format!(
            "{} {:?}",
            self.file.identity()?,
            self.config.json.entries()
        ))
    }

    /// A hash of all that it adds to a model, whatever its name and path. It reads every matrix.
    pub fn content_hash(&self) -> Result<[u8; 32]> {
        let mut hasher = blake3::Hasher::new();
        for (module, weights) in &self.modules {
            let scaling = self.config.scaling(module, weights.rank())?;
            hasher.update(format!("{module:?} {scaling}").as_bytes());
            for matrix in [&weights.lora_a, &weights.lora_b] {
                hasher.update(format!(" {} {:?}", matrix.dtype, matrix.shape).as_bytes());
                // A clone frees what it has read.
                hasher.update(&matrix.clone().read(0..matrix.len())?);
            }
        }
        Ok(hasher.finalize().into())
    }

    /// The highest rank among its modules.
    pub fn rank(&self) -> usize {
        self.modules
            .values()
            .map(LoraWeights::rank)
            .fold(0, usize::max)
    }

    /// For the modules that `alpha_pattern` does not match.
    pub fn alpha(&self) -> Result<f64> {
        Ok(self.config.alpha())
    }

    /// As [`crate::Checkpoint::samples`].
    pub fn samples(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.modules
            .values()
            .flat_map(|weights| [&weights.lora_a, &weights.lora_b])
            .map(Tensor::sample)
    }

    /// `module` is a path in the decoder from `layers` on, since libraries differ in what comes
    /// before. The adapter may spell it as the checkpoint does, or as transformers does.
    pub fn find(
        &self,
        family: &str,
        module: &str,
        outputs: usize,
        inputs: usize,
    ) -> Result<Option<LowRank>> {
        if let Some(found) = self.find_named(module, outputs, inputs)? {
            return Ok(Some(found));
        }
        let renamed = transformers_name(family, module);
        if renamed == module {
            return Ok(None);
        }
        if !renamed.ends_with(".gate_up_proj") || module.ends_with(".gate_up_proj") {
            return self.find_named(&renamed, outputs, inputs);
        }
        let first = if module.ends_with(".up_proj") {
            outputs
        } else {
            0
        };
        let fused = self.find_named(&renamed, 2 * outputs, inputs)?;
        Ok(fused.map(|LowRank { down, up }| LowRank {
            down,
            up: up.rows(first..first + outputs),
        }))
    }

    fn find_named(&self, module: &str, outputs: usize, inputs: usize) -> Result<Option<LowRank>> {
        let is_wanted = |name: &str| {
            name.strip_suffix(module).is_some_and(|prefix| {
                (prefix.is_empty() || prefix.ends_with('.')) && !prefix.contains("vis")
            })
        };
        let Some((name, weights)) = self.modules.iter().find(|(name, _)| is_wanted(name)) else {
            return Ok(None);
        };
        weights.is_used.store(true, Ordering::Relaxed);
        self.low_rank(name, weights, outputs, inputs)
            .map(Some)
            .map_err(|error| with_adapter_name(&self.name, error))
    }

    fn low_rank(
        &self,
        module: &str,
        weights: &LoraWeights,
        outputs: usize,
        inputs: usize,
    ) -> Result<LowRank> {
        let LoraWeights { lora_a, lora_b, .. } = weights;
        let rank = weights.rank();
        let a_shape = shape(lora_a);
        let b_shape = shape(lora_b);
        if a_shape != [rank, inputs]
            || b_shape != [outputs, rank]
            || !(1..=Self::MAX_RANK).contains(&rank)
        {
            bail!(
                "misshapen-tensor",
                "{module} has the shapes {a_shape:?} and {b_shape:?}, which do not fit a \
                 projection from {inputs} to {outputs} at a rank of up to {}; use the model that \
                 it was trained on",
                Self::MAX_RANK
            );
        }
        let scaling = self.config.scaling(module, rank)?;
        Ok(LowRank {
            down: scaled(lora_a, 1.0)?,
            up: scaled(lora_b, scaling as f32)?,
        })
    }

    /// Fails if the model has not asked for all of its matrices.
    pub fn expect_all_used(&self) -> Result<()> {
        for (module, weights) in &self.modules {
            if !weights.is_used.load(Ordering::Relaxed) {
                let cause = format!(
                    "it adapts {module}, which is not among this model's projections that can \
                     take an adapter"
                );
                return Err(with_adapter_name(&self.name, unsupported(cause)));
            }
        }
        Ok(())
    }
}

/// In weights, where a quantized tensor counts bytes.
fn shape(matrix: &Tensor) -> Vec<usize> {
    let mut shape = matrix.shape.clone();
    if let Some(block) = BlockType::of(matrix.dtype)
        && let Some(width) = shape.last_mut()
    {
        *width = *width / block.bytes * block.weights;
    }
    shape
}

fn scaled(matrix: &Tensor, scale: f32) -> Result<Stored> {
    let matrix = matrix.clone();
    let width = shape(&matrix)[1];
    let quantized = BlockType::of(matrix.dtype).map(|block| block.matrix(matrix.clone(), None));
    if quantized.is_none() {
        matrix.float()?;
    }
    let rows = matrix.shape[0];
    Ok(Stored::dense([rows, width], Float::F32, move |rows| {
        let values = match &quantized {
            Some(quantized) => quantized.read(rows)?.dequantize(),
            None => matrix.floats(rows.start * width..rows.end * width)?,
        };
        Ok(values.into_iter().map(|value| value * scale).collect())
    }))
}

/// llama.cpp's converter puts Falcon-H1's multipliers into a model's weights, and into an
/// adapter's.
fn expect_same_multipliers(adapter: &Folder, base: &Config) -> Result<()> {
    let in_base = base.is_on("multipliers_are_in_weights");
    let in_adapter = adapter
        .gguf_adapter()
        .is_some_and(|gguf| gguf.model_type() == "falcon_h1");
    if in_base != in_adapter {
        return Err(unsupported(
            "a Falcon-H1 model and its adapter must both be in GGUF, or neither",
        ));
    }
    Ok(())
}

fn unsupported(cause: impl fmt::Display) -> Error {
    error!(
        "unsupported-adapter",
        "{cause}. Check that it is for this model, or merge it in with PEFT's merge_and_unload()"
    )
}

fn with_adapter_name(name: &str, error: Error) -> Error {
    Error::new(error.code, format!("the adapter {name:?}: {error}"))
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.fmt(f)
    }
}
