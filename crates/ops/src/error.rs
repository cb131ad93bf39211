use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// Something that the user can mend. The message names the cause and the fix; the code is stable,
/// for programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    pub code: &'static str,
    pub message: String,
}

impl Error {
    pub fn new(code: &'static str, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] from a code and a format string.
#[macro_export]
macro_rules! error {
    ($code:literal, $($message:tt)+) => { $crate::Error::new($code, format!($($message)+)) };
}

/// Returns an [`Error`] built from a code and a format string.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+)) };
}

/// A size, shown in binary units.
#[derive(Clone, Copy, Debug)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [
            ("TiB", 40, 2),
            ("GiB", 30, 2),
            ("MiB", 20, 1),
            ("KiB", 10, 1),
        ];
        match units.into_iter().find(|(_, shift, _)| self.0 >> shift > 0) {
            Some((unit, shift, digits)) => f.pad(&format!(
                "{:.digits$} {unit}",
                self.0 as f64 / (1u64 << shift) as f64
            )),
            None => f.pad(&format!("{} B", self.0)),
        }
    }
}
