//! Operations are written down as commands, and sent to the GPU in lists.
//!
//! All that changes from one decode step to the next travels in a message, which is copied to the
//! GPU before its list. So those steps give equal lists, and a list that has come before is
//! replayed as a graph.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use bytemuck::{Pod, bytes_of, cast_slice};
use ops::{Error, Result, error};

use crate::ffi::blas::{Blas, Gemm};
use crate::ffi::driver::{Event, Pinned, Stream};
use crate::ffi::nccl::Collective;
use crate::graphs::Graphs;
use crate::jobs::Address;
use crate::kernels::Kernel;
use crate::offload::Conveyor;
use crate::{Gpu, Member};

/// Of a message's two sections.
const SECTION_BYTES: [usize; 2] = [8 << 20, 24 << 20];
pub const MESSAGE_BYTES: usize = SECTION_BYTES[0] + SECTION_BYTES[1];
/// Messages that may be on their way. A step has one, and two for each turn of the head.
const PACKETS: usize = 10;

#[derive(Clone, Copy)]
pub enum Section {
    /// For what commands point to. Its sizes must not depend on the contexts' lengths.
    Steady,
    /// For what only the other section points to.
    Loose,
}

#[derive(Hash)]
pub enum Command {
    Launch {
        kernel: Kernel,
        grid: [u32; 3],
        job: Vec<u8>,
    },
    Gemm(Gemm),
    Collective(Collective),
    /// Starts to bring an offloaded projection into a slot, once all before this has run.
    Fetch {
        projection: usize,
        slot: usize,
    },
    AwaitSlot(usize),
}

struct Packet {
    pinned: Pinned,
    done: Event,
    /// How much the GPU writes back.
    reply_bytes: usize,
}

/// The fields are dropped in this order: graphs hold on to the communicator, and a stream may be
/// waiting in it.
pub struct Queue {
    pub graphs: Option<Graphs>,
    pub member: Option<Arc<Member>>,
    stream: Stream,
    pub conveyor: Conveyor,
    pub blas: Option<Blas>,
    gpu: &'static Gpu,
    commands: Vec<Command>,
    message: [Vec<u8>; 2],
    base: Address,
    /// The oldest first.
    sent: VecDeque<Packet>,
    idle: Vec<Packet>,
    /// Packets that have been sent, of which all but `sent` have arrived.
    pub count: u64,
    pub replies: VecDeque<Vec<u8>>,
    failure: Option<Error>,
}

impl Queue {
    pub fn new(gpu: &'static Gpu, base: Address, conveyor: Conveyor) -> Result<Self> {
        let packet = |_| {
            Ok(Packet {
                pinned: gpu.context.pin(1 << 20)?,
                done: gpu.context.event()?,
                reply_bytes: 0,
            })
        };
        Ok(Self {
            graphs: None,
            member: None,
            stream: gpu.context.stream()?,
            conveyor,
            blas: None,
            gpu,
            commands: Vec::new(),
            message: Default::default(),
            base,
            sent: VecDeque::new(),
            idle: (0..PACKETS).map(packet).collect::<Result<_>>()?,
            count: 0,
            replies: VecDeque::new(),
            failure: None,
        })
    }

    pub fn push(&mut self, command: Command) {
        self.commands.push(command);
    }

    pub fn launch(&mut self, kernel: Kernel, grid: [usize; 3], job: impl Pod) {
        if !grid.contains(&0) {
            self.push(Command::Launch {
                kernel,
                grid: grid.map(|size| size as u32),
                job: bytes_of(&job).into(),
            });
        }
    }

    /// Adds values to the message. Their address holds until the next flush.
    pub fn put<T: Pod>(&mut self, section: Section, values: &[T]) -> Address {
        let bytes = &mut self.message[section as usize];
        let start = section as usize * SECTION_BYTES[0];
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = self.base + (start + bytes.len()) as u64;
        bytes.extend_from_slice(cast_slice(values));
        address
    }

    /// Whether the next operation should begin a new message.
    pub fn is_filling(&self) -> bool {
        self.message
            .iter()
            .zip(SECTION_BYTES)
            .any(|(bytes, room)| bytes.len() > room / 4)
    }

