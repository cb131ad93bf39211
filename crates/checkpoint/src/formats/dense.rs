//! Unquantized weights.

use ops::{Float, Result, Role, Stored, Weight, WeightSpec, bail};

use super::ModuleTensors;
use crate::tensor::Dtype;

pub fn read(module: &ModuleTensors) -> Result<Option<Stored>> {
    let Some(mut tensor) = module.weight() else {
        return Ok(None);
    };
    let Dtype::Float(float @ (Float::F32 | Float::F16 | Float::Bf16)) = tensor.dtype else {
        return Ok(None);
    };
    // Before compression, a compressed-tensors model has its original weights beside calibrated
    // scales.
    let is_uncompressed = module
        .checkpoint
        .declared
        .config
        .raw("quantization_status")
        .is_some_and(|status| status != "compressed");
    let scale = ["weight_scale", "weight_scale_inv"]
        .into_iter()
        .find_map(|suffix| module.get(suffix));
    if !is_uncompressed && let Some(scale) = scale {
        bail!(
            "unknown-format",
            "{tensor} is {}, yet it has {}, which may or may not have been applied; use the \
             checkpoint as it was before it was converted",
            float.name(),
            scale.name
        );
    }
    if is_uncompressed {
        module.skip(&[
            "weight_scale",
            "weight_zero_point",
            "weight_global_scale",
            "weight_g_idx",
        ]);
    }
    let outputs = module.outputs;
    let inputs = module.inputs;
    let transposed = module.role == Role::Transposed;
    // A patch embedding is a convolution whose stride is its kernel size, and so a linear layer.
    if module.role == Role::Exact
        && tensor.shape.len() > 2
        && tensor.shape[0] == outputs
        && tensor.len() == outputs * inputs
    {
        // TensorFlow puts the channels last.
        if tensor.shape[1] != 3 && tensor.shape[1] != inputs {
            bail!(
                "unknown-format",
                "{tensor} has the shape {:?}, without its three channels in second place, as \
                 PyTorch has them; use the checkpoint as it was before it was converted",
                tensor.shape
            );
        }
        tensor.shape = vec![outputs, inputs];
    }
    let shape = if transposed {
        [inputs, outputs]
    } else {
        [outputs, inputs]
    };
    let tensor = tensor.with_shape(&shape)?;
    Ok(Some(Stored::new(
        float.name(),
        WeightSpec::dense(outputs, inputs, float),
        move |rows, spec| {
            let codes = if transposed {
                tensor.columns(rows)?
            } else {
                tensor.rows(&rows, inputs)?
            };
            Ok(Weight::new(spec, codes, Vec::new()))
        },
    )))
}
