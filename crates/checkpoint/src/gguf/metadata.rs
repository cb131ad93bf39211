//! What a file says of its model: the keys under its architecture's prefix, such as `llama.`, and
//! its tensors' shapes.

use std::cell::RefCell;
use std::collections::BTreeSet;

use ops::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::names;
use crate::Config;
use crate::tensor::Tensor;

/// How keys begin that change no answer, or only repeat what the tensors say.
const HARMLESS_KEYS: [&str; 16] = [
    "vocab_size",
    "tensor_data_layout",
    "leading_dense_block_count",
    "interleave_moe_layer_step",
    "moe_every_n_layers",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "expert_group_used_count",
    "rope.scaling.finetuned",
    "classifier.output_labels",
    // A model with no recurrent layers may have these too.
    "ssm.",
    // These are for images and audio.
    "n_deepstack_layers",
    "deepstack_mapping",
    "vision.",
    "audio.",
    "mm.",
];

pub struct ArchMetadata<'a> {
    pub metadata: &'a Config,
    pub architecture: &'static str,
    pub tensors: &'a [Tensor],
    /// Without those for multi-token prediction (MTP).
    pub num_layers: usize,
    read_keys: RefCell<BTreeSet<String>>,
}

impl<'a> ArchMetadata<'a> {
    pub fn new(
        metadata: &'a Config,
        architecture: &'static str,
        tensors: &'a [Tensor],
        num_layers: usize,
    ) -> Self {
        let read_keys = ["block_count", "nextn_predict_layers"].map(String::from);
        Self {
            metadata,
            architecture,
            tensors,
            num_layers,
            read_keys: RefCell::new(read_keys.into()),
        }
    }

    /// Also records that the key is understood.
    fn full_key(&self, key: &str) -> String {
        self.read_keys.borrow_mut().insert(key.into());
        format!("{}.{key}", self.architecture)
    }

    pub fn raw(&self, key: &str) -> Option<&Value> {
        self.metadata.raw(&self.full_key(key))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&self.full_key(key))
    }

    pub fn size(&self, key: &str) -> Result<usize> {
        self.metadata.require(&self.full_key(key))
    }

    /// As a size, but it may be 0.
    pub fn count(&self, key: &str) -> Result<usize> {
        match self.raw(key) {
            Some(value) if *value == 0 => Ok(0),
            _ => self.size(key),
        }
    }

    /// A value for each layer, from one for all or from a list, which may go on into the MTP layers.
    pub fn by_layer(&self, key: &str) -> Result<Option<Vec<Value>>> {
        match self.raw(key) {
            Some(Value::Array(values)) => match values.get(..self.num_layers) {
                Some(values) => Ok(Some(values.into())),
                None => Err(self.invalid(key, "a value for each layer")),
            },
            value => Ok(value.map(|value| vec![value.clone(); self.num_layers])),
        }
    }

    /// Reads 0 as absent.
    pub fn nonzero(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.get::<f64>(key)?.filter(|&number| number != 0.0))
    }

    /// A list with a flag for each layer, which may go on into the MTP layers.
    pub fn flags(&self, key: &str) -> Result<Option<Vec<bool>>> {
        match self.raw(key) {
            None => Ok(None),
            Some(Value::Array(flags)) if flags.len() >= self.num_layers => {
                let is_on = |flag: &Value| *flag != false && *flag != 0;
                Ok(Some(flags[..self.num_layers].iter().map(is_on).collect()))
            }
            Some(_) => Err(self.invalid(key, "a flag for each layer")),
        }
    }

    /// Refuses any other number but 0.
    pub fn expect(&self, key: &str, supported: f64) -> Result<()> {
        if self.nonzero(key)?.is_none_or(|number| number == supported) {
            return Ok(());
        }
        let expected = format!("{supported}: no other is supported for this architecture");
        Err(self.invalid(key, &expected))
    }

    pub fn was_read(&self, key: &str) -> bool {
        self.read_keys.borrow().contains(key)
    }

    /// A key that is on, and that nothing has read, may change the answer.
    pub fn refuse_unread(&self) -> Result<()> {
        let prefix = format!("{}.", self.architecture);
        for full_key in self.metadata.entries().keys() {
            if let Some(key) = full_key.strip_prefix(&prefix)
                && !self.was_read(key)
                && !HARMLESS_KEYS.iter().any(|start| key.starts_with(start))
                && self.metadata.is_on(full_key)
            {
                let expected = "absent: it is not supported for this architecture. Use the \
                                model's safetensors version";
                return Err(self.invalid(key, expected));
            }
        }
        Ok(())
    }

    pub fn invalid(&self, key: &str, expected: &str) -> Error {
        self.metadata.invalid(&self.full_key(key), expected)
    }

    /// The first tensor with this name, in a layer or outside them.
    pub fn tensor(&self, name: &str) -> Option<&'a Tensor> {
        self.tensors.iter().find(|tensor| {
            names::split_layer(&tensor.name).map_or(tensor.name.as_str(), |(_, rest)| rest) == name
        })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensor(name).is_some()
    }

    /// The rows of a matrix, or of each in a stack.
    pub fn rows(&self, name: &str) -> Option<usize> {
        let outer_sizes = self.tensor(name)?.shape.split_last()?.1;
        Some(outer_sizes.last().copied().unwrap_or(1))
    }

    /// For each layer, whether it has this module.
    pub fn layers_with(&self, module: &str) -> Vec<bool> {
        let mut layers = vec![false; self.num_layers];
        for tensor in self.tensors {
            if let Some((layer, _)) = names::split_layer(&tensor.name)
                && let Some(has_module) = layers.get_mut(layer)
            {
                *has_module |= names::module(&tensor.name) == module;
            }
        }
        layers
    }
}
