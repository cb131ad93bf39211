//! Point-to-point messages and all-gather between ranks, which are threads of one process or
//! processes that `mpirun` has started.

mod local;
#[cfg(feature = "mpi")]
mod mpi;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use local::local_transports;
use ops::{Error, ProcessGroup, Rank, Result};

/// The error code of a clean shutdown.
pub const ENDED: &str = "ended";
/// The code of an error that has already been logged.
pub const REPORTED: &str = "reported";

/// Messages from one rank on one channel arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    /// From rank 0 to the workers.
    Work,
    /// From one pipeline stage to the next.
    IntermediateTensors,
    /// Sampling metadata to the rank that samples, and its outputs back.
    Sampling,
    AllGather,
    /// The contents of KV cache blocks, to and from rank 0, which keeps them on disk.
    Blocks,
}

pub trait Transport: Send + Sync {
    fn rank(&self) -> Rank;

    /// Does not block.
    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>);

    /// Returns `None` only on a timeout.
    fn receive_timeout(
        &self,
        from: usize,
        channel: Channel,
        timeout: Duration,
    ) -> Result<Option<Vec<u8>>>;

    /// While it is set, a process that neither ends its step nor waits for a message counts as
    /// stuck.
    fn set_in_step(&self, _is_in_step: bool) {}

    /// Ends all ranks, and returns the error that came first.
    fn fail(&self, error: Error) -> Error;

    /// Fails once any rank has failed.
    fn check(&self) -> Result<()>;

    fn receive(&self, from: usize, channel: Channel) -> Result<Vec<u8>> {
        self.receive_timeout(from, channel, Duration::MAX)
            .map(Option::unwrap_or_default)
    }
}

/// A process group of consecutive ranks.
pub struct Group {
    pub transport: Arc<dyn Transport>,
    pub ranks: Range<usize>,
}

impl ProcessGroup for Group {
    fn rank(&self) -> Rank {
        Rank {
            index: self.transport.rank().index - self.ranks.start,
            count: self.ranks.len(),
        }
    }

    fn all_gather(&self, mut shard: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let index = self.transport.rank().index;
        for rank in self.ranks.clone() {
            if rank != index {
                self.transport.send(rank, Channel::AllGather, shard.clone());
            }
        }
        let mut shards = Vec::with_capacity(self.ranks.len());
        for rank in self.ranks.clone() {
            if rank == index {
                shards.push(std::mem::take(&mut shard));
            } else {
                shards.push(self.transport.receive(rank, Channel::AllGather)?);
            }
        }
        Ok(shards)
    }

    fn fail(&self, error: Error) -> Error {
        self.transport.fail(error)
    }

    fn check(&self) -> Result<()> {
        self.transport.check()
    }
}

/// This process, among those that `mpirun` has started.
#[derive(Clone)]
pub struct Cluster {
    pub transport: Arc<dyn Transport>,
    /// Each rank's host name.
    pub hosts: Vec<String>,
}

impl Cluster {
    /// This rank's index among the ranks on its host.
    pub fn local_rank(&self) -> Rank {
        let index = self.transport.rank().index;
        let count_local = |hosts: &[String]| {
            hosts
                .iter()
                .filter(|&host| *host == self.hosts[index])
                .count()
        };
        Rank {
            index: count_local(&self.hosts[..index]),
            count: count_local(&self.hosts),
        }
    }

    pub fn world_group(&self) -> Group {
        Group {
            transport: self.transport.clone(),
            ranks: 0..self.hosts.len(),
        }
    }
}

/// How many processes a launcher has started, by Open MPI's variable or MPICH's.
pub fn launched() -> usize {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok()?.parse().ok())
        .unwrap_or(1)
}

/// Whether a launcher has started this process as a rank other than 0.
pub fn is_follower() -> bool {
    ["OMPI_COMM_WORLD_RANK", "PMI_RANK"]
        .into_iter()
        .any(|name| std::env::var(name).is_ok_and(|rank| rank != "0"))
}

/// Runs `work` as one of the launched processes. Its failure is logged once, by one of them, and
/// ends them all.
#[cfg_attr(not(feature = "mpi"), allow(unused_variables))]
pub fn join(stall_timeout: Duration, work: impl FnOnce(Cluster) -> Result<()>) -> Result<()> {
    #[cfg(feature = "mpi")]
    return mpi::join(stall_timeout, work);
    #[cfg(not(feature = "mpi"))]
    if is_follower() {
        Err(Error::new(REPORTED, ""))
    } else {
        ops::bail!(
            "no-mpi",
            "this build has no MPI; install it with `cargo install --features mpi`, or leave out \
             mpirun"
        )
    }
}
