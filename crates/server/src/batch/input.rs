//! Reads the lines of a batch file.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use checkpoint::decode_text;

/// Such a file is read whole.
const MAX_UTF16_BYTES: usize = 256 << 20;

trait SeekableRead: BufRead + Seek + Send {}

impl<T: BufRead + Seek + Send> SeekableRead for T {}

pub struct BatchInput {
    reader: Box<dyn SeekableRead>,
    path: PathBuf,
}

pub struct RawLine {
    pub number: usize,
    /// Without the space around it. Or else why it cannot be read.
    pub text: Result<String, String>,
}

impl BatchInput {
    pub fn open(path: &Path) -> Result<Self, String> {
        let name = path.display().to_string();
        let unreadable = |cause| format!("cannot read {name}: {cause}");
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        let path = path.into();
        // UTF-8 can be split into lines before it is decoded, and never has these bytes.
        if !matches!(
            file.fill_buf().map_err(unreadable)?,
            [0xfe | 0xff, 0xfe | 0xff, ..]
        ) {
            return Ok(Self {
                reader: Box::new(file),
                path,
            });
        }
        let mut bytes = Vec::new();
        let mut limited = file.take(MAX_UTF16_BYTES as u64 + 1);
        if limited.read_to_end(&mut bytes).map_err(unreadable)? > MAX_UTF16_BYTES {
            return Err(format!(
                "{name} is UTF-16, and over {MAX_UTF16_BYTES} bytes; save it as UTF-8"
            ));
        }
        let text = decode_text(&name, bytes).map_err(|error| error.message)?;
        Ok(Self {
            reader: Box::new(Cursor::new(text)),
            path,
        })
    }

    /// The lines that are not blank.
    pub fn lines(&mut self, max_bytes: usize) -> impl Iterator<Item = io::Result<RawLine>> {
        let mut number = 0;
        std::iter::from_fn(move || {
            loop {
                number += 1;
                match self.read_line(max_bytes) {
                    Ok(None) => return None,
                    Ok(Some(Ok(text))) if text.is_empty() => {}
                    Ok(Some(text)) => return Some(Ok(RawLine { number, text })),
                    Err(cause) => {
                        let message = format!("cannot read {}: {cause}", self.path.display());
                        return Some(Err(io::Error::other(message)));
                    }
                }
            }
        })
    }

    /// Gives the next `RawLine::text`, or `None` at the end.
    fn read_line(&mut self, max_bytes: usize) -> io::Result<Option<Result<String, String>>> {
        let mut bytes = Vec::new();
        let mut limited = self.reader.by_ref().take(max_bytes as u64 + 1);
        let len = limited.read_until(b'\n', &mut bytes)?;
        if len == 0 {
            return Ok(None);
        }
        if len > max_bytes {
            if !bytes.ends_with(b"\n") {
                self.reader.skip_until(b'\n')?;
            }
            return Ok(Some(Err(format!(
                "it has over {max_bytes} bytes; see --max-body-size"
            ))));
        }
        // Files that were joined may have a byte order mark on any line.
        let text = decode_text("it", bytes).map_err(|error| error.message);
        Ok(Some(text.map(|text| text.trim_ascii().into())))
    }

    /// Lets `read` take lines, and then rewinds. A pipe is first copied to a temporary file.
    pub fn peek<T>(&mut self, read: impl FnOnce(&mut Self) -> io::Result<T>) -> io::Result<T> {
        if self.reader.stream_position().is_err() {
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut self.reader, &mut copy)?;
            copy.rewind()?;
            self.reader = Box::new(BufReader::new(copy));
        }
        let start = self.reader.stream_position()?;
        let outcome = read(self)?;
        self.reader.seek(SeekFrom::Start(start))?;
        Ok(outcome)
    }
}
