//! A rank's place in the tensor- and pipeline-parallel groups.

use std::sync::Arc;

use cluster::{Group, Transport};
use ops::{ProcessGroup, Rank};

/// A rank's place. Ranks are numbered stage after stage.
#[derive(Clone)]
pub struct ParallelState {
    pub transport: Arc<dyn Transport>,
    /// The ranks in each stage.
    pub tp_size: usize,
}

impl ParallelState {
    pub fn index(&self) -> usize {
        self.transport.rank().index
    }

    pub fn stage(&self) -> Rank {
        Rank {
            index: self.index() / self.tp_size,
            count: self.transport.rank().count / self.tp_size,
        }
    }

    /// The first rank of the last stage.
    pub fn sampler(&self) -> usize {
        self.transport.rank().count - self.tp_size
    }

    /// To the other ranks of its stage, if there are any.
    pub fn tp_group(&self) -> Option<Arc<dyn ProcessGroup>> {
        let first = self.stage().index * self.tp_size;
        (self.tp_size > 1).then(|| {
            Arc::new(Group {
                transport: self.transport.clone(),
                ranks: first..first + self.tp_size,
            }) as _
        })
    }
}
