//! Files from `torch.save`: a pickled state dict and its storages, in a zip archive or one after
//! another.

use std::collections::HashMap;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use ops::{Error, Result, error};

use super::Contents;
use super::pickle::{Fault, Pickle};
use super::state_dict::{self, StateDict};
use crate::file::File;

const MAX_PICKLE_BYTES: u64 = 64 << 20;
/// The older container does not say how long its pickles are, so this much is read.
const OLD_PICKLE_BYTES: u64 = 8 << 20;

pub fn read(file: &Arc<File>) -> Result<Contents> {
    let contents = if file.read(0, 2)? == b"PK" {
        read_archive(file)
    } else {
        read_sequence(file)
    };
    contents.map_err(|fault| explain(file, fault))?
}

fn explain(file: &File, fault: Fault) -> Error {
    match fault {
        Fault::Forbidden(global) if global.starts_with("torchao.") => error!(
            "forbidden-pickle",
            "{} holds {global:?}, a torchao layout that is not supported. Quantize the model with \
             a current torchao's Int8WeightOnlyConfig, IntxWeightOnlyConfig or \
             Float8WeightOnlyConfig",
            file.name
        ),
        Fault::Forbidden(global) => error!(
            "forbidden-pickle",
            "{} asks for the Python object {global:?}, which is not one that a supported \
             checkpoint holds. Nothing was run. If you trust the file, save it as safetensors in \
             a supported format",
            file.name
        ),
        Fault::Malformed(cause) => {
            error!(
                "bad-file",
                "{} is truncated or is not a PyTorch checkpoint ({cause}); download it again",
                file.name
            )
        }
    }
}

fn damaged(cause: impl ToString) -> Fault {
    Fault::Malformed(cause.to_string())
}

fn read_archive(file: &Arc<File>) -> std::result::Result<Result<Contents>, Fault> {
    let mut archive = zip::ZipArchive::new(BufReader::with_capacity(4096, Cursor { file, at: 0 }))
        .map_err(damaged)?;
    let mut entries = HashMap::new();
    for index in 0..archive.len() {
        let entry = archive.by_index_raw(index).map_err(damaged)?;
        // Every name begins with the archive's own.
        let name = entry
            .name()
            .map_err(damaged)?
            .split_once('/')
            .unwrap_or_default()
            .1
            .to_owned();
        if entry.compression() != zip::CompressionMethod::Stored {
            return Err(damaged(
                "it has been compressed again; save it with torch.save",
            ));
        }
        entries.insert(
            name,
            (
                entry
                    .data_start()
                    .ok_or_else(|| damaged("an entry has no data"))?,
                entry.size(),
            ),
        );
    }
    let entry = |name: &str| match entries.get(name) {
        Some(&(start, len)) if len <= MAX_PICKLE_BYTES => {
            file.read(start, len as usize).map(Some).map_err(damaged)
        }
        Some(_) => Err(damaged(format!(
            "its {name} is over the limit of {MAX_PICKLE_BYTES} bytes"
        ))),
        None => Ok(None),
    };
    if entry("byteorder")?.is_some_and(|order| order != b"little") {
        return Err(damaged("it is big-endian"));
    }
    let pickle = Pickle::read(
        &mut &entry("data.pkl")?.ok_or_else(|| damaged("it has no data.pkl"))?[..],
        state_dict::is_allowed,
    )?;
    StateDict::read(&pickle)?.place(file, |key| entries.get(&format!("data/{key}")).copied())
}

/// Five pickles: a magic number, a version, the writer's machine, the state dict and the order of
/// its storages. Then each storage, after its length.
fn read_sequence(file: &Arc<File>) -> std::result::Result<Result<Contents>, Fault> {
    let head = file
        .read(0, file.len.min(OLD_PICKLE_BYTES) as usize)
        .map_err(damaged)?;
    let mut rest = &head[..];
    let pickles = (0..5)
        .map(|_| Pickle::read(&mut rest, state_dict::is_allowed))
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let dict = StateDict::read(&pickles[3])?;
    let mut at = (head.len() - rest.len()) as u64;
    let mut places = HashMap::new();
    for key in state_dict::texts(&pickles[4])? {
        let len = *dict
            .storage_bytes
            .get(key)
            .ok_or_else(|| damaged("it has a storage that no tensor uses"))?;
        places.insert(key, (at.saturating_add(8), len));
        at = at.saturating_add(len).saturating_add(8);
    }
    dict.place(file, |key| places.get(key).copied())
}

struct Cursor<'a> {
    file: &'a File,
    at: u64,
}

impl Read for Cursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = (buffer.len() as u64).min(self.file.len.saturating_sub(self.at)) as usize;
        buffer[..len].copy_from_slice(
            &self
                .file
                .read(self.at.min(self.file.len), len)
                .map_err(std::io::Error::other)?,
        );
        self.at += len as u64;
        Ok(len)
    }
}

impl Seek for Cursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        let at = match to {
            SeekFrom::Start(at) => Some(at),
            SeekFrom::End(by) => self.file.len.checked_add_signed(by),
            SeekFrom::Current(by) => self.at.checked_add_signed(by),
        };
        self.at = at.ok_or(std::io::ErrorKind::InvalidInput)?;
        Ok(self.at)
    }
}
