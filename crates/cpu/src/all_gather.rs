//! The all-gather of tensor parallelism: through shared memory, or else in messages.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{cast_slice, cast_slice_mut, pod_read_unaligned};
use ops::{ProcessGroup, Result};

use crate::mapping::Mapping;
use crate::pool::{Backoff, CachePadded};
use crate::tensor::CpuTensor;
use crate::workers::Workers;

/// In a message, each row is the start and the end of the rank's columns, and then their values.
const ROW_HEADER_BYTES: usize = size_of::<[u32; 2]>();

/// A rank's tensor-parallel group. Once the group has failed, the ranks finish their step with
/// wrong numbers, and cannot submit it.
pub struct Peers {
    pub group: Arc<dyn ProcessGroup>,
    /// Present if the ranks are threads of one process.
    pub buffers: Option<Arc<AllGatherBuffers>>,
}

/// The memory that ranks all-gather through.
pub struct AllGatherBuffers {
    /// Used in turn, so that one barrier is enough for an all-gather.
    buffers: [Mapping; 2],
    /// The barrier: how often any rank has reached it.
    arrivals: CachePadded<AtomicUsize>,
}

impl AllGatherBuffers {
    pub fn new(largest_tensor: u64) -> Result<Self> {
        let buffer = || Mapping::new(largest_tensor as usize);
        Ok(Self {
            buffers: [buffer()?, buffer()?],
            arrivals: CachePadded::default(),
        })
    }
}

impl Peers {
    fn has_failed(&self) -> bool {
        self.group.check().is_err()
    }

    /// Gives every rank the whole tensor. `local_columns` gives the columns of a row that this rank
    /// has computed.
    ///
    /// # Safety
    ///
    /// Every rank must call this with `round` 0, 1, 2 and so on, and in one round no two may have
    /// computed the same element.
    pub(crate) unsafe fn all_gather(
        &self,
        workers: &mut Workers,
        round: usize,
        tensor: &mut CpuTensor,
        local_columns: impl Fn(usize) -> Range<usize> + Sync,
    ) {
        let Some(AllGatherBuffers { buffers, arrivals }) = self.buffers.as_deref() else {
            return self.all_gather_by_messages(tensor, local_columns);
        };
        let buffer = &buffers[round % 2];
        let rows = tensor.rows;
        let columns = tensor.columns;
        let world_size = self.group.rank().count;
        assert!(rows * columns * size_of::<f32>() <= buffer.len());
        let shared_row = |row: usize| buffer.pointer().cast::<f32>().wrapping_add(row * columns);
        if self.has_failed() {
            return;
        }
        workers.for_each_row(rows, 0, |row, _| {
            let local = local_columns(row);
            let values = &tensor.row(row)[local.clone()];
            // SAFETY: in bounds and this task's alone. All ranks finished reading this buffer
            // before the last barrier.
            unsafe {
                let target = shared_row(row).add(local.start);
                target.copy_from_nonoverlapping(values.as_ptr(), values.len());
            }
        });
        arrivals.0.fetch_add(1, SeqCst);
        let mut backoff = Backoff::default();
        while arrivals.0.load(SeqCst) < (round + 1) * world_size {
            if backoff.wait() && self.has_failed() {
                return;
            }
        }
        let tensor = tensor.shared_rows();
        workers.for_each_row(rows, 0, |row, _| {
            // SAFETY: in bounds, and nobody writes to this buffer until after the next barrier.
            let gathered = unsafe { std::slice::from_raw_parts(shared_row(row), columns) };
            // SAFETY: each row is given to one task.
            let values = unsafe { tensor.slice(row, 0, columns) };
            let local = local_columns(row);
            values[..local.start].copy_from_slice(&gathered[..local.start]);
            values[local.end..].copy_from_slice(&gathered[local.end..]);
        });
    }

    fn all_gather_by_messages(
        &self,
        tensor: &mut CpuTensor,
        local_columns: impl Fn(usize) -> Range<usize>,
    ) {
        let row_bytes = |row| ROW_HEADER_BYTES + size_of::<f32>() * local_columns(row).len();
        let mut message = Vec::with_capacity((0..tensor.rows).map(row_bytes).sum());
        for row in 0..tensor.rows {
            let local = local_columns(row);
            message.extend_from_slice(cast_slice(&[local.start as u32, local.end as u32]));
            message.extend_from_slice(cast_slice(&tensor.row(row)[local]));
        }
        let messages = self.group.all_gather(message).unwrap_or_default();
        for (rank, message) in messages.iter().enumerate() {
            if rank != self.group.rank().index {
                read_message(message, tensor);
            }
        }
    }
}

fn read_message(mut message: &[u8], tensor: &mut CpuTensor) {
    for row in 0..tensor.rows {
        let (header, rest) = message.split_at(ROW_HEADER_BYTES);
        let [start, end] = pod_read_unaligned::<[u32; 2]>(header);
        let target: &mut [u8] =
            cast_slice_mut(&mut tensor.row_mut(row)[start as usize..end as usize]);
        let (values, rest) = rest.split_at(target.len());
        target.copy_from_slice(values);
        message = rest;
    }
}
