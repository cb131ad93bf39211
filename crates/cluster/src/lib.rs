//! Messages between ranks, which are threads of one process or processes that `mpirun` has started.

mod local;
#[cfg(feature = "mpi")]
mod mpi;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use local::within_process;
use ops::{Error, ProcessGroup, Rank, Result};

/// The code of the error that ranks end with when all is well.
pub const ENDED: &str = "ended";
/// The code of an error that has already been logged.
pub const REPORTED: &str = "reported";

/// Messages from one rank on one channel arrive in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Channel {
    Work,
    Stream,
    Picks,
    Gather,
}

pub trait Transport: Send + Sync {
    fn rank(&self) -> Rank;

    /// It does not wait.
    fn send(&self, to: usize, channel: Channel, bytes: Vec<u8>);

    /// Gives nothing only if `patience` runs out.
    fn receive_within(
        &self,
        from: usize,
        channel: Channel,
        patience: Duration,
    ) -> Result<Option<Vec<u8>>>;

    /// While it is set, a process that neither ends its step nor waits for a message counts as
    /// stuck.
    fn set_in_step(&self, _is_in_step: bool) {}

    /// Ends all ranks, and returns the error that came first.
    fn fail(&self, error: Error) -> Error;

    fn check(&self) -> Result<()>;

    fn receive(&self, from: usize, channel: Channel) -> Result<Vec<u8>> {
        self.receive_within(from, channel, Duration::MAX)
            .map(Option::unwrap_or_default)
    }
}

/// Some consecutive ranks, as one of them sees them.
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

    fn all_gather(&self, mut own: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        let index = self.transport.rank().index;
        self.ranks
            .clone()
            .filter(|&rank| rank != index)
            .for_each(|rank| self.transport.send(rank, Channel::Gather, own.clone()));
        let of = |rank| {
            if rank == index {
                Ok(std::mem::take(&mut own))
            } else {
                self.transport.receive(rank, Channel::Gather)
            }
        };
        self.ranks.clone().map(of).collect()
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
    /// Each rank's.
    pub hosts: Vec<String>,
}

impl Cluster {
    /// Among the ranks on this one's host.
    pub fn local_rank(&self) -> Rank {
        let index = self.transport.rank().index;
        let here = |hosts: &[String]| {
            hosts
                .iter()
                .filter(|&host| *host == self.hosts[index])
                .count()
        };
        Rank {
            index: here(&self.hosts[..index]),
            count: here(&self.hosts),
        }
    }

    pub fn everyone(&self) -> Group {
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

/// Whether this process is one of those, and not the first.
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
    match is_follower() {
        false => ops::bail!(
            "no-mpi",
            "this build has no MPI; install it with `cargo install --features mpi`, or leave out \
             mpirun"
        ),
        true => Err(Error::new(REPORTED, "")),
    }
}
