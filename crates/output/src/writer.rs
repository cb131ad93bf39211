//! Adds results to a claimed file, one whole record at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::{Duration, Instant};

use ops::Result;

use crate::file::{Disk, Place};
use crate::{OutputFile, system, unwritable};

/// The most work that a power cut costs.
const SYNC_PERIOD: Duration = Duration::from_secs(10);

/// Where records go, and how many bytes are kept before them.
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
    synced: Instant,
}

impl Writer {
    pub fn new(mut output: OutputFile, start: Start) -> Result<Self> {
        let (Start::InPlace(len) | Start::Draft(len) | Start::Copy(len)) = start;
        if let Place::Disk(disk) = &mut output.place {
            prepare(disk, start).map_err(|cause| unwritable(&output.name, cause))?;
        }
        Ok(Self {
            output,
            is_in_place: matches!(start, Start::InPlace(_)),
            len,
            synced: Instant::now(),
        })
    }

    fn file(&self) -> &File {
        match &self.output.place {
            Place::Stream(stream) => stream,
            Place::Disk(Disk {
                target: Some(target),
                ..
            }) if self.is_in_place => target,
            Place::Disk(disk) => &disk.draft,
        }
    }

    /// A record that does not fit is taken back.
    pub fn append(&mut self, record: &[u8]) -> Result<()> {
        let is_on_disk = matches!(self.output.place, Place::Disk(_));
        if let Err(cause) = self.file().write_all(record) {
            if is_on_disk {
                cut(self.file(), self.len).ok();
            }
            return Err(unwritable(&self.output.name, cause));
        }
        self.len += record.len() as u64;
        if is_on_disk && self.synced.elapsed() > SYNC_PERIOD {
            self.file()
                .sync_data()
                .map_err(|cause| unwritable(&self.output.name, cause))?;
            self.synced = Instant::now();
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let OutputFile {
            name,
            place: Place::Disk(mut disk),
        } = self.output
        else {
            return Ok(());
        };
        if let Some(target) = disk.target.as_ref().filter(|_| self.is_in_place) {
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
        if let Place::Disk(disk) = &self.output.place {
            disk.draft.set_len(0).ok();
        }
    }
}

fn prepare(disk: &mut Disk, start: Start) -> io::Result<()> {
    match start {
        Start::Draft(len) => cut(&disk.draft, len),
        Start::Copy(len) => {
            cut(&disk.draft, 0)?;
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
            cut(disk.target.insert(target), len)?;
            cut(&disk.draft, 0)
        }
    }
}

/// Shortens a file, and goes to its end.
fn cut(mut file: &File, len: u64) -> io::Result<()> {
    file.set_len(len)?;
    file.seek(SeekFrom::Start(len)).map(drop)
}
