//! Files from `torch.save`: a pickled state dict and its storages, in a zip archive or in the
//! legacy format.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use ops::{Error, Result, error};

use super::Contents;
use super::pickle::{Pickle, PickleError, malformed};
use super::state_dict::{self, Extent, StateDict};
use crate::file::File;

const MAX_PICKLE_BYTES: u64 = 64 << 20;
/// The legacy format does not say how long its pickles are, so this much is read.
const LEGACY_PICKLE_BYTES: u64 = 8 << 20;

pub fn read(file: &Arc<File>) -> Result<Contents> {
    let contents = if file.read(0, 2)? == b"PK" {
        read_archive(file)
    } else {
        read_legacy(file)
    };
    contents.map_err(|error| explain(file, error))?
}

fn explain(file: &File, error: PickleError) -> Error {
    match error {
        PickleError::Forbidden(global) if global.starts_with("torchao.") => error!(
            "forbidden-pickle",
            "{} holds {global:?}, a torchao layout that is not supported. Quantize the model with \
             a current torchao's Int8WeightOnlyConfig, IntxWeightOnlyConfig or \
             Float8WeightOnlyConfig",
            file.name
        ),
        PickleError::Forbidden(global) => error!(
            "forbidden-pickle",
            "{} asks for the Python object {global:?}, which is not one that a supported \
             checkpoint holds. Nothing was run. If you trust the file, save it as safetensors in \
             a supported format",
            file.name
        ),
        PickleError::Malformed(cause) => {
            error!(
                "bad-file",
                "{} is truncated or is not a PyTorch checkpoint ({cause}); download it again",
                file.name
            )
        }
    }
}

fn read_archive(file: &Arc<File>) -> std::result::Result<Result<Contents>, PickleError> {
    let mut archive = zip::ZipArchive::new(BufReader::with_capacity(
        4096,
        FileCursor { file, position: 0 },
    ))
    .map_err(malformed)?;
    let mut entries = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(malformed)?;
        // Every path begins with the archive's name.
        let path = entry.name().map_err(malformed)?;
        let (_, name) = path.split_once('/').unwrap_or_default();
        if entry.compression() != zip::CompressionMethod::Stored {
            return Err(malformed(
                "it has been compressed again; save it with torch.save",
            ));
        }
        let start = entry
            .data_start()
            .ok_or_else(|| malformed("an entry has no data"))?;
        entries.insert(
            name.to_owned(),
            Extent {
                start,
                len: entry.size(),
            },
        );
    }
    let entry = |name: &str| match entries.get(name) {
        Some(&Extent { start, len }) if len <= MAX_PICKLE_BYTES => {
            file.read(start, len as usize).map(Some).map_err(malformed)
        }
        Some(_) => Err(malformed(format!(
            "its {name} is over the limit of {MAX_PICKLE_BYTES} bytes"
        ))),
        None => Ok(None),
    };
    if entry("byteorder")?.is_some_and(|order| order != b"little") {
        return Err(malformed("it is big-endian"));
    }
    let data = entry("data.pkl")?.ok_or_else(|| malformed("it has no data.pkl"))?;
    let pickle = Pickle::read(&mut data.as_slice(), state_dict::is_allowed)?;
    StateDict::read(&pickle)?
        .into_contents(file, |key| entries.get(&format!("data/{key}")).copied())
}

/// The legacy format has five pickles, and then each storage after its length.
fn read_legacy(file: &Arc<File>) -> std::result::Result<Result<Contents>, PickleError> {
    let head = file
        .read(0, file.len.min(LEGACY_PICKLE_BYTES) as usize)
        .map_err(malformed)?;
    let mut rest = &head[..];
    let mut next_pickle = || Pickle::read(&mut rest, state_dict::is_allowed);
    let _magic_number = next_pickle()?;
    let _version = next_pickle()?;
    let _system_info = next_pickle()?;
    let tensors = next_pickle()?;
    let storage_keys = next_pickle()?;
    let dict = StateDict::read(&tensors)?;
    let mut position = (head.len() - rest.len()) as u64;
    let mut storages = HashMap::new();
    for key in state_dict::texts(&storage_keys)? {
        let len = *dict
            .storage_bytes
            .get(key)
            .ok_or_else(|| malformed("it has a storage that no tensor uses"))?;
        storages.insert(
            key,
            Extent {
                start: position.saturating_add(8),
                len,
            },
        );
        position = position.saturating_add(len).saturating_add(8);
    }
    dict.into_contents(file, |key| storages.get(key).copied())
}

struct FileCursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for FileCursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = (buffer.len() as u64).min(self.file.len.saturating_sub(self.position)) as usize;
        let start = self.position.min(self.file.len);
        let bytes = self.file.read(start, len).map_err(std::io::Error::other)?;
        buffer[..len].copy_from_slice(&bytes);
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for FileCursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(delta) => self.file.len.checked_add_signed(delta),
            SeekFrom::Current(delta) => self.position.checked_add_signed(delta),
        };
        self.position = position.ok_or(std::io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
