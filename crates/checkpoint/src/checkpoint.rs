//! A model's tensors, by name, and a record of which have been used.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Bound;

use ops::{Error, Float, Result, Role, Source, Stored, Weight, WeightSpec, bail, error};

use crate::containers::{self, Contents};
use crate::formats::{self, BlockType, ModuleTensors};
use crate::tensor::{Dtype, Tensor};
use crate::{Config, Declared, Folder, mlx};

/// Name suffixes of tensors that checkpoints often have and no model needs.
pub const LEFTOVERS: &[&str] = &[
    "inv_freq",
    "cos_cached",
    "sin_cached",
    ".attn.bias",
    ".attn.masked_bias",
    "position_ids",
    ".q_scale",
    ".prob_scale",
    ".k_zero_point",
    ".v_zero_point",
];

/// Name suffixes of calibrated scales for activations and the KV cache. They may go unused, because
/// both are kept at a higher precision.
const ACTIVATION_SCALES: &[&str] = &[
    ".input_scale",
    ".input_scale_ub",
    ".input_global_scale",
    ".input_zero_point",
    ".activation_scale",
    "_proj_input_scale",
    "_proj_activation_scale",
    ".output_scale",
    ".output_zero_point",
    ".prob_output_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".q_zero_point",
    // Transformer Engine's amax history.
    "._extra_state",
];

/// Name suffixes of the parameters that are whole numbers.
const INTEGER_TENSORS: &[&str] = &[".tid2eid", ".layer_multipliers", "d2t"];

/// The headers of a model's weight files. Nothing more is read until a [`Stored`] is.
pub struct Checkpoint {
    contents: Contents,
    /// The quantization config. Formats read only what their tensors cannot tell.
    pub(crate) declared: Declared,
}

impl Checkpoint {
    /// Returns `None` for a folder with no weight files.
    pub fn open(
        folder: &Folder,
        declared: Declared,
        warnings: &mut Vec<Error>,
    ) -> std::result::Result<Option<Self>, Vec<Error>> {
        Ok(containers::read(folder, warnings)?.map(|contents| Self { contents, declared }))
    }

    /// If MLX wrote it, undoes its changes to the tensors, and returns the config that they need.
    pub fn undo_mlx(&mut self, config: &Config) -> Result<Option<Config>> {
        if self.declared.method() != Some("mlx") && !mlx::has_written(&self.contents) {
            return Ok(None);
        }
        mlx::restore(&mut self.contents, config).map(Some)
    }

    /// The weights of one of sentence-transformers' modules.
    pub fn of_module(folder: &Folder, path: &str) -> Result<Self> {
        Ok(Self {
            contents: containers::read_subfolder(folder, path)?,
            declared: Declared::default(),
        })
    }

    /// Downloads the files that are still on the Hub.
    pub fn fetch(&self) -> Result<()> {
        for file in &self.contents.files {
            file.fetch()?;
        }
        Ok(())
    }

    /// The size of its weight files.
    pub fn file_bytes(&self) -> u64 {
        self.contents.files.iter().map(|file| file.len).sum()
    }

    /// A cache key, which changes whenever the weights could. `None` until the files are fetched.
    pub fn identity(&self) -> Option<String> {
        let files: Vec<_> = self
            .contents
            .files
            .iter()
            .map(|file| file.identity())
            .collect::<Option<_>>()?;
        let mut weight_map = DefaultHasher::new();
        for tensor in self.contents.tensors.values() {
            tensor.file.name.hash(&mut weight_map);
        }
        Some(format!(
            "{files:?} {} {:?}",
            weight_map.finish(),
            self.declared.config.entries()
        ))
    }

    /// The first bytes of each tensor. Unlike [`Self::identity`], they are the same for a copy.
    pub fn samples(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.contents.tensors.values().map(Tensor::sample)
    }

    /// Tensors that no model has asked for so far, apart from the usual leftovers.
    pub fn unused(&self) -> Vec<&str> {
        let is_leftover = |name: &str| {
            LEFTOVERS
                .iter()
                .chain(ACTIVATION_SCALES)
                .any(|suffix| name.ends_with(suffix))
        };
        self.tensors()
            // transformers saves empty tensors for a module of width 0.
            .filter(|(name, tensor)| {
                !tensor.used.is_set() && tensor.len() > 0 && !is_leftover(name)
            })
            .map(|(name, _)| name.as_str())
            .collect()
    }

