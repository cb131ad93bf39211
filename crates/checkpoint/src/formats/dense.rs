//! Unquantized weights.

use std::sync::OnceLock;

use ops::{Float, Result, Role, Stored, Weight, WeightSpec};

use super::{Module, misshapen};
use crate::tensor::Dtype;

pub fn read(module: &Module) -> Result<Option<Stored>> {
    // Stacked experts are a bare tensor, with the experts' rows one after another.
    let Some(tensor) = module.get("weight").or_else(|| module.checkpoint.tensor(module.name).cloned()) else {
        return Ok(None);
    };
    let Dtype::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)) = tensor.dtype else {
        return Ok(None);
    };
    let (outputs, inputs, transposed) = (module.outputs, module.inputs, module.role == Role::Transposed);
    let expected = if transposed { [inputs, outputs] } else { [outputs, inputs] };
    if tensor.shape.last() != Some(&expected[1]) || tensor.len() != outputs * inputs {
        return Err(misshapen(&tensor, &expected));
    }
    let whole = OnceLock::new();
    Ok(Some(Stored::new(float.name(), WeightSpec::dense(outputs, inputs, float), move |rows, spec| {
        if !transposed {
            return Ok(Weight::new(spec, tensor.rows(&rows, inputs)?, Vec::new()));
        }
        let whole = whole.get_or_init(|| tensor.all()).as_ref().map_err(Clone::clone)?;
        let width = float.bytes();
        let mut codes = vec![0; rows.len() * inputs * width];
        for (input, stored) in whole.chunks_exact(outputs * width).enumerate() {
            for (row, value) in stored[rows.start * width..rows.end * width].chunks_exact(width).enumerate() {
                codes[(row * inputs + input) * width..][..width].copy_from_slice(value);
            }
        }
        Ok(Weight::new(spec, codes, Vec::new()))
    })))
}
