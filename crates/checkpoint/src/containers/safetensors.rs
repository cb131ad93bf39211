//! Reads a safetensors header.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use ops::{Float, Result, error};
use safetensors::tensor::{Dtype as FileDtype, Metadata, TensorInfo};
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};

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
    let header: Header = serde_json::from_slice(&file.read(8, header_len as usize)?)
        .map_err(|cause| damaged(cause.to_string()))?;
    let mut by_offset = Vec::from_iter(header.tensors.clone());
    by_offset.sort_by_key(|(_, info)| info.data_offsets);
    let validated = Metadata::new(None, by_offset).map_err(|cause| damaged(cause.to_string()))?;
    let data_start = 8 + header_len;
    file.expect_len(data_start.saturating_add(validated.data_len() as u64))?;
    let tensors = header.tensors.into_iter().map(|(name, info)| {
        let (start, _) = info.data_offsets;
        let offset = data_start + start as u64;
        let dtype = dtype(info.dtype);
        let mut shape = info.shape;
        if info.dtype == FileDtype::F4
            && let Some(width) = shape.last_mut()
        {
            *width /= 2;
        }
        let tensor = Tensor::new(name.clone(), dtype, shape, file.clone(), offset);
        (name, tensor)
    });
    Ok(Contents {
        tensors: tensors.collect(),
        metadata: header.metadata.unwrap_or_default(),
        files: Vec::new(),
    })
}

/// Read in one pass. [`Metadata`] first buffers all of the JSON, which takes several times as long.
#[derive(Default)]
struct Header {
    metadata: Option<BTreeMap<String, String>>,
    tensors: BTreeMap<String, TensorInfo>,
}

impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(
        mut self,
        mut entries: A,
    ) -> std::result::Result<Self, A::Error> {
        let mut tensors = Vec::new();
        while let Some(name) = entries.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = entries.next_value()?;
            } else {
                tensors.push((name, entries.next_value()?));
            }
        }
        self.tensors = tensors.into_iter().collect();
        Ok(self)
    }
}

fn dtype(file_dtype: FileDtype) -> Dtype {
    match file_dtype {
        FileDtype::F32 => Dtype::Float(Float::F32),
        FileDtype::F16 => Dtype::Float(Float::F16),
        FileDtype::BF16 => Dtype::Float(Float::Bf16),
        FileDtype::F8_E4M3 => Dtype::Float(Float::E4m3),
        FileDtype::I8 => Dtype::I8,
        // Other exporters store the same exponents, and pairs of FP4 codes, as plain bytes.
        FileDtype::U8 | FileDtype::F8_E8M0 | FileDtype::F4 => Dtype::U8,
        FileDtype::I16 => Dtype::I16,
        // Unsigned words only hold packed codes.
        FileDtype::I32 | FileDtype::U32 => Dtype::I32,
        FileDtype::I64 => Dtype::I64,
        FileDtype::F64 => Dtype::Other("f64"),
        FileDtype::F8_E5M2 => Dtype::Other("fp8 e5m2"),
        _ => Dtype::Other("an unsupported type"),
    }
}
