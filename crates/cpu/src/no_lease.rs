//! Only Linux has file leases. Elsewhere, cached weights are copied.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::mapping::Mapping;

pub enum Lease {}

impl Lease {
    pub fn take(_file: File, _offset: u64, _memory: Arc<Mapping>) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn begin_use(&self) {}
}
