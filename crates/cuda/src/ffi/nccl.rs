//! NCCL, with a communicator and a thread for each GPU.

use std::ffi::c_char;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use ops::{Rank, Result, bail};

use super::driver::Stream;
use super::{Handle, find, functions, string};
use crate::params::Address;

const UINT8: i32 = 1;
const FLOAT32: i32 = 7;
const SUM: i32 = 0;

#[repr(C)]
struct Id([u8; 128]);

functions!(Nccl {
    fn ncclGetVersion(*mut i32);
    fn ncclGetErrorString(i32) -> *const c_char;
    fn ncclGetUniqueId(*mut Id);
    fn ncclCommInitRank(*mut Handle, i32, Id, i32);
    fn ncclCommGetAsyncError(Handle, *mut i32);
    fn ncclCommAbort(Handle);
    fn ncclAllGather(Address, Address, usize, i32, Handle, Handle);
    fn ncclAllReduce(Address, Address, usize, i32, i32, Handle, Handle);
    fn ncclBroadcast(Address, Address, usize, i32, i32, Handle, Handle);
});

static NCCL: LazyLock<Result<Nccl>> = LazyLock::new(|| {
    Nccl::bind(
        find("nccl", &[2], ["nvidia-nccl-cu13", "nvidia-nccl-cu12"])?,
        "NCCL",
    )
});

fn nccl() -> Result<&'static Nccl> {
    NCCL.as_ref().map_err(Clone::clone)
}

fn check(status: i32) -> Result<()> {
    if status != 0 {
        // SAFETY: it returns a static string.
        let cause = unsafe { string((nccl()?.ncclGetErrorString)(status)) };
        bail!(
            "nccl-failed",
            "NCCL failed ({cause}); NCCL_DEBUG=WARN says more, and a container needs --ipc=host"
        );
    }
    Ok(())
}

pub fn version() -> Result<String> {
    let mut version = 0;
    // SAFETY: it writes one integer.
    check(unsafe { (nccl()?.ncclGetVersion)(&mut version) })?;
    Ok(format!("{}.{}", version / 10000, version / 100 % 100))
}

/// Each works in place.
#[derive(Clone, Copy, Hash)]
pub enum Collective {
    /// Gathers `bytes` from each rank, in rank order.
    AllGather { buffer: Address, bytes: usize },
    /// Sums `count` f32 values.
    AllReduce { buffer: Address, count: usize },
    /// From rank 0.
    Broadcast { buffer: Address, bytes: usize },
}

pub struct Communicator {
    /// Zero once it is aborted. Only its rank's thread uses it.
    handle: AtomicUsize,
    rank: usize,
}

impl Communicator {
    /// The unique id, which rank 0 creates and sends to the others.
    pub fn new_id() -> Result<[u8; 128]> {
        let mut id = Id([0; 128]);
        // SAFETY: it writes one id.
        check(unsafe { (nccl()?.ncclGetUniqueId)(&mut id) }).map(|()| id.0)
    }

    /// For the GPU whose context is current. It waits for all ranks.
    pub fn join(id: [u8; 128], Rank { index, count }: Rank) -> Result<Self> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        check(unsafe {
            (nccl()?.ncclCommInitRank)(&mut handle, count as i32, Id(id), index as i32)
        })?;
        Ok(Self {
            handle: handle.into(),
            rank: index,
        })
    }

    pub fn run(&self, collective: Collective, stream: &Stream) -> Result<()> {
        let nccl = nccl()?;
        let handle = self.handle()?;
        // SAFETY: the addresses are the GPU's, and the host never follows them.
        check(unsafe {
            match collective {
                Collective::AllGather { buffer, bytes } => (nccl.ncclAllGather)(
                    buffer + (self.rank * bytes) as u64,
                    buffer,
                    bytes,
                    UINT8,
                    handle,
                    stream.handle,
                ),
                Collective::AllReduce { buffer, count } => {
                    (nccl.ncclAllReduce)(buffer, buffer, count, FLOAT32, SUM, handle, stream.handle)
                }
                Collective::Broadcast { buffer, bytes } => {
                    (nccl.ncclBroadcast)(buffer, buffer, bytes, UINT8, 0, handle, stream.handle)
                }
            }
        })
    }

    /// Reports an asynchronous error of a running collective.
    pub fn poll(&self) -> Result<()> {
        let mut status = 0;
        // SAFETY: it writes one integer.
        check(unsafe { (nccl()?.ncclCommGetAsyncError)(self.handle()?, &mut status) })
            .and_then(|()| check(status))
    }

    fn handle(&self) -> Result<Handle> {
        match self.handle.load(Ordering::Relaxed) {
            0 => bail!("nccl-failed", "a rank has ended"),
            handle => Ok(handle),
        }
    }

    /// Aborts collectives that wait for ranks which may never arrive. Drop the CUDA graphs first.
    pub fn abort(&self) {
        let handle = self.handle.swap(0, Ordering::Relaxed);
        if handle != 0
            && let Ok(nccl) = nccl()
        {
            // SAFETY: this value owned the handle, and the swap prevents any later use.
            unsafe { (nccl.ncclCommAbort)(handle) };
        }
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.abort();
    }
}
