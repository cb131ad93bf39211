//! Unquantized weights.

use ops::{Float, Result, Role, Stored, Weight, WeightSpec};

use super::Module;
use crate::tensor::Dtype;

pub fn read(module: &Module) -> Result<Option<Stored>> {
    let Some(tensor) = module.weight() else {
        return Ok(None);
    };
    let Dtype::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)) = tensor.dtype else {
        return Ok(None);
    };
    let (outputs, inputs, transposed) = (module.outputs, module.inputs, module.role == Role::Transposed);
    let tensor = tensor.with_shape(&if transposed { [inputs, outputs] } else { [outputs, inputs] })?;
    Ok(Some(Stored::new(float.name(), WeightSpec::dense(outputs, inputs, float), move |rows, spec| {
        let codes = if transposed { tensor.columns(rows)? } else { tensor.rows(&rows, inputs)? };
        Ok(Weight::new(spec, codes, Vec::new()))
    })))
}
