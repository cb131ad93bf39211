use ops::{Error, Result, Role, error};
use serde_json::Value;

use crate::Checkpoint;
use crate::tensor::{Dtype, Tensor};

/// The tensors of one projection, and the shape that the config gives it.
pub struct Module<'a> {
    pub checkpoint: &'a Checkpoint,
    pub name: &'a str,
    pub outputs: usize,
    pub inputs: usize,
    pub role: Role,
}

pub fn misshapen(tensor: &Tensor, expected: &[usize]) -> Error {
    error!(
        "misshapen-tensor",
        "{tensor} has the shape {:?}, but config.json calls for {expected:?}; use the config that \
         came with these weights",
        tensor.shape
    )
}

impl Module<'_> {
    pub fn get(&self, suffix: &str) -> Option<Tensor> {
        self.checkpoint
            .tensor(&format!("{}.{suffix}", self.name))
            .cloned()
    }

    /// `weight`, or the bare tensor in which stacked experts lie one after another.
    pub fn weight(&self) -> Option<Tensor> {
        self.get("weight")
            .or_else(|| self.checkpoint.tensor(self.name).cloned())
    }

    /// The type of [`Self::weight`], for a format to tell whether it is its own. That does not
    /// count as reading it.
    pub fn weight_dtype(&self) -> Option<Dtype> {
        self.checkpoint
            .dtype(&format!("{}.weight", self.name))
            .or_else(|| self.checkpoint.dtype(self.name))
    }

    pub fn require(&self, suffix: &str) -> Result<Tensor> {
        self.get(suffix)
            .ok_or_else(|| self.checkpoint.missing(&format!("{}.{suffix}", self.name)))
    }

    /// Counts tensors as known although they are not needed, such as the scales of a weight that
    /// was never rounded.
    pub fn skip(&self, suffixes: &[&str]) {
        suffixes.iter().for_each(|suffix| drop(self.get(suffix)));
    }

    /// Holds a tensor to a type and a shape.
    pub fn expect(&self, tensor: Tensor, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        if tensor.dtype != dtype {
            return Err(self.unknown());
        }
        tensor.with_shape(shape)
    }

    /// The size of the groups, of which `tensor` has `count` in a row.
    ///
    /// A count alone can be ambiguous, as two groups in 192 inputs are, so the config's size for
    /// this module comes first.
    pub fn group_size(&self, tensor: &Tensor, count: usize) -> Result<usize> {
        let even = Some(self.inputs / count.max(1)).filter(|size| size * count == self.inputs);
        let config = &self.checkpoint.quantization;
        let own = super::declared_format(config)
            .and_then(|format| (format.declared)(config, self.name).ok()?.group);
        if let Some(size) = own.filter(|&size| self.inputs.div_ceil(size) == count) {
            return Ok(size);
        }
        // One group is a whole row, whatever its size is called.
        if count == 1 && own.is_none() {
            return Ok(self.inputs);
        }
        let mut others = self.declared_sizes(1);
        others.sort_by_key(|&size| Some(size) != even);
        let mut sizes = others
            .into_iter()
            .chain(even)
            .chain((2..24).map(|power| 1 << power));
        let size = sizes.find(|&size| self.inputs.div_ceil(size) == count);
        size.ok_or_else(|| {
            error!(
                "misshapen-tensor",
                "{tensor} has {count} groups a row, which fits no group size for {} inputs; \
                 quantize the model again",
                self.inputs
            )
        })
    }

    /// Every group size in the quantization config, and every block's size along `axis`.
    pub fn declared_sizes(&self, axis: usize) -> Vec<usize> {
        fn collect(key: &str, value: &Value, axis: usize, sizes: &mut Vec<usize>) {
            let size = match key {
                "group_size" | "q_group_size" if axis == 1 => value.as_u64(),
                "weight_block_size" | "block_structure" | "block_size" => value[axis].as_u64(),
                _ => None,
            };
            sizes.extend(size.filter(|&size| size > 0).map(|size| size as usize));
            let inner = value
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| !key.ends_with("activations"));
            inner.for_each(|(key, value)| collect(key, value, axis, sizes));
        }
        let mut sizes = Vec::new();
        self.checkpoint
            .quantization
            .entries()
            .iter()
            .for_each(|(key, value)| collect(key, value, axis, &mut sizes));
        sizes
    }

    pub fn unsupported(&self, stored_as: impl std::fmt::Display) -> Error {
        error!(
            "unknown-format",
            "{} is stored as {stored_as}, which is not a supported format. Use the unquantized \
             model with --quantization int8 or int4",
            self.name
        )
    }

    pub fn unknown(&self) -> Error {
        let tensors = self
            .checkpoint
            .within(self.name)
            .filter(|tensor| !tensor.name.ends_with(".bias"));
        let describe = |tensor: &Tensor| {
            format!(
                "{} ({} {:?})",
                &tensor.name[self.name.len() + 1..],
                tensor.dtype,
                tensor.shape
            )
        };
        let mut found: Vec<_> = tensors.take(8).map(describe).collect();
        found.extend(
            self.checkpoint
                .tensor(self.name)
                .map(|bare| bare.dtype.to_string()),
        );
        let has_only_scales = found.iter().all(|tensor| {
            ["scale", "zero", "g_idx"]
                .iter()
                .any(|word| tensor.contains(word))
        });
        match self.checkpoint.quantization.raw("quant_method") {
            _ if has_only_scales => self.checkpoint.missing(&format!("{}.weight", self.name)),
            Some(method) => self.unsupported(format_args!(
                "{} under the quant_method {method}",
                found.join(", ")
            )),
            None => self.unsupported(found.join(", ")),
        }
    }
}
