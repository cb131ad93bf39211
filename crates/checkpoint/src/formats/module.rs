//! One linear layer's tensors, as a format reads them.

use ops::{Error, Result, Role, error};
use serde_json::Value;

use super::QuantScheme;
use crate::Checkpoint;
use crate::tensor::{Dtype, Tensor};

/// The tensors of one projection, and the shape that the config gives it.
pub struct ModuleTensors<'a> {
    pub checkpoint: &'a Checkpoint,
    pub name: &'a str,
    pub outputs: usize,
    pub inputs: usize,
    pub role: Role,
    /// The tensor with the module's own name.
    bare: Option<&'a Tensor>,
    /// The tensors within it, by their suffixes. They are found once, since each format asks for
    /// several.
    within: Vec<(&'a str, &'a Tensor)>,
}

/// An axis of a weight, numbered as in a config's block sizes.
#[derive(Clone, Copy, PartialEq)]
pub enum WeightAxis {
    Outputs = 0,
    Inputs = 1,
}

fn collect_sizes(key: &str, value: &Value, axis: WeightAxis, sizes: &mut Vec<usize>) {
    let size = match key {
        "group_size" | "q_group_size" if axis == WeightAxis::Inputs => value.as_u64(),
        "weight_block_size" | "block_structure" | "block_size" => value[axis as usize].as_u64(),
        _ => None,
    };
    if let Some(size @ 1..) = size {
        sizes.push(size as usize);
    }
    for (key, value) in value.as_object().into_iter().flatten() {
        if !key.ends_with("activations") {
            collect_sizes(key, value, axis, sizes);
        }
    }
}

pub fn misshapen(tensor: &Tensor, expected: &[usize]) -> Error {
    error!(
        "misshapen-tensor",
        "{tensor} has the shape {:?}, but config.json calls for {expected:?}; use the config that \
         came with these weights",
        tensor.shape
    )
}

impl<'a> ModuleTensors<'a> {
    pub fn new(
        checkpoint: &'a Checkpoint,
        name: &'a str,
        outputs: usize,
        inputs: usize,
        role: Role,
    ) -> Self {
        let mut bare = None;
        let mut within = Vec::new();
        for (suffix, tensor) in checkpoint.within(name) {
            match suffix {
                Some(suffix) => within.push((suffix, tensor)),
                None => bare = Some(tensor),
            }
        }
        Self {
            checkpoint,
            name,
            outputs,
            inputs,
            role,
            bare,
            within,
        }
    }

    /// Does not mark the tensor as used.
    fn find(&self, suffix: &str) -> Option<&'a Tensor> {
        let mut within = self.within.iter();
        within.find_map(|&(own, tensor)| (own == suffix).then_some(tensor))
    }

    pub fn get(&self, suffix: &str) -> Option<Tensor> {
        let tensor = self.find(suffix)?;
        tensor.used.set();
        Some(tensor.clone())
    }

    /// `weight`, or the bare parameter that holds stacked experts.
    pub fn weight(&self) -> Option<Tensor> {
        let tensor = self.find("weight").or(self.bare)?;
        tensor.used.set();
        Some(tensor.clone())
    }

    /// The dtype of [`Self::weight`], to detect a format. Does not mark the tensor as used.
    pub fn weight_dtype(&self) -> Option<Dtype> {
        Some(self.find("weight").or(self.bare)?.dtype)
    }

    /// The same for any other tensor.
    pub fn dtype(&self, suffix: &str) -> Option<Dtype> {
        Some(self.find(suffix)?.dtype)
    }

    /// How the config says that it is quantized, if it says so validly.
    pub fn declared(&self) -> Option<QuantScheme> {
        self.checkpoint.declared.scheme(self.name)?.ok()
    }

    pub fn require(&self, suffix: &str) -> Result<Tensor> {
        self.get(suffix)
            .ok_or_else(|| self.checkpoint.missing(&format!("{}.{suffix}", self.name)))
    }

    /// Marks tensors as used although they are not needed, such as the scales of an unquantized
    /// weight.
    pub fn skip(&self, suffixes: &[&str]) {
        for tensor in suffixes.iter().filter_map(|suffix| self.find(suffix)) {
            tensor.used.set();
        }
    }

    /// Checks a tensor's dtype and shape.
    pub fn expect(&self, tensor: Tensor, dtype: Dtype, shape: &[usize]) -> Result<Tensor> {
        if tensor.dtype != dtype {
            return Err(self.unknown());
        }
        tensor.with_shape(shape)
    }

    /// The group size, given that `tensor` has `num_groups` in a row.
    ///
    /// The number alone can be ambiguous: two groups in 192 inputs may have a size of 96 or 128. So
    /// the config's size for this module comes first.
    pub fn group_size(&self, tensor: &Tensor, num_groups: usize) -> Result<usize> {
        let exact =
            Some(self.inputs / num_groups.max(1)).filter(|size| size * num_groups == self.inputs);
        let declared = self.declared().and_then(|scheme| scheme.group);
        if let Some(size) = declared.filter(|&size| self.inputs.div_ceil(size) == num_groups) {
            return Ok(size);
        }
        // One group is a whole row.
        if num_groups == 1 && declared.is_none() {
            return Ok(self.inputs);
        }
        let mut other_declared = self.declared_sizes(WeightAxis::Inputs);
        other_declared.sort_by_key(|&size| Some(size) != exact);
        let mut sizes = other_declared
            .into_iter()
            .chain(exact)
            .chain((2..24).map(|power| 1 << power));
        let size = sizes.find(|&size| self.inputs.div_ceil(size) == num_groups);
        size.ok_or_else(|| {
            error!(
                "misshapen-tensor",
                "{tensor} has {num_groups} groups a row, which fits no group size for {} inputs; \
                 quantize the model again",
                self.inputs
            )
        })
    }

    /// The rows of a shard, if the module is in shards whose blocks make `grid_rows` in all.
    pub fn shard_height(&self, grid_rows: usize) -> Option<usize> {
        let shards = self.checkpoint.declared.shards(self.name)?;
        let block = *self.declared_sizes(WeightAxis::Outputs).first()?;
        let height = self.outputs / shards;
        let fits = height * shards == self.outputs && shards * height.div_ceil(block) == grid_rows;
        fits.then_some(height)
    }

    /// Every group size and block size along `axis` in the quantization config.
    pub fn declared_sizes(&self, axis: WeightAxis) -> Vec<usize> {
        let mut sizes = Vec::new();
        for (key, value) in self.checkpoint.declared.config.entries() {
            collect_sizes(key, value, axis, &mut sizes);
        }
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
            .within
            .iter()
            .map(|&(_, tensor)| tensor)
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
        if let Some(bare) = self.checkpoint.tensor(self.name) {
            found.push(bare.dtype.to_string());
        }
        let has_only_scales = found.iter().all(|tensor| {
            ["scale", "zero", "g_idx"]
                .iter()
                .any(|word| tensor.contains(word))
        });
        match self.checkpoint.declared.config.raw("quant_method") {
            _ if has_only_scales => self.checkpoint.missing(&format!("{}.weight", self.name)),
            Some(method) => self.unsupported(format_args!(
                "{} under the quant_method {method}",
                found.join(", ")
            )),
            None => self.unsupported(found.join(", ")),
        }
    }
}
