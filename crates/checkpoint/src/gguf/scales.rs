//! The tensors `MODULE.scale`, which multiply a whole matrix of F8_E4M3 or NVFP4, or each expert's.

use std::collections::{BTreeMap, BTreeSet};

use ops::Result;

use super::families::GgufFamily;
use super::{names, tensors};
use crate::tensor::Tensor;

/// By the names of their weights.
pub struct Scales(BTreeMap<String, Tensor>);

impl Scales {
    /// Also drops the scales of inputs, since activations are kept at a higher precision.
    pub fn take_from(family: &GgufFamily, stored: &mut Vec<Tensor>) -> Self {
        let all_names = BTreeSet::from_iter(stored.iter().map(|tensor| tensor.name.clone()));
        let mut scales = BTreeMap::new();
        stored.retain(|tensor| {
            let Some((module, suffix)) = tensor.name.rsplit_once('.') else {
                return true;
            };
            let weight = format!("{module}.weight");
            if !all_names.contains(&weight) || names::is_parameter(family, &tensor.name) {
                return true;
            }
            if suffix == "scale" {
                scales.insert(weight, tensor.clone());
            }
            !["scale", "input_scale"].contains(&suffix)
        });
        Self(scales)
    }

    /// One for each of the `count` matrices in a tensor, or none.
    pub fn of(&self, weight: &Tensor, count: usize) -> Result<Vec<Tensor>> {
        let Some(scale) = self.0.get(&weight.name) else {
            return Ok(Vec::new());
        };
        if scale.shape != [count] {
            return Err(tensors::misfit(scale));
        }
        Ok(scale.unstack())
    }
}
