//! The lines of a batch file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::MOST_HELD_BYTES;

trait Source: BufRead + Seek + Send {}

impl<T: BufRead + Seek + Send> Source for T {}

pub struct Requests {
    source: Box<dyn Source>,
    path: PathBuf,
}

pub struct RawLine {
    pub number: usize,
    /// Without the space around it. Absent if it is too long.
    pub text: Option<Vec<u8>>,
}

impl Requests {
    pub fn open(path: &Path) -> Result<Self, String> {
        let name = path.display().to_string();
        let unreadable = |cause| format!("cannot read {name}: {cause}");
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        let source: Box<dyn Source> = match file.fill_buf().map_err(unreadable)? {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                let mut bytes = Vec::new();
                if file
                    .take(MOST_HELD_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)
                    .map_err(unreadable)?
                    > MOST_HELD_BYTES
                {
                    return Err(format!(
                        "{name} is UTF-16, and over {MOST_HELD_BYTES} bytes; save it as UTF-8"
                    ));
                }
                Box::new(Cursor::new(
                    engine::decode_text(&name, bytes).map_err(|error| error.message)?,
                ))
            }
            _ => Box::new(file),
        };
        Ok(Self {
            source,
            path: path.into(),
        })
    }

    /// Those that are not blank, of at most `most` bytes each.
    pub fn lines(&mut self, most: usize) -> impl Iterator<Item = io::Result<RawLine>> {
        let mut number = 0;
        std::iter::from_fn(move || {
            let line = self.next_line(&mut number, most);
            line.map_err(|cause| {
                io::Error::other(format!("cannot read {}: {cause}", self.path.display()))
            })
            .transpose()
        })
    }

    fn next_line(&mut self, number: &mut usize, most: usize) -> io::Result<Option<RawLine>> {
        loop {
            let mut bytes = Vec::new();
            *number += 1;
            let len = self
                .source
                .by_ref()
                .take(most as u64 + 1)
                .read_until(b'\n', &mut bytes)?;
            if len == 0 {
                return Ok(None);
            }
            if len > most {
                if !bytes.ends_with(b"\n") {
                    self.source.skip_until(b'\n')?;
                }
                return Ok(Some(RawLine {
                    number: *number,
                    text: None,
                }));
            }
            let text = bytes
                .strip_prefix(b"\xef\xbb\xbf")
                .unwrap_or(&bytes)
                .trim_ascii();
            if !text.is_empty() {
                return Ok(Some(RawLine {
                    number: *number,
                    text: Some(text.into()),
                }));
            }
        }
    }

    /// Lets `read` take lines that are then read again. For that, a pipe is first copied to a
    /// temporary file.
    pub fn peek<T>(&mut self, read: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        if self.source.stream_position().is_err() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut self.source, &mut copy)?;
            copy.rewind()?;
            self.source = Box::new(BufReader::new(copy));
        }
        let start = self.source.stream_position()?;
        let outcome = read(self)?;
        self.source.seek(SeekFrom::Start(start))?;
        Ok(outcome)
    }
}
