//! CPU offloading, as with `--cpu-offload-gb`.

/// Chooses the projections that a GPU leaves in host memory: whole ones, in the order in which they
/// load, up to a limit. The first is the embedding, which is never offloaded.
pub struct Offload {
    remaining_bytes: u64,
    is_first: bool,
}

impl Offload {
    pub fn new(limit: u64) -> Self {
        Self {
            remaining_bytes: limit,
            is_first: true,
        }
    }

    /// Whether the next projection, which has this size, is offloaded.
    pub fn should_offload(&mut self, bytes: u64) -> bool {
        let is_offloaded = !self.is_first && bytes <= self.remaining_bytes;
        self.is_first = false;
        if is_offloaded {
            self.remaining_bytes -= bytes;
        }
        is_offloaded
    }
}
