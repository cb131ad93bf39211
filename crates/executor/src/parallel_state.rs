//! A rank's place in the tensor- and pipeline-parallel groups.

use std::sync::Arc;

use cluster::{Group, Transport};
use ops::{ProcessGroup, Rank};

/// Ranks are numbered stage after stage.
#[derive(Clone)]
pub struct ParallelState {
    pub transport: Arc<dyn Transport>,
    pub tp_size: usize,
}

impl ParallelState {
    /// Among all ranks of the replica.
    pub fn rank(&self) -> usize {
        self.transport.rank().index
    }

    pub fn world_size(&self) -> usize {
        self.transport.rank().count
    }

    /// The pipeline stage.
    pub fn pp_rank(&self) -> Rank {
        Rank {
            index: self.rank() / self.tp_size,
            count: self.world_size() / self.tp_size,
        }
    }

    pub fn is_first_stage(&self) -> bool {
        self.rank() < self.tp_size
    }

    pub fn is_last_stage(&self) -> bool {
        self.rank() >= self.output_rank()
    }

    /// The rank that samples: the first of the last stage.
    pub fn output_rank(&self) -> usize {
        self.world_size() - self.tp_size
    }

    /// The ranks that this one all-gathers with. `None` without tensor parallelism.
    pub fn tp_group(&self) -> Option<Arc<dyn ProcessGroup>> {
        if self.tp_size <= 1 {
            return None;
        }
        let first = self.pp_rank().index * self.tp_size;
        Some(Arc::new(Group {
            transport: self.transport.clone(),
            ranks: first..first + self.tp_size,
        }))
    }
}
