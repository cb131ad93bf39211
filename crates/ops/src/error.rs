//! The error type of the whole workspace.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

/// Something that the user can fix. The message names the cause and the fix; the code is stable,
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
        const UNITS: [(&str, u64, usize); 4] = [
            ("TiB", 1 << 40, 2),
            ("GiB", 1 << 30, 2),
            ("MiB", 1 << 20, 1),
            ("KiB", 1 << 10, 1),
        ];
        let bytes = self.0;
        for (name, unit, decimals) in UNITS {
            if bytes >= unit {
                let count = bytes as f64 / unit as f64;
                return f.pad(&format!("{count:.decimals$} {name}"));
            }
        }
        f.pad(&format!("{bytes} B"))
    }
}
