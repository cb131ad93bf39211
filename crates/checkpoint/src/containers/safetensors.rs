//! Reads a safetensors header.

use std::collections::BTreeMap;
use std::sync::Arc;

use ops::{Float, Result, error};
use safetensors::tensor::{Dtype as FileDtype, Metadata};

use super::Contents;
use crate::file::File;
use crate::tensor::{Dtype, Tensor};

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub fn read(file: &Arc<File>) -> Result<Contents> {
    let damaged = |cause: String| {
        error!(
            "bad-file",
            "{} is not a safetensors file ({cause}); download it again", file.name
        )
    };
    let header_len = file
        .read(0, 8)?
        .iter()
        .rev()
        .fold(0, |len, &byte| len << 8 | u64::from(byte));
    if header_len > MAX_HEADER_BYTES {
        return Err(damaged(format!(
            "its header claims {header_len} bytes, and the limit is {MAX_HEADER_BYTES}"
        )));
    }
    let header: Metadata = serde_json::from_slice(&file.read(8, header_len as usize)?)
        .map_err(|cause| damaged(cause.to_string()))?;
    let data_start = 8 + header_len;
    file.expect_len(data_start.saturating_add(header.data_len() as u64))?;
    let mut tensors = BTreeMap::new();
    for (name, info) in header.tensors() {
        let (start, _) = info.data_offsets;
        let offset = data_start + start as u64;
        let tensor = Tensor::new(
            name.clone(),
            dtype(info.dtype),
            info.shape.clone(),
            file.clone(),
            offset,
        );
        tensors.insert(name, tensor);
    }
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Contents {
        tensors,
        metadata,
        files: Vec::new(),
    })
}

fn dtype(file_dtype: FileDtype) -> Dtype {
    match file_dtype {
        FileDtype::F32 => Dtype::Float(Float::F32),
        FileDtype::F16 => Dtype::Float(Float::F16),
        FileDtype::BF16 => Dtype::Float(Float::Bf16),
        FileDtype::F8_E4M3 => Dtype::Float(Float::E4m3),
        FileDtype::I8 => Dtype::I8,
        FileDtype::U8 => Dtype::U8,
        FileDtype::I16 => Dtype::I16,
        FileDtype::I32 => Dtype::I32,
        FileDtype::I64 => Dtype::I64,
        FileDtype::F64 => Dtype::Other("f64"),
        FileDtype::F8_E5M2 => Dtype::Other("fp8 e5m2"),
        _ => Dtype::Other("an unsupported type"),
    }
}
