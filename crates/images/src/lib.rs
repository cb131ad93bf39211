//! From an image's URL to a vision encoder's pixel values: fetch it, read its header, plan its
//! crops, and only then decode it.

mod access;
mod download;
mod file;
mod jpeg;
mod processor;
mod resize;

pub use access::{MAX_FILE_BYTES, MediaAccess};
pub use file::ImageFile;
pub use processor::{Layout, Processor};
