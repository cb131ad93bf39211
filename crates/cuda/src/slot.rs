//! Planned memory whose weights are replaced while the model runs.

use ops::{Projection, Result, error};

use crate::Cuda;
use crate::linear::Linear;
use crate::memory::Region;

pub struct WeightSlot {
    region: Region,
    used: usize,
}

impl WeightSlot {
    pub fn new(cuda: &mut Cuda, bytes: u64) -> Result<Self> {
        Ok(Self {
            region: cuda.memory.allocate(bytes as usize)?,
            used: 0,
        })
    }

    /// Waits until no step reads its weights, and then lets the next ones overwrite them.
    pub fn clear(&mut self, cuda: &mut Cuda) -> Result<()> {
        self.used = 0;
        cuda.gpu.context.make_current()?;
        cuda.queue.wait_for_submissions(cuda.queue.submitted)
    }

    pub fn load_linear(&mut self, cuda: &mut Cuda, projection: Projection) -> Result<Linear> {
        cuda.load_projection(projection, Some(self))
    }

    pub(crate) fn take(&mut self, bytes: usize) -> Result<Region> {
        let region = self.region.part(self.used, bytes).ok_or_else(|| {
            error!(
                "plan-mismatch",
                "an adapter takes more memory than its slot; please report this"
            )
        })?;
        self.used += bytes;
        Ok(region)
    }
}