    /// Keeps the first failure, after which nothing is sent.
    pub fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if self.failure.is_none()
            && let Err(error) = self.gpu.context.enter().and_then(|()| work(self))
        {
            let error = Gpu::blame(self.gpu.ordinal, error);
            self.failure = Some(
                self.member
                    .iter()
                    .fold(error, |error, member| member.link.fail(error)),
            );
            // Freeing memory waits for the GPU, which must not be left waiting for another.
            self.graphs = None;
            self.member
                .iter()
                .for_each(|member| member.communicator.abort());
        }
    }

    pub fn status(&self) -> Result<()> {
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Sends what has been written down. All ranks do so at the same points.
    pub fn flush(&mut self) {
        self.send(0, Self::run_or_replay);
    }

    /// Sends what only this rank has written down, and asks for the first bytes of the message's
    /// loose section back.
    pub fn ask(&mut self, reply_bytes: usize) {
        self.send(reply_bytes, |queue| {
            run(
                &queue.commands,
                &queue.stream,
                &mut queue.blas,
                None,
                &queue.conveyor,
            )
        });
    }

    fn send(&mut self, reply_bytes: usize, work: fn(&mut Self) -> Result<()>) {
        self.attempt(|queue| {
            if queue
                .message
                .iter()
                .zip(SECTION_BYTES)
                .any(|(bytes, room)| bytes.len() > room)
            {
                return Err(error!(
                    "step-too-large",
                    "a step's tables are too large; lower --max-num-seqs"
                ));
            }
            queue.await_packets((queue.count + 1).saturating_sub(PACKETS as u64))?;
            let mut packet = queue.idle.pop().expect("a packet has arrived");
            let [steady, loose] = &queue.message;
            if packet.pinned.len < steady.len() + loose.len() {
                packet.pinned = queue
                    .gpu
                    .context
                    .pin((steady.len() + loose.len()).next_power_of_two())?;
            }
            let loose_address = queue.base + SECTION_BYTES[0] as u64;
            for (bytes, to, offset) in [
                (steady, queue.base, 0),
                (loose, loose_address, steady.len()),
            ] {
                packet.pinned.bytes()[offset..][..bytes.len()].copy_from_slice(bytes);
                if !bytes.is_empty() {
                    queue.stream.send(to, &packet.pinned, offset, bytes.len())?;
                }
            }
            // It is kept before anything can fail, since freeing it would wait for the GPU.
            queue.sent.push_back(Packet {
                reply_bytes,
                ..packet
            });
            queue.count += 1;
            work(queue)?;
            let packet = &queue.sent[queue.sent.len() - 1];
            if reply_bytes > 0 {
                queue
                    .stream
                    .receive(&packet.pinned, loose_address, reply_bytes)?;
            }
            queue.stream.record(&packet.done)
        });
        self.commands.clear();
        self.message.iter_mut().for_each(Vec::clear);
    }

    fn run_or_replay(&mut self) -> Result<()> {
        let Self {
            graphs,
            member,
            stream,
            conveyor,
            blas,
            commands,
            ..
        } = self;
        let mut run = || run(commands, stream, blas, member.as_deref(), conveyor);
        let Some(graphs) = graphs
            .as_mut()
            .filter(|_| member.is_some() || !commands.is_empty())
        else {
            return run();
        };
        let own = BuildHasherDefault::<DefaultHasher>::new().hash_one(&*commands);
        let (key, nodes) = member
            .as_ref()
            .map_or(Ok((own, commands.len() as u64)), |member| {
                member.agree(own, commands.len() as u64)
            })?;
        if graphs.find(key).is_none() && nodes > 0 && graphs.wants(key, nodes) {
            graphs.keep(key, nodes, stream.capture(&mut run)?);
        }
        graphs
            .find(key)
            .map_or_else(run, |graph| stream.replay(graph))
    }

    /// Waits until `count` packets have arrived. It polls, so that another rank's failure ends the
    /// wait.
    pub fn await_packets(&mut self, count: u64) -> Result<()> {
        while self.count - (self.sent.len() as u64) < count {
            while !self.sent[0].done.is_reached()? {
                self.member.iter().try_for_each(|member| {
                    member
                        .link
                        .check()
                        .and_then(|()| member.communicator.poll())
                })?;
                std::thread::yield_now();
            }
            let mut packet = self.sent.pop_front().expect("it was sent");
            let reply = &packet.pinned.bytes()[..packet.reply_bytes];
            self.replies
                .extend((!reply.is_empty()).then(|| reply.into()));
            self.idle.push(packet);
        }
        Ok(())
    }
}

fn run(
    commands: &[Command],
    stream: &Stream,
    blas: &mut Option<Blas>,
    member: Option<&Member>,
    conveyor: &Conveyor,
) -> Result<()> {
    commands.iter().try_for_each(|command| match command {
        Command::Launch { kernel, grid, job } => stream.launch(
            kernel.function,
            *grid,
            kernel.threads,
            kernel.shared_bytes,
            job,
        ),
        Command::Gemm(gemm) => blas
            .iter_mut()
            .try_for_each(|blas| blas.multiply(gemm, stream)),
        Command::Collective(collective) => member
            .iter()
            .try_for_each(|member| member.communicator.run(*collective, stream)),
        Command::Fetch { projection, slot } => conveyor.fetch(*projection, *slot, stream),
        Command::AwaitSlot(slot) => conveyor.await_slot(*slot, stream),
    })
}