    pub(crate) fn tensor(&self, name: &str) -> Option<&Tensor> {
        let tensor = self.contents.tensors.get(name)?;
        tensor.used.set();
        Some(tensor)
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.contents.tensors.iter()
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.contents.metadata.get(key).map(String::as_str)
    }

    /// The tensors within a module, by their suffixes, and with `None` the one that has its name.
    /// Does not mark them as used.
    pub(crate) fn within(&self, module: &str) -> impl Iterator<Item = (Option<&str>, &Tensor)> {
        self.contents
            .tensors
            .range::<str, _>((Bound::Included(module), Bound::Unbounded))
            .map_while(move |(name, tensor)| Some((name.strip_prefix(module)?, tensor)))
            .take_while(|(rest, _)| rest.bytes().next().is_none_or(|next| next <= b'.'))
            .filter(|(rest, _)| rest.is_empty() || rest.starts_with('.'))
            .map(|(rest, tensor)| (rest.strip_prefix('.'), tensor))
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        error!(
            "missing-tensor",
            "the checkpoint has no tensor {name}, which config.json calls for; download it again, \
             or mend the config"
        )
    }
}

impl Checkpoint {
    /// Linear attention has one convolution, which some checkpoints store in three parts.
    fn joined_conv1d(&self, name: &str, len: usize) -> Result<Stored> {
        let parts = name.strip_suffix("conv1d.weight").and_then(|module| {
            let part = |letter| self.tensor(&format!("{module}{letter}_conv1d.weight"));
            Some([part('q')?, part('k')?, part('v')?])
        });
        let parts = parts.ok_or_else(|| self.missing(name))?;
        let stored_len = parts
            .iter()
            .fold(0usize, |sum, part| sum.saturating_add(part.len()));
        if stored_len != len {
            bail!(
                "misshapen-tensor",
                "{} and its parts for keys and values have {stored_len} weights in all, but \
                 config.json calls for {len}; use the config that came with these weights",
                parts[0]
            );
        }
        let parts = parts.iter().map(|part| self.vector(&part.name, part.len()));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(Stored::dense([len, 1], Float::F32, move |rows| {
            let values = parts
                .iter()
                .map(Stored::values)
                .collect::<Result<Vec<_>>>()?;
            Ok(values.concat()[rows].into())
        }))
    }
}

/// As [`Source::vector`] describes it.
fn integer_vector(tensor: Tensor, len: usize) -> Result<Stored> {
    let is_in_words = tensor.len().saturating_mul(4) == len;
    if tensor.len() != len && !is_in_words {
        return Err(formats::misshapen(&tensor, &[len]));
    }
    Ok(Stored::dense([len, 1], Float::F32, move |rows| {
        let integers = tensor.integers(0..tensor.len())?;
        let value = |index: usize| {
            if is_in_words {
                f32::from((integers[index / 4] >> (index % 4 * 16)) as u16)
            } else {
                integers[index] as f32
            }
        };
        Ok(rows.map(value).collect())
    }))
}

impl Source for Checkpoint {
    fn contains(&self, name: &str) -> bool {
        self.within(name).next().is_some() || self.metadata(name).is_some()
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        formats::read(&ModuleTensors::new(self, module, outputs, inputs, role))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let Some(tensor) = self.tensor(name).cloned() else {
            return self.joined_conv1d(name, len);
        };
        if matches!(tensor.dtype, Dtype::I32 | Dtype::I64)
            && INTEGER_TENSORS.iter().any(|suffix| name.ends_with(suffix))
        {
            return integer_vector(tensor, len);
        }
        if let Some(block_type) = BlockType::of(tensor.dtype) {
            return block_type.vector(tensor, len);
        }
        if tensor.len() != len {
            return Err(formats::misshapen(&tensor, &[len]));
        }
        let is_kv_scale = name.ends_with("k_scale") || name.ends_with("v_scale");
        Ok(Stored::new(
            tensor.float()?.name(),
            WeightSpec::dense(len, 1, Float::F32),
            move |rows, spec| {
                let mut values = tensor.floats(rows)?;
                // Exporters write 0 or -1 for a KV scale that was never measured.
                for value in &mut values {
                    if is_kv_scale && *value < 1e-20 {
                        *value = 1.0;
                    }
                }
                Ok(Weight::new(
                    spec,
                    Float::F32.encode_all(&values),
                    Vec::new(),
                ))
            },
        ))
    }
}
