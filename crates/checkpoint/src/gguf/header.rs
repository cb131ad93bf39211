//! Parses a GGUF header: the metadata, and each tensor's shape, type and offset.

use ops::{Error, Result, error};
use serde_json::{Map, Value};

use crate::file::File;

const MAX_BYTES: u64 = 256 << 20;
/// The largest vocabularies, with their merges, scores and types, have about 1.3 million.
const MAX_VALUES: u64 = 4 << 20;
const MAX_TENSORS: u64 = 1 << 16;
/// How much is read at once. For a file on the Hub, each read is a round trip.
const CHUNK_BYTES: u64 = 2 << 20;
const DEFAULT_ALIGNMENT: u64 = 32;
/// llama.cpp treats tokens as bytes, so a vocabulary loads there even if some are not UTF-8. A
/// `tokenizer.json` cannot hold such a token, so it gets U+FFFD for its invalid bytes.
const RAW_BYTE_KEYS: [&str; 2] = ["tokenizer.ggml.tokens", "tokenizer.ggml.merges"];

/// The types of metadata values.
mod value_type {
    pub const UINT8: u64 = 0;
    pub const INT8: u64 = 1;
    pub const UINT16: u64 = 2;
    pub const INT16: u64 = 3;
    pub const UINT32: u64 = 4;
    pub const INT32: u64 = 5;
    pub const FLOAT32: u64 = 6;
    pub const BOOL: u64 = 7;
    pub const STRING: u64 = 8;
    pub const ARRAY: u64 = 9;
    pub const UINT64: u64 = 10;
    pub const INT64: u64 = 11;
    pub const FLOAT64: u64 = 12;
}

pub struct GgufHeader {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<TensorInfo>,
}

pub struct TensorInfo {
    pub name: String,
    /// The outermost size first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub ggml_type: u64,
    /// From the start of the file.
    pub offset: u64,
}

struct HeaderReader<'a> {
    file: &'a File,
    /// The file's first bytes.
    bytes: Vec<u8>,
    position: usize,
    values_left: u64,
}

pub fn damaged(file: &File, cause: impl std::fmt::Display) -> Error {
    error!(
        "bad-file",
        "{} cannot be read as GGUF ({cause}); download or convert it again", file.name
    )
}

