//! Tensor parallelism: a rank's NCCL communicator, and the all-gather of column shards.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use ops::{Device, ProcessGroup, Rank, Result};

use crate::ffi::nccl::{Collective, Communicator};
use crate::memory::Tensor;
use crate::params::{AllGatherParams, View};
use crate::queue::{Command, Section};
use crate::{Cuda, Gpu};

/// One rank's membership of a tensor-parallel group.
pub struct TensorParallelRank {
    pub(crate) group: Arc<dyn ProcessGroup>,
    pub(crate) communicator: Communicator,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Vote {
    pub key: u64,
    pub size: u64,
}

impl TensorParallelRank {
    /// All ranks must call this together.
    pub fn join(gpu: &Gpu, group: Arc<dyn ProcessGroup>) -> Result<Self> {
        gpu.context.make_current()?;
        let id = if group.rank().index == 0 {
            Communicator::new_id()?.into()
        } else {
            Vec::new()
        };
        let ids = group.all_gather(id)?;
        let communicator = Communicator::join(pod_read_unaligned(&ids[0]), group.rank())?;
        Ok(Self {
            group,
            communicator,
        })
    }

    /// Gives every rank the hash of all keys and the maximum of all sizes. NCCL needs all ranks to
    /// capture and replay the same steps.
    pub(crate) fn agree(&self, vote: Vote) -> Result<Vote> {
        let votes = self.group.all_gather(bytes_of(&vote).into())?;
        let sizes = votes
            .iter()
            .map(|bytes| pod_read_unaligned::<Vote>(bytes).size);
        Ok(Vote {
            key: BuildHasherDefault::<DefaultHasher>::new().hash_one(&votes),
            size: sizes.max().unwrap_or(vote.size),
        })
    }
}

impl Cuda {
    /// Completes a tensor of `heads` equal heads, of which each rank has computed its share.
    pub(crate) fn all_gather_heads(&mut self, tensor: &Tensor, heads: usize) {
        let dim = tensor.columns / heads;
        self.all_gather(tensor.view(), tensor.rows, |rank| {
            let local = rank.shard(heads);
            local.start * dim..local.end * dim
        });
    }

    /// Completes `tensor` on every rank, each of which has computed its `shard` of the columns.
    pub(crate) fn all_gather(
        &mut self,
        tensor: View,
        rows: usize,
        shard: impl Fn(Rank) -> Range<usize>,
    ) {
        let Rank {
            index,
            count: ranks,
        } = self.rank();
        if ranks < 2 {
            return;
        }
        let mut max_columns = 0;
        let mut starts = vec![0];
        for columns in Rank::all(ranks).map(shard) {
            max_columns = max_columns.max(columns.len());
            starts.push(columns.end as u32);
        }
        let stride = max_columns.next_multiple_of(8);
        let shards = View {
            values: self.scratch.shared.address,
            stride: stride as u32,
            ..tensor
        };
        let starts = self.queue.stage(Section::Direct, &starts);
        let row_bytes = stride * tensor.value_bytes();
        let max_rows = self.scratch.shared.bytes / (ranks * row_bytes);
        let kernel = self.kernels.all_gather_copy;
        for first in (0..rows).step_by(max_rows) {
            let rows = max_rows.min(rows - first);
            let pack = AllGatherParams {
                tensor: tensor.skip_rows(first),
                shards,
                starts,
                rank: index as u32,
                unpacks: 0,
            };
            self.queue.launch(kernel, [rows, 1, 1], pack);
            self.queue.push(Command::Collective(Collective::AllGather {
                buffer: shards.values,
                bytes: rows * row_bytes,
            }));
            let unpack = AllGatherParams { unpacks: 1, ..pack };
            self.queue.launch(kernel, [rows, ranks, 1], unpack);
        }
    }
}
