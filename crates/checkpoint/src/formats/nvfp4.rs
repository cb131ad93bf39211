//! NVFP4: FP4 codes, an FP8 scale for each block of them, and one more scale for the whole weight.

use ops::{E2M1, Float, Form, Result, bail};

use super::QuantScheme;
use super::quantized::{QuantizedReader, RowReader, ScaleReader};
use crate::tensor::Tensor;

pub const BLOCK: usize = 16;
pub const SCHEME: QuantScheme = QuantScheme::new(Form::Codebook, Some(BLOCK), Float::E4m3);

pub enum GlobalScale {
    /// ModelOpt's `weight_scale_2`, and torchao's `per_tensor_scale`.
    Factor(Tensor),
    /// compressed-tensors' `weight_global_scale`.
    Divisor(Tensor),
    /// MLX's `global_scale`: the magnitude of the largest code at the largest scale.
    Maximum(Tensor),
}

impl GlobalScale {
    fn checked(self) -> Result<Self> {
        let (Self::Factor(tensor) | Self::Divisor(tensor) | Self::Maximum(tensor)) = &self;
        tensor.clone().with_shape(&[1])?;
        Ok(self)
    }

    fn factor(&self) -> Result<f32> {
        let (Self::Factor(tensor) | Self::Divisor(tensor) | Self::Maximum(tensor)) = self;
        let stored = tensor.floats(0..1)?[0];
        let factor = match self {
            Self::Factor(_) => stored,
            Self::Divisor(_) => stored.recip(),
            Self::Maximum(_) => stored / (6.0 * 448.0),
        };
        if !(6.0 * factor).is_finite() {
            bail!(
                "not-finite",
                "{tensor} is {stored}, so the weights would not be finite; quantize the model \
                 again"
            );
        }
        Ok(factor)
    }
}

/// With powers of two for `scales` and no global scale, this is MXFP4.
pub fn quantized(
    codes: RowReader<u8>,
    scales: ScaleReader,
    global: Option<GlobalScale>,
) -> Result<QuantizedReader> {
    let global = global.map(GlobalScale::checked).transpose()?;
    let levels = move || {
        let factor = global.as_ref().map_or(Ok(1.0), GlobalScale::factor)?;
        Ok(std::array::from_fn(|code| {
            E2M1[code % 8] * if code < 8 { factor } else { -factor }
        }))
    };
    Ok(QuantizedReader {
        levels: Some(Box::new(levels)),
        ..QuantizedReader::new(Form::Codebook, codes, scales)
    })
}
