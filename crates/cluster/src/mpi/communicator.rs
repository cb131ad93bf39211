//! The MPI communicator. No call blocks after start-up, so a dead rank cannot hang another.

#![allow(unsafe_code, reason = "foreign calls")]

use std::collections::VecDeque;
use std::mem::zeroed;
use std::ptr::null_mut;

use mpi_sys::*;
use ops::{Rank, Result, bail};

const HOST_BYTES: usize = 256;

/// A nonblocking send or receive. MPI uses `bytes` until the request completes.
struct Transfer {
    request: MPI_Request,
    bytes: Vec<u8>,
    tag: i32,
}

/// There is one in a process.
pub struct Communicator {
    sending: Vec<(usize, Transfer)>,
    /// For each sender, in the order in which they were sent.
    receiving: Vec<VecDeque<Transfer>>,
}

// SAFETY: MPI is started for calls from any one thread at a time, and all of them need
// `&mut Communicator`.
unsafe impl Send for Communicator {}

impl Transfer {
    /// `None` if the transfer has failed.
    fn is_done(&mut self) -> Option<bool> {
        let mut is_done = 0;
        // SAFETY: the request is this transfer's own.
        let status = unsafe { MPI_Test(&mut self.request, &mut is_done, RSMPI_STATUS_IGNORE) };
        (status == 0).then_some(is_done != 0)
    }
}

impl Communicator {
    /// Also returns this rank, and each rank's host name.
    pub fn open() -> Result<(Self, Rank, Vec<String>)> {
        let mut level = 0;
        let mut index = 0;
        let mut count = 0;
        let mut len = 0;
        let mut host = [0u8; 4096];
        // SAFETY: each call writes only what it is given room for. A name is far shorter than its
        // buffer.
        let hosts = unsafe {
            if MPI_Init_thread(null_mut(), null_mut(), RSMPI_THREAD_SERIALIZED, &mut level) != 0
                || level < RSMPI_THREAD_SERIALIZED
            {
                bail!(
                    "no-mpi",
                    "this MPI cannot be called from several threads; use Open MPI 4 or later"
                );
            }
            MPI_Comm_rank(RSMPI_COMM_WORLD, &mut index);
            MPI_Comm_size(RSMPI_COMM_WORLD, &mut count);
            MPI_Get_processor_name(host.as_mut_ptr().cast(), &mut len);
            let mut hosts = vec![0u8; HOST_BYTES * count as usize];
            let name_bytes = HOST_BYTES as i32;
            MPI_Allgather(
                host.as_ptr().cast(),
                name_bytes,
                RSMPI_UINT8_T,
                hosts.as_mut_ptr().cast(),
                name_bytes,
                RSMPI_UINT8_T,
                RSMPI_COMM_WORLD,
            );
            MPI_Comm_set_errhandler(RSMPI_COMM_WORLD, RSMPI_ERRORS_RETURN);
            hosts
        };
        let hosts = hosts
            .chunks(HOST_BYTES)
            .map(|host| String::from_utf8_lossy(host).replace(char::is_control, ""));
        let communicator = Self {
            sending: Vec::new(),
            receiving: (0..count).map(|_| VecDeque::new()).collect(),
        };
        Ok((
            communicator,
            Rank {
                index: index as usize,
                count: count as usize,
            },
            hosts.collect(),
        ))
    }

    /// Returns whether the send has started.
    pub fn send(&mut self, to: usize, tag: i32, bytes: Vec<u8>) -> bool {
        // SAFETY: the bytes are kept, and do not move, until the request is done.
        unsafe {
            let mut request = zeroed();
            let begin = |len| {
                MPI_Isend(
                    bytes.as_ptr().cast(),
                    len,
                    RSMPI_UINT8_T,
                    to as i32,
                    tag,
                    RSMPI_COMM_WORLD,
                    &mut request,
                )
            };
            let has_started = i32::try_from(bytes.len()).map(begin) == Ok(0);
            if has_started {
                self.sending.push((
                    to,
                    Transfer {
                        request,
                        bytes,
                        tag,
                    },
                ));
            }
            has_started
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.sending.is_empty() || self.receiving.iter().any(|transfers| !transfers.is_empty())
    }

    /// Advances all transfers, and passes each complete message to `deliver`. Returns a rank that
    /// cannot be reached.
    pub fn progress(&mut self, mut deliver: impl FnMut(usize, i32, Vec<u8>)) -> Option<usize> {
        // SAFETY: a receive is posted for the message that was probed, with room for all of it,
        // which is kept until it is done.
        unsafe {
            let mut has_message = 0;
            let mut status = zeroed::<MPI_Status>();
            let mut len = 0;
            while MPI_Iprobe(
                RSMPI_ANY_SOURCE,
                RSMPI_ANY_TAG,
                RSMPI_COMM_WORLD,
                &mut has_message,
                &mut status,
            ) == 0
                && has_message != 0
            {
                MPI_Get_count(&status, RSMPI_UINT8_T, &mut len);
                let from = status.MPI_SOURCE;
                let tag = status.MPI_TAG;
                let mut bytes = vec![0u8; len as usize];
                let mut request = zeroed();
                if MPI_Irecv(
                    bytes.as_mut_ptr().cast(),
                    len,
                    RSMPI_UINT8_T,
                    from,
                    tag,
                    RSMPI_COMM_WORLD,
                    &mut request,
                ) != 0
                {
                    return Some(from as usize);
                }
                self.receiving[from as usize].push_back(Transfer {
                    request,
                    bytes,
                    tag,
                });
            }
        }
        let mut lost = None;
        let mut is_done = |rank, transfer: &mut Transfer| {
            let outcome = transfer.is_done();
            if outcome.is_none() {
                lost = lost.or(Some(rank));
            }
            outcome == Some(true)
        };
        self.sending
            .retain_mut(|(to, transfer)| !is_done(*to, transfer));
        for (from, transfers) in self.receiving.iter_mut().enumerate() {
            while transfers
                .front_mut()
                .is_some_and(|first| is_done(from, first))
            {
                if let Some(transfer) = transfers.pop_front() {
                    deliver(from, transfer.tag, transfer.bytes);
                }
            }
        }
        lost
    }

    /// Waits for all ranks to do the same.
    pub fn close(self) {
        // SAFETY: it takes the only communicator, so no call follows.
        unsafe { MPI_Finalize() };
    }
}
