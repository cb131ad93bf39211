//! ggml's tensor types.

use std::sync::Arc;

use ops::{Float, Result, bail};

use super::header::{TensorInfo, damaged};
use crate::file::File;
use crate::formats::BLOCK_TYPES;
use crate::tensor::{Dtype, Tensor};

/// The types without blocks, by `ggml_type`.
const PLAIN_TYPES: [(u64, Dtype); 5] = [
    (0, Dtype::Float(Float::F32)),
    (1, Dtype::Float(Float::F16)),
    (26, Dtype::I32),
    (30, Dtype::Float(Float::Bf16)),
    (43, Dtype::Float(Float::E4m3)),
];

/// llama.cpp has dropped these, or has them only for activations and indices.
const UNSUPPORTED_TYPES: [(u64, &str); 14] = [
    (4, "Q4_2"),
    (5, "Q4_3"),
    (9, "Q8_1"),
    (15, "Q8_K"),
    (24, "I8"),
    (25, "I16"),
    (27, "I64"),
    (28, "F64"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (36, "IQ4_NL_4_4"),
    (37, "IQ4_NL_4_8"),
    (38, "IQ4_NL_8_8"),
];

/// A quantized tensor's last dimension becomes a number of bytes.
pub fn locate(file: &Arc<File>, info: TensorInfo) -> Result<Tensor> {
    let TensorInfo {
        name,
        mut shape,
        ggml_type,
        offset,
    } = info;
    let dtype = if let Some(dtype) = find(PLAIN_TYPES, ggml_type) {
        dtype
    } else if let Some(block) = find(BLOCK_TYPES, ggml_type) {
        let last = shape.len() - 1;
        if !shape[last].is_multiple_of(block.weights) {
            return Err(damaged(
                file,
                format_args!("the rows of {name:.80?} end within a block"),
            ));
        }
        shape[last] = shape[last] / block.weights * block.bytes;
        Dtype::Other(block.name)
    } else {
        let type_name = find(UNSUPPORTED_TYPES, ggml_type);
        bail!(
            "unknown-format",
            "{name:.80?} in {} is {}, which is not supported; use a file of a type that \
             llama-quantize offers, such as Q4_K_M",
            file.name,
            type_name.map_or(format!("of type {ggml_type}"), String::from)
        );
    };
    let tensor = Tensor::new(name, dtype, shape, file.clone(), offset);
    file.expect_len(offset.saturating_add((tensor.len() * dtype.bytes()) as u64))?;
    Ok(tensor)
}

pub fn is_quantized(tensor: &Tensor) -> bool {
    matches!(tensor.dtype, Dtype::Other(_) | Dtype::Float(Float::E4m3))
}

fn find<T>(types: impl IntoIterator<Item = (u64, T)>, ggml_type: u64) -> Option<T> {
    let mut types = types.into_iter();
    types.find_map(|(id, found)| (id == ggml_type).then_some(found))
}
