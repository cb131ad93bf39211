//! Writes every command's results: under a lock, atomically, and over nothing but earlier results.
//!
//! An output is claimed before the work starts, so that a wrong path fails at once.

mod file;
mod folder;
mod inputs;
mod system;
mod writer;

use std::io::{self, ErrorKind};
use std::path::Path;

pub use file::{Kind, OutputFile};
pub use folder::{Displaced, OutputFolder, lock_folder, visible_names};
pub use inputs::Inputs;
use ops::{Error, error};
pub use writer::{Start, Writer};

fn unwritable(path: &Path, cause: io::Error) -> Error {
    let shown = path.display();
    let fix = match cause.kind() {
        ErrorKind::WouldBlock => {
            return error!(
                "output-busy",
                "another process is writing {shown}; wait for it, or choose another output"
            );
        }
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some space",
        ErrorKind::NotFound => "create its folder",
        _ => "check its permissions and its disk",
    };
    error!(
        "unwritable-output",
        "cannot write {shown} ({cause}); {fix}, or choose another output"
    )
}
