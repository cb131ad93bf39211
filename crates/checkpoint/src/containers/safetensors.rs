use std::sync::Arc;

use ops::{Float, Result, error};
use safetensors::tensor::{Dtype as Stored, Metadata};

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
    let data = 8 + header_len;
    file.expect_len(data.saturating_add(header.data_len() as u64))?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let shape = info.shape.clone();
        let offset = data + info.data_offsets.0 as u64;
        (
            name.clone(),
            Tensor::new(name, dtype(info.dtype), shape, file.clone(), offset),
        )
    });
    let metadata = header.metadata().clone().into_iter().flatten().collect();
    Ok(Contents {
        tensors: tensors.collect(),
        metadata,
        files: Vec::new(),
    })
}

fn dtype(stored: Stored) -> Dtype {
    match stored {
        Stored::F32 => Dtype::Float(Float::F32),
        Stored::F16 => Dtype::Float(Float::F16),
        Stored::BF16 => Dtype::Float(Float::Bf16),
        Stored::F8_E4M3 => Dtype::Float(Float::E4m3),
        Stored::I8 => Dtype::I8,
        Stored::U8 => Dtype::U8,
        Stored::I16 => Dtype::I16,
        Stored::I32 => Dtype::I32,
        Stored::I64 => Dtype::I64,
        Stored::F64 => Dtype::Other("f64"),
        Stored::F8_E5M2 => Dtype::Other("fp8 e5m2"),
        _ => Dtype::Other("an unsupported type"),
    }
}
