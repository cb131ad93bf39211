//! A model's tensors, by name, and a record of which have been used.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use ops::{Error, Float, Result, Role, Source, Stored, Weight, WeightSpec, bail, error};

use crate::containers::{self, Contents};
use crate::formats::{self, ModuleTensors};
use crate::tensor::{Dtype, Tensor};
use crate::{Config, Declared, Folder};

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

/// The headers of a model's weight files. Nothing more is read until a [`Stored`] is.
pub struct Checkpoint {
    contents: Contents,
    /// The quantization config. Formats read only what their tensors cannot tell.
    pub(crate) quantization: Config,
    used: Mutex<BTreeSet<String>>,
}

impl Checkpoint {
    /// Returns `None` for a folder with no weight files.
    pub fn open(
        folder: &Folder,
        Declared(quantization): Declared,
        warnings: &mut Vec<Error>,
    ) -> std::result::Result<Option<Self>, Vec<Error>> {
        Ok(containers::read(folder, warnings)?.map(|contents| Self {
            contents,
            quantization,
            used: Mutex::default(),
        }))
    }

    /// The weights of one of sentence-transformers' modules.
    pub fn of_module(folder: &Folder, path: &str) -> Result<Self> {
        Ok(Self {
            contents: containers::read_subfolder(folder, path)?,
            quantization: Config::default(),
            used: Mutex::default(),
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
            self.quantization.entries()
        ))
    }

    /// The first bytes of each tensor. Unlike [`Self::identity`], they are the same for a copy.
    pub fn samples(&self) -> impl Iterator<Item = Result<Vec<u8>>> {
        self.contents.tensors.values().map(Tensor::sample)
    }

    /// Tensors that no model has asked for so far, apart from the usual leftovers.
    pub fn unused(&self) -> Vec<&str> {
        let used = self.used.lock().unwrap_or_else(PoisonError::into_inner);
        let is_leftover = |name: &str| {
            LEFTOVERS
                .iter()
                .chain(ACTIVATION_SCALES)
                .any(|suffix| name.ends_with(suffix))
        };
        self.contents
            .tensors
            .keys()
            .map(String::as_str)
            .filter(|name| !used.contains(*name) && !is_leftover(name))
            .collect()
    }

    pub(crate) fn tensor(&self, name: &str) -> Option<&Tensor> {
        let tensor = self.contents.tensors.get(name)?;
        self.used
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(name.into());
        Some(tensor)
    }

    /// Does not mark the tensor as used.
    pub(crate) fn dtype(&self, name: &str) -> Option<Dtype> {
        self.contents.tensors.get(name).map(|tensor| tensor.dtype)
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (&String, &Tensor)> {
        self.contents.tensors.iter()
    }

    pub(crate) fn metadata(&self, key: &str) -> Option<&str> {
        self.contents.metadata.get(key).map(String::as_str)
    }

    /// The tensors whose names begin with `module` and a dot.
    pub(crate) fn within(&self, module: &str) -> impl Iterator<Item = &Tensor> {
        self.contents
            .tensors
            .range(format!("{module}.")..format!("{module}/"))
            .map(|(_, tensor)| tensor)
    }

    pub(crate) fn missing(&self, name: &str) -> Error {
        error!(
            "missing-tensor",
            "the checkpoint has no tensor {name}, which config.json calls for; download it again, \
             or mend the config"
        )
    }
}

impl Source for Checkpoint {
    fn contains(&self, name: &str) -> bool {
        self.contents.tensors.contains_key(name)
            || self.metadata(name).is_some()
            || self.within(name).next().is_some()
    }

    fn matrix(&self, module: &str, outputs: usize, inputs: usize, role: Role) -> Result<Stored> {
        formats::read(&ModuleTensors {
            checkpoint: self,
            name: module,
            outputs,
            inputs,
            role,
        })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Stored> {
        let tensor = self.tensor(name).ok_or_else(|| self.missing(name))?.clone();
        if tensor.len() != len {
            return Err(formats::misshapen(&tensor, &[len]));
        }
        if name.ends_with("conv1d.weight")
            && matches!(tensor.shape[..], [_, kernel_size, _] if kernel_size > 1)
        {
            bail!(
                "unknown-format",
                "{tensor} has the shape {:?}, where PyTorch has [channels, 1, taps]. MLX saves it \
                 with the taps second, and changes the norms too; use the checkpoint as it was \
                 before it was converted",
                tensor.shape
            );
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
