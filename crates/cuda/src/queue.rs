//! The command queue. Operations record commands, and a flush launches them as one list.
//!
//! Everything that changes between decode steps is staged in a buffer that is uploaded before the
//! list runs. Those steps therefore record identical lists, which are replayed as CUDA graphs.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytemuck::{Pod, bytes_of, cast_slice};
use ops::{Error, Result, bail};

use crate::ffi::blas::{Blas, Gemm};
use crate::ffi::driver::{Event, Pinned, Stream};
use crate::ffi::nccl::Collective;
use crate::graphs::GraphCache;
use crate::kernels::Kernel;
use crate::offload::OffloadPrefetcher;
use crate::params::Address;
use crate::tensor_parallel::Vote;
use crate::{Gpu, TensorParallelRank};

const DIRECT_BYTES: usize = 8 << 20;
const INDIRECT_BYTES: usize = 24 << 20;
pub const STAGING_BYTES: usize = DIRECT_BYTES + INDIRECT_BYTES;
/// A step makes one submission, and two more for each chunk of logits.
const MAX_IN_FLIGHT: usize = 10;

/// A part of the staging buffer.
#[derive(Clone, Copy)]
pub enum Section {
    /// For data that commands point to. Its sizes must not depend on context lengths, so that its
    /// addresses are the same in every decode step.
    Direct,
    /// For data that only the direct section points to, such as block tables.
    Indirect,
}

#[derive(Hash)]
pub enum Command {
    Launch {
        kernel: Kernel,
        grid: [u32; 3],
        params: Vec<u8>,
    },
    Gemm(Gemm),
    Collective(Collective),
    /// Starts to copy an offloaded projection into a slot, once all earlier commands have run.
    Prefetch {
        projection: usize,
        slot: usize,
    },
    WaitForSlot(usize),
}

/// The host buffer of one flush, and the event that marks its completion.
struct Submission {
    pinned: Pinned,
    done: Event,
    readback_bytes: usize,
}

/// The field order is the drop order: graphs reference the communicator, and the stream may be
/// blocked in it.
pub struct Queue {
    pub graphs: Option<GraphCache>,
    pub member: Option<Arc<TensorParallelRank>>,
    stream: Stream,
    pub prefetcher: OffloadPrefetcher,
    pub blas: Option<Blas>,
    gpu: &'static Gpu,
    commands: Vec<Command>,
    direct: Vec<u8>,
    indirect: Vec<u8>,
    staging_address: Address,
    /// The oldest is first.
    in_flight: VecDeque<Submission>,
    idle: Vec<Submission>,
    /// Submissions so far, including those in flight.
    pub submitted: u64,
    pub readbacks: VecDeque<Vec<u8>>,
    failure: Option<Error>,
}

impl Queue {
    pub fn new(
        gpu: &'static Gpu,
        staging_address: Address,
        prefetcher: OffloadPrefetcher,
    ) -> Result<Self> {
        let submission = |_| {
            Ok(Submission {
                pinned: gpu.context.alloc_pinned(1 << 20)?,
                done: gpu.context.event()?,
                readback_bytes: 0,
            })
        };
        Ok(Self {
            graphs: None,
            member: None,
            stream: gpu.context.stream()?,
            prefetcher,
            blas: None,
            gpu,
            commands: Vec::new(),
            direct: Vec::new(),
            indirect: Vec::new(),
            staging_address,
            in_flight: VecDeque::new(),
            idle: (0..MAX_IN_FLIGHT).map(submission).collect::<Result<_>>()?,
            submitted: 0,
            readbacks: VecDeque::new(),
            failure: None,
        })
    }

    pub fn push(&mut self, command: Command) {
        self.commands.push(command);
    }

    /// Records a kernel launch, unless the grid is empty.
    pub fn launch(&mut self, kernel: Kernel, grid: [usize; 3], params: impl Pod) {
        if !grid.contains(&0) {
            self.push(Command::Launch {
                kernel,
                grid: grid.map(|size| size as u32),
                params: bytes_of(&params).into(),
            });
        }
    }

    /// Returns the address at which later commands find an offloaded projection.
    pub fn fetch_offloaded(&mut self, projection: usize) -> Address {
        self.prefetcher.schedule(projection, &mut self.commands)
    }

    /// Stages values for upload. Their address is valid for the commands of the next flush.
    pub fn stage<T: Pod>(&mut self, section: Section, values: &[T]) -> Address {
        let (bytes, start) = match section {
            Section::Direct => (&mut self.direct, 0),
            Section::Indirect => (&mut self.indirect, DIRECT_BYTES),
        };
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = self.staging_address + (start + bytes.len()) as u64;
        bytes.extend_from_slice(cast_slice(values));
        address
    }

    /// Whether the staging buffer is too full to be sure that another operation fits.
    pub fn needs_flush(&self) -> bool {
        self.direct.len() > DIRECT_BYTES / 4 || self.indirect.len() > INDIRECT_BYTES / 4
    }

