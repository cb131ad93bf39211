//! A rank's place in the tensor- and pipeline-parallel groups.

use std::sync::Arc;

use cluster::{Group, Transport};
use ops::{ProcessGroup, Rank};

/// A rank's place. Ranks are numbered stage after stage.
#[derive(Clone)]
pub struct ParallelState {
    pub transport: Arc<dyn Transport>,
    /// The ranks in each stage.
    pub width: usize,
}

impl ParallelState {
    pub fn index(&self) -> usize {
        self.transport.rank().index
    }

    pub fn stage(&self) -> Rank {
        Rank {
            index: self.index() / self.width,
            count: self.transport.rank().count / self.width,
        }
    }

    /// The first rank of the last stage.
    pub fn sampler(&self) -> usize {
        self.transport.rank().count - self.width
    }

    /// To the other ranks of its stage, if there are any.
    pub fn link(&self) -> Option<Arc<dyn ProcessGroup>> {
        let first = self.stage().index * self.width;
        (self.width > 1).then(|| {
            Arc::new(Group {
                transport: self.transport.clone(),
                ranks: first..first + self.width,
            }) as _
        })
    }
}
