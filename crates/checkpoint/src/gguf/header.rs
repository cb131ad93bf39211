//! A GGUF file's metadata, and where its tensors lie.

use ops::{Error, Result, error};
use serde_json::{Map, Value};

use crate::file::File;

const MAX_BYTES: u64 = 256 << 20;
/// The largest vocabularies, with their merges, scores and types, have about 1.3 million.
const MAX_VALUES: u64 = 4 << 20;
const MAX_TENSORS: u64 = 1 << 16;
/// A file on the Hub costs a round trip for each.
const CHUNK_BYTES: u64 = 2 << 20;
const ARRAY: u64 = 9;

pub struct Header {
    pub metadata: Map<String, Value>,
    pub entries: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    /// The outermost size first, which is the reverse of the file's order.
    pub shape: Vec<usize>,
    pub kind: u64,
    /// From the start of the file.
    pub offset: u64,
}

struct Reader<'a> {
    file: &'a File,
    /// The file's first bytes.
    bytes: Vec<u8>,
    at: usize,
    values_left: u64,
}

pub fn damaged(file: &File, cause: impl std::fmt::Display) -> Error {
    error!(
        "bad-file",
        "{} cannot be read as GGUF ({cause}); download or convert it again", file.name
    )
}

impl Reader<'_> {
    fn take(&mut self, len: u64) -> Result<&[u8]> {
        let start = self.at;
        let end = len.saturating_add(self.at as u64);
        let held = self.bytes.len() as u64;
        if end > MAX_BYTES {
            return Err(damaged(
                self.file,
                "its header is over the limit of 256 MiB",
            ));
        }
        if end > held {
            let wanted = self.file.len.min(held + CHUNK_BYTES).max(end) - held;
            self.bytes.extend(self.file.read(held, wanted as usize)?);
        }
        self.at = end as usize;
        Ok(&self.bytes[start..self.at])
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

    fn text(&mut self) -> Result<String> {
        let len = self.unsigned(8)?;
        Ok(String::from_utf8_lossy(self.take(len)?).into())
    }

    fn count(&mut self) -> Result<u64> {
        let count = self.unsigned(8)?;
        let file = self.file;
        let left = self.values_left.checked_sub(count);
        self.values_left =
            left.ok_or_else(|| damaged(file, format_args!("it has over {MAX_VALUES} values")))?;
        Ok(count)
    }

    fn scalar(&mut self, kind: u64) -> Result<Value> {
        Ok(match kind {
            0 | 2 | 4 => self.unsigned(1 << (kind / 2))?.into(),
            1 | 3 | 5 => self.signed(1 << (kind / 2))?.into(),
            6 => f32::from_bits(self.unsigned(4)? as u32).into(),
            7 => (self.unsigned(1)? != 0).into(),
            8 => self.text()?.into(),
            10 => self.unsigned(8)?.into(),
            11 => self.signed(8)?.into(),
            12 => f64::from_bits(self.unsigned(8)?).into(),
            ARRAY => return Err(damaged(self.file, "it has a list within a list")),
            _ => {
                return Err(damaged(
                    self.file,
                    format_args!("a value has the unknown type {kind}"),
                ));
            }
        })
    }

    fn value(&mut self) -> Result<Value> {
        match self.unsigned(4)? {
            ARRAY => {
                let kind = self.unsigned(4)?;
                (0..self.count()?).map(|_| self.scalar(kind)).collect()
            }
            kind => self.scalar(kind),
        }
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text()?;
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
        Ok(Entry {
            name,
            shape: shape.into_iter().rev().collect(),
            kind: self.unsigned(4)?,
            offset: self.unsigned(8)?,
        })
    }
}

pub fn read(file: &File) -> Result<Header> {
    let mut reader = Reader {
        file,
        bytes: Vec::new(),
        at: 0,
        values_left: MAX_VALUES,
    };
    if reader.take(4)? != b"GGUF" {
        return Err(damaged(file, "it does not begin with GGUF"));
    }
    let version = reader.unsigned(4)?;
    let tensors = reader.unsigned(8)?;
    if !(2..=3).contains(&version) {
        return Err(damaged(
            file,
            format_args!("its version is {version}, and only little-endian 2 and 3 are known"),
        ));
    }
    if tensors > MAX_TENSORS {
        return Err(damaged(
            file,
            format_args!("it has {tensors} tensors, and the limit is {MAX_TENSORS}"),
        ));
    }
    let metadata: Map<_, _> = (0..reader.count()?)
        .map(|_| Ok((reader.text()?, reader.value()?)))
        .collect::<Result<_>>()?;
    let mut entries: Vec<_> = (0..tensors)
        .map(|_| reader.entry())
        .collect::<Result<_>>()?;
    let alignment = metadata
        .get("general.alignment")
        .map_or(Some(32), Value::as_u64);
    let data =
        alignment.and_then(|alignment| (reader.at as u64).checked_next_multiple_of(alignment));
    let data = data.ok_or_else(|| damaged(file, "general.alignment is not a number above 0"))?;
    entries
        .iter_mut()
        .for_each(|entry| entry.offset = entry.offset.saturating_add(data));
    Ok(Header { metadata, entries })
}