    /// Runs `work` unless the queue has failed. Only the first failure is kept.
    pub fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_some() {
            return;
        }
        let Err(error) = self.gpu.context.make_current().and_then(|()| work(self)) else {
            return;
        };
        let mut error = Gpu::blame(self.gpu.ordinal, error);
        if let Some(member) = &self.member {
            error = member.group.fail(error);
        }
        self.failure = Some(error);
        // Freeing memory waits for the GPU, so it must not be left blocked in a collective.
        self.graphs = None;
        if let Some(member) = &self.member {
            member.communicator.abort();
        }
    }

    pub fn fail(&mut self, error: Error) {
        self.attempt(|_| Err(error));
    }

    pub fn status(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Launches the recorded commands. All ranks must flush at the same points.
    pub fn flush(&mut self) {
        self.submit(0, Self::run_or_replay);
    }

    /// Eagerly launches commands that only this rank has recorded, and reads back the first `bytes`
    /// of the indirect section.
    pub fn flush_with_readback(&mut self, bytes: usize) {
        self.submit(bytes, Self::run_eagerly);
    }

    fn submit(&mut self, readback_bytes: usize, run: fn(&mut Self) -> Result<()>) {
        self.attempt(|queue| {
            let submission = queue.upload_staged()?;
            // Stored before `run` can fail, since dropping it would wait for the GPU.
            queue.in_flight.push_back(Submission {
                readback_bytes,
                ..submission
            });
            queue.submitted += 1;
            run(queue)?;
            let submission = &queue.in_flight[queue.in_flight.len() - 1];
            if readback_bytes > 0 {
                let from = queue.indirect_address();
                queue
                    .stream
                    .copy_to_host(&submission.pinned, from, readback_bytes)?;
            }
            queue.stream.record(&submission.done)
        });
        self.commands.clear();
        self.direct.clear();
        self.indirect.clear();
    }

    fn indirect_address(&self) -> Address {
        self.staging_address + DIRECT_BYTES as u64
    }

    fn upload_staged(&mut self) -> Result<Submission> {
        if self.direct.len() > DIRECT_BYTES || self.indirect.len() > INDIRECT_BYTES {
            bail!(
                "step-too-large",
                "a step's tables are too large; lower --max-num-seqs"
            );
        }
        self.wait_for_submissions((self.submitted + 1).saturating_sub(MAX_IN_FLIGHT as u64))?;
        let mut submission = self.idle.pop().expect("a submission has completed");
        let total_bytes = self.direct.len() + self.indirect.len();
        if submission.pinned.len < total_bytes {
            submission.pinned = self
                .gpu
                .context
                .alloc_pinned(total_bytes.next_power_of_two())?;
        }
        let mut offset = 0;
        for (bytes, to) in [
            (&self.direct, self.staging_address),
            (&self.indirect, self.indirect_address()),
        ] {
            if !bytes.is_empty() {
                submission.pinned.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
                self.stream
                    .copy_to_device(to, &submission.pinned, offset, bytes.len())?;
                offset += bytes.len();
            }
        }
        Ok(submission)
    }

    fn run_eagerly(&mut self) -> Result<()> {
        let member = self.member.as_deref();
        run_commands(
            &self.commands,
            &self.stream,
            &mut self.blas,
            member,
            &self.prefetcher,
        )
    }

    fn run_or_replay(&mut self) -> Result<()> {
        // A rank with no commands must still vote.
        let is_idle = self.member.is_none() && self.commands.is_empty();
        let Some(graphs) = self.graphs.as_mut().filter(|_| !is_idle) else {
            return self.run_eagerly();
        };
        let member = self.member.as_deref();
        let mut vote = Vote {
            key: BuildHasherDefault::<DefaultHasher>::new().hash_one(&self.commands),
            size: self.commands.len() as u64,
        };
        if let Some(member) = member {
            vote = member.agree(vote)?;
        }
        let Vote { key, size: nodes } = vote;
        let mut run = || {
            run_commands(
                &self.commands,
                &self.stream,
                &mut self.blas,
                member,
                &self.prefetcher,
            )
        };
        if graphs.get(key).is_none() && nodes > 0 && graphs.admit(key, nodes) {
            graphs.insert(key, nodes, self.stream.capture(&mut run)?);
        }
        match graphs.get(key) {
            Some(graph) => self.stream.replay(graph),
            None => run(),
        }
    }

    /// Waits until the first `count` submissions have completed. It polls, so that another rank's
    /// failure ends the wait.
    pub fn wait_for_submissions(&mut self, count: u64) -> Result<()> {
        while self.submitted - (self.in_flight.len() as u64) < count {
            while !self.in_flight[0].done.is_complete()? {
                if let Some(member) = &self.member {
                    member.group.check()?;
                    member.communicator.poll()?;
                }
                std::thread::yield_now();
            }
            let mut submission = self.in_flight.pop_front().expect("it is in flight");
            let readback = &submission.pinned.bytes()[..submission.readback_bytes];
            if !readback.is_empty() {
                self.readbacks.push_back(readback.into());
            }
            self.idle.push(submission);
        }
        Ok(())
    }
}

fn run_commands(
    commands: &[Command],
    stream: &Stream,
    blas: &mut Option<Blas>,
    member: Option<&TensorParallelRank>,
    prefetcher: &OffloadPrefetcher,
) -> Result<()> {
    for command in commands {
        match command {
            Command::Launch {
                kernel,
                grid,
                params,
            } => {
                stream.launch(
                    kernel.function,
                    *grid,
                    kernel.threads,
                    kernel.shared_bytes,
                    params,
                )?;
            }
            Command::Gemm(gemm) => {
                if let Some(blas) = blas {
                    blas.matmul(gemm, stream)?;
                }
            }
            Command::Collective(collective) => {
                if let Some(member) = member {
                    member.communicator.run(*collective, stream)?;
                }
            }
            Command::Prefetch { projection, slot } => {
                prefetcher.prefetch(*projection, *slot, stream)?
            }
            Command::WaitForSlot(slot) => prefetcher.wait_for_slot(*slot, stream)?,
        }
    }
    Ok(())
}
