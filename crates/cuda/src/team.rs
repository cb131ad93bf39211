//! One rank's place among the GPUs that share a layer.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytemuck::{bytes_of, pod_read_unaligned};
use ops::{ProcessGroup, Result};

use crate::Gpu;
use crate::ffi::nccl::Communicator;

pub struct Member {
    pub(crate) link: Arc<dyn ProcessGroup>,
    pub(crate) communicator: Communicator,
}

impl Member {
    /// All ranks must call this together.
    pub fn join(gpu: &Gpu, link: Arc<dyn ProcessGroup>) -> Result<Self> {
        gpu.context.enter()?;
        let own = if link.rank().index == 0 {
            Communicator::new_id()?.into()
        } else {
            Vec::new()
        };
        let communicator =
            Communicator::join(pod_read_unaligned(&link.all_gather(own)?[0]), link.rank())?;
        Ok(Self { link, communicator })
    }

    /// Gives all ranks one hash of their keys, and the largest of their sizes. NCCL needs them to
    /// capture and replay the same steps.
    pub(crate) fn agree(&self, key: u64, size: u64) -> Result<(u64, u64)> {
        let votes = self.link.all_gather(bytes_of(&[key, size]).into())?;
        let largest = votes
            .iter()
            .map(|vote| pod_read_unaligned::<[u64; 2]>(vote)[1])
            .max()
            .unwrap_or(size);
        Ok((
            BuildHasherDefault::<DefaultHasher>::new().hash_one(&votes),
            largest,
        ))
    }
}