impl HeaderReader<'_> {
    fn take(&mut self, len: u64) -> Result<&[u8]> {
        let start = self.position;
        let end = len.saturating_add(self.position as u64);
        let buffered = self.bytes.len() as u64;
        if end > MAX_BYTES {
            return Err(damaged(
                self.file,
                "its header is over the limit of 256 MiB",
            ));
        }
        if end > buffered {
            let wanted = self.file.len.min(buffered + CHUNK_BYTES).max(end) - buffered;
            self.bytes
                .extend(self.file.read(buffered, wanted as usize)?);
        }
        self.position = end as usize;
        Ok(&self.bytes[start..self.position])
    }

    fn unsigned(&mut self, bytes: u64) -> Result<u64> {
        Ok(self
            .take(bytes)?
            .iter()
            .rev()
            .fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn signed(&mut self, bytes: u64) -> Result<i64> {
        Ok((self.unsigned(bytes)? << (64 - 8 * bytes)) as i64 >> (64 - 8 * bytes))
    }

    fn string_bytes(&mut self) -> Result<&[u8]> {
        let len = self.unsigned(8)?;
        self.take(len)
    }

    fn string(&mut self) -> Result<String> {
        let start = self.position;
        String::from_utf8(self.string_bytes()?.into()).map_err(|_| {
            damaged(
                self.file,
                format_args!("the string at byte {start} is not UTF-8"),
            )
        })
    }

    fn count(&mut self) -> Result<u64> {
        let count = self.unsigned(8)?;
        let file = self.file;
        let left = self.values_left.checked_sub(count);
        self.values_left =
            left.ok_or_else(|| damaged(file, format_args!("it has over {MAX_VALUES} values")))?;
        Ok(count)
    }

    fn scalar(&mut self, value_type: u64) -> Result<Value> {
        Ok(match value_type {
            value_type::UINT8 => self.unsigned(1)?.into(),
            value_type::UINT16 => self.unsigned(2)?.into(),
            value_type::UINT32 => self.unsigned(4)?.into(),
            value_type::UINT64 => self.unsigned(8)?.into(),
            value_type::INT8 => self.signed(1)?.into(),
            value_type::INT16 => self.signed(2)?.into(),
            value_type::INT32 => self.signed(4)?.into(),
            value_type::INT64 => self.signed(8)?.into(),
            value_type::FLOAT32 => f32::from_bits(self.unsigned(4)? as u32).into(),
            value_type::FLOAT64 => f64::from_bits(self.unsigned(8)?).into(),
            value_type::BOOL => (self.unsigned(1)? != 0).into(),
            value_type::STRING => self.string()?.into(),
            value_type::ARRAY => return Err(damaged(self.file, "it has a list within a list")),
            _ => {
                let cause = format!("a value has the unknown type {value_type}");
                return Err(damaged(self.file, cause));
            }
        })
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        let value_type = self.unsigned(4)?;
        if value_type != value_type::ARRAY {
            return self.scalar(value_type);
        }
        let item_type = self.unsigned(4)?;
        let holds_raw_bytes = item_type == value_type::STRING && RAW_BYTE_KEYS.contains(&key);
        let mut items = Vec::new();
        for _ in 0..self.count()? {
            if holds_raw_bytes {
                items.push(String::from_utf8_lossy(self.string_bytes()?).into());
            } else {
                items.push(self.scalar(item_type)?);
            }
        }
        Ok(Value::Array(items))
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let name = self.string()?;
        let rank = self.unsigned(4)?;
        let shape: Vec<_> = (0..rank.min(4))
            .map(|_| Ok(self.unsigned(8)? as usize))
            .collect::<Result<_>>()?;
        let len = shape
            .iter()
            .fold(1usize, |len, &size| len.saturating_mul(size));
        if !(1..=4).contains(&rank) || !(1..1 << 40).contains(&len) {
            return Err(damaged(
                self.file,
                format_args!("{name:.80?} has {rank} dimensions and {len} values"),
            ));
        }
        Ok(TensorInfo {
            name,
            shape: shape.into_iter().rev().collect(),
            ggml_type: self.unsigned(4)?,
            offset: self.unsigned(8)?,
        })
    }
}

pub fn read(file: &File) -> Result<GgufHeader> {
    let mut reader = HeaderReader {
        file,
        bytes: Vec::new(),
        position: 0,
        values_left: MAX_VALUES,
    };
    if reader.take(4)? != b"GGUF" {
        return Err(damaged(file, "it does not begin with GGUF"));
    }
    let version = reader.unsigned(4)?;
    let num_tensors = reader.unsigned(8)?;
    if !(2..=3).contains(&version) {
        return Err(damaged(
            file,
            format_args!("its version is {version}, and only little-endian 2 and 3 are known"),
        ));
    }
    if num_tensors > MAX_TENSORS {
        return Err(damaged(
            file,
            format_args!("it has {num_tensors} tensors, and the limit is {MAX_TENSORS}"),
        ));
    }
    let mut metadata = Map::new();
    for _ in 0..reader.count()? {
        let key = reader.string()?;
        let value = reader.value(&key)?;
        metadata.insert(key, value);
    }
    let mut tensors = Vec::new();
    for _ in 0..num_tensors {
        tensors.push(reader.tensor_info()?);
    }
    let alignment = metadata
        .get("general.alignment")
        .map_or(Some(DEFAULT_ALIGNMENT), Value::as_u64);
    let data_start = alignment
        .and_then(|alignment| (reader.position as u64).checked_next_multiple_of(alignment))
        .ok_or_else(|| damaged(file, "general.alignment is not a number above 0"))?;
    for tensor in &mut tensors {
        tensor.offset = tensor.offset.saturating_add(data_start);
    }
    Ok(GgufHeader { metadata, tensors })
}
