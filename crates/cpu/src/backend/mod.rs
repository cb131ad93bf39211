//! The CPU as a `Backend`: it owns the memory and the threads, and hands each operation to its
//! kernel.

mod device;
mod moe;
mod operations;

use std::ops::Range;

use bytemuck::cast_slice_mut;
use ops::{Addend, Batch, Device, Result, SamplerOutput};

use crate::attention::partial_bytes;
use crate::cache::CpuCache;
use crate::gemm::{GemmGroup, GemmInput, gemm};
use crate::mapping::Mapping;
use crate::recurrent::{self, Recurrent};
use crate::routing::RoutedTokens;
use crate::tensor::CpuTensor;
use crate::workers::Workers;
use crate::{Arena, Level, Peers, trace};

pub struct CpuSettings {
    pub level: Level,
    pub threads: usize,
    /// The other tensor-parallel ranks, if there are any.
    pub peers: Option<Peers>,
}

/// A forward pre-hook: it is given the name of each linear layer that runs, and its input rows.
pub type ForwardHook = Box<dyn FnMut(&str, Vec<f32>) + Send>;

pub struct Cpu {
    settings: CpuSettings,
    workers: Workers,
    weights: Arena,
    /// The input of the current GEMM, as its kernel reads it.
    prepared_input: Mapping,
    /// The partial results of split-KV attention.
    attention_partials: Mapping,
    /// Kept only for its allocations.
    routed_tokens: RoutedTokens,
    num_all_gathers: usize,
    sampler_outputs: Vec<Option<SamplerOutput>>,
    watcher: Option<ForwardHook>,
}

impl Cpu {
    pub fn new(settings: CpuSettings, weights: Arena) -> Result<Self> {
        Ok(Self {
            workers: Workers::new(settings.level, settings.threads)?,
            weights,
            prepared_input: Mapping::new(0)?,
            attention_partials: Mapping::new(partial_bytes(settings.threads))?,
            routed_tokens: RoutedTokens::default(),
            num_all_gathers: 0,
            sampler_outputs: Vec::new(),
            watcher: None,
            settings,
        })
    }

    pub fn weights(&self) -> &Arena {
        &self.weights
    }

    /// Packs the next weights from the start of the arena. All earlier ones must have been dropped.
    pub fn forget_weights(&mut self) {
        self.weights.rewind();
    }

    pub fn watch(&mut self, watcher: Option<ForwardHook>) {
        self.watcher = watcher;
    }

    /// Ends its own threads. The two back ends then run their parallel loops one at a time.
    pub fn use_threads_of(&mut self, other: &Self) {
        self.workers.use_threads_of(&other.workers);
    }

    /// Replaces its threads by new ones, which inherit the calling thread's memory policy.
    pub fn restart_threads(&mut self) -> Result<()> {
        self.workers = Workers::new(self.settings.level, self.settings.threads)?;
        Ok(())
    }

    /// `local_columns` gives the columns of a row that this rank has computed.
    fn all_gather(
        &mut self,
        tensor: &mut CpuTensor,
        local_columns: impl Fn(usize) -> Range<usize> + Sync,
    ) {
        if let Some(peers) = &self.settings.peers {
            let round = self.num_all_gathers;
            // SAFETY: all ranks run the same operations, and `Rank` gives them outputs and heads
            // that do not overlap.
            unsafe { peers.all_gather(&mut self.workers, round, tensor, local_columns) };
            self.num_all_gathers += 1;
        }
    }

    /// One GEMM, with weights for each group of rows, and then its all-gather.
    fn grouped_linear(
        &mut self,
        input: GemmInput,
        groups: &[GemmGroup],
        addend: Option<&Addend<CpuTensor>>,
        columns: usize,
        out: &mut CpuTensor,
    ) {
        let linear = groups[0].linear;
        assert!(
            linear
                .parts
                .iter()
                .all(|part| part.columns().end <= columns)
        );
        if let Some(watcher) = &mut self.watcher {
            for group in groups {
                let values = input.normed_values(group.rows.clone(), self.settings.level);
                watcher(&group.linear.name, values);
            }
        }
        out.reshape(input.rows(), columns);
        gemm(
            &mut self.workers,
            self.prepared_input.bytes_mut(),
            input,
            groups,
            addend,
            out,
        );
        if linear.gather_output {
            self.all_gather(out, |_| linear.local_columns());
        }
    }

    /// A recording splits attention for more threads than the plan has made room for.
    fn reserve_simulated_partials(&mut self) {
        if let Some(threads) = trace::simulated_threads()
            && partial_bytes(threads) > self.attention_partials.len()
            && let Ok(partials) = Mapping::new(partial_bytes(threads))
        {
            self.attention_partials = partials;
        }
    }

    fn recurrent(
        &mut self,
        layer: &impl Recurrent,
        batch: &Batch,
        projected: &CpuTensor,
        cache: &mut CpuCache,
        out: &mut CpuTensor,
    ) {
        let rank = self.rank();
        let columns =
            recurrent::forward(&mut self.workers, layer, rank, batch, projected, cache, out);
        trace::describe_rowwise(projected.rows * projected.columns);
        self.all_gather(out, |_| columns.clone());
    }

    /// Calls `run(row, values, scratch)` on each row of `out`, in parallel.
    fn for_each_row(
        &mut self,
        out: &mut CpuTensor,
        scratch_lines: usize,
        run: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let rows = out.rows;
        let columns = out.columns;
        let out = out.shared_rows();
        self.workers
            .for_each_row(rows, scratch_lines, |row, scratch| {
                // SAFETY: each row is given to one task.
                let values = unsafe { out.slice(row, 0, columns) };
                run(row, values, cast_slice_mut(scratch));
            });
        trace::describe_rowwise(rows * columns);
    }
}
