//! Appends whole records to a claimed output file.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::{Duration, Instant};

use ops::Result;

use crate::file::{Destination, DiskFile};
use crate::{OutputFile, system, unwritable};

/// Bounds the work that a power failure can lose.
const SYNC_PERIOD: Duration = Duration::from_secs(10);

/// Where records go, and how many existing bytes are kept before them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// Into the file itself, where they can be read at once.
    InPlace(u64),
    /// Into the draft, which replaces the file at the end.
    Draft(u64),
    /// Into the draft, after a copy of the file's start.
    Copy(u64),
}

pub struct Writer {
    output: OutputFile,
    is_in_place: bool,
    len: u64,
    last_sync: Instant,
}

impl Writer {
    pub fn new(mut output: OutputFile, start: Start) -> Result<Self> {
        let (Start::InPlace(len) | Start::Draft(len) | Start::Copy(len)) = start;
        if let Destination::Disk(disk) = &mut output.destination {
            prepare(disk, start).map_err(|cause| unwritable(&output.name, cause))?;
        }
        Ok(Self {
            output,
            is_in_place: matches!(start, Start::InPlace(_)),
            len,
            last_sync: Instant::now(),
        })
    }

    fn file(&self) -> &File {
        match &self.output.destination {
            Destination::Stream(stream) => stream,
            Destination::Disk(DiskFile {
                target: Some(target),
                ..
            }) if self.is_in_place => target,
            Destination::Disk(disk) => &disk.draft,
        }
    }

    /// A partly written record is removed.
    pub fn append(&mut self, record: &[u8]) -> Result<()> {
        let is_on_disk = matches!(self.output.destination, Destination::Disk(_));
        if let Err(cause) = self.file().write_all(record) {
            if is_on_disk {
                truncate(self.file(), self.len).ok();
            }
            return Err(unwritable(&self.output.name, cause));
        }
        self.len += record.len() as u64;
        if is_on_disk && self.last_sync.elapsed() > SYNC_PERIOD {
            self.file()
                .sync_data()
                .map_err(|cause| unwritable(&self.output.name, cause))?;
            self.last_sync = Instant::now();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let OutputFile {
            name,
            destination: Destination::Disk(mut disk),
        } = self.output
        else {
            return Ok(());
        };
        if self.is_in_place
            && let Some(target) = &disk.target
        {
            if system::is_at(target, &disk.path) {
                return target.sync_all().map_err(|cause| unwritable(&name, cause));
            }
            // The file was moved or deleted while it was written.
            prepare(&mut disk, Start::Copy(self.len)).map_err(|cause| unwritable(&name, cause))?;
        }
        disk.publish(&name)
    }

    /// Drops the draft, and leaves the file as it is.
    pub fn discard(self) {
        if let Destination::Disk(disk) = &self.output.destination {
            disk.draft.set_len(0).ok();
        }
    }
}

fn prepare(disk: &mut DiskFile, start: Start) -> io::Result<()> {
    match start {
        Start::Draft(len) => truncate(&disk.draft, len),
        Start::Copy(len) => {
            truncate(&disk.draft, 0)?;
            if let Some(mut target) = disk.target.as_ref() {
                target.rewind()?;
                io::copy(&mut target.take(len), &mut disk.draft)?;
            }
            Ok(())
        }
        Start::InPlace(len) => {
            let target = match disk.target.take() {
                Some(target) => target,
                None => File::create_new(&disk.path)?,
            };
            system::lock(&target)?;
            truncate(disk.target.insert(target), len)?;
            truncate(&disk.draft, 0)
        }
    }
}

/// Also seeks to the new end.
fn truncate(mut file: &File, len: u64) -> io::Result<()> {
    file.set_len(len)?;
    file.seek(SeekFrom::Start(len)).map(drop)
}
