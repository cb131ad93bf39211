//! From a URL to the images that a vision tower reads: fetch, read the header, plan the sizes, and
//! only then decode.

mod access;
mod download;
mod file;
mod jpeg;
mod processor;
mod resize;

pub use access::{MAX_FILE_BYTES, MediaAccess};
pub use file::ImageFile;
pub use processor::{Layout, Processor};
