//! `Backend` for a GPU. Operations only write commands down, and a failure comes out when a step is
//! submitted or collected.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use ops::{
    Addend, Attention, Backend, Batch, CacheSpec, ColumnNorm, Device, Epilogue, Float,
    GatedDeltaNet, LengthRule, LinearInput, Mamba2, Moe, MoeWorkspace, Norm, NormKind, Offload,
    PENDING, Projection, Rank, Result, Rope, SamplerOutput, SamplingMetadata, ShortConv, Stored,
    error,
};

use crate::attention::{Cache, Staged};
use crate::ffi::blas::Blas;
use crate::ffi::nccl::Collective;
use crate::graphs::Graphs;
use crate::jobs::{self, Angles, Embed, Exchange, Move, Place, View};
use crate::kernels::{CommonKernels, KernelCache, Program};
use crate::layout::Format;
use crate::linear::{Linear, ProductKernels};
use crate::memory::{Memory, Region, Scratch, Tensor};
use crate::offload::Conveyor;
use crate::project::{Input, Route};
use crate::queue::{Command, Queue, Section};
use crate::sample::{Asked, read_reply};
use crate::{Gpu, Member};

#[derive(Clone)]
pub struct Settings {
    /// That pack weights.
    pub threads: usize,
    pub uses_graphs: bool,
    /// Whether 8-bit weights may take 8-bit activations, with a scale for each token.
    pub rounds_activations: bool,
    pub kernel_cache: Option<Arc<dyn KernelCache>>,
}

/// What the plan has found.
#[derive(Clone, Copy, Default)]
pub struct Sizes {
    /// Of all that will be loaded. Without it, each thing is allocated as it comes.
    pub total: Option<u64>,
    pub workspace: u64,
    pub largest_tensor: u64,
    /// The most that may stay on the host, and the largest projection that does.
    pub offload: u64,
    pub largest_offloaded: u64,
}

pub struct Cuda {
    /// The first field, so that the GPU has finished before its memory goes.
    pub(crate) queue: Queue,
    pub(crate) gpu: &'static Gpu,
    pub(crate) settings: Settings,
    pub(crate) memory: Memory,
    pub(crate) scratch: Scratch,
    pub(crate) offload: Offload,
    pub(crate) kernels: CommonKernels,
    /// What it has loaded, and so must check.
    pub(crate) formats: Vec<(Format, ProductKernels)>,
    pub(crate) mixers: Vec<Program>,
    pub(crate) distrusted: Vec<Route>,
    pub(crate) staged: Vec<Staged>,
    /// Of the step that is being written.
    pub(crate) asked: Vec<Asked>,
    /// Those that have been submitted, each with the count of packets at its end.
    steps: VecDeque<(u64, Vec<Asked>)>,
}

pub fn norm(norm: Option<&Norm<Cuda>>) -> jobs::Norm {
    norm.map_or_else(jobs::Norm::default, |norm| jobs::Norm {
        weight: norm.weight.address,
        bias: norm.bias.as_ref().map_or(0, |bias| bias.address),
        epsilon: norm.epsilon,
        kind: match norm.kind {
            NormKind::Rms => jobs::NORM_RMS,
            NormKind::GemmaRms => jobs::NORM_FROM_ONE,
            NormKind::Layer => jobs::NORM_LAYER,
        },
    })
}

impl Cuda {
    pub fn new(
        gpu: &'static Gpu,
        settings: Settings,
        sizes: Sizes,
        member: Option<Arc<Member>>,
    ) -> Result<Self> {
        let kernels = CommonKernels::load(gpu, settings.kernel_cache.as_deref())?;
        let mut memory = Memory::new(gpu.context, sizes.total)?;
        let scratch = Scratch::new(&mut memory, sizes.workspace, sizes.largest_tensor)?;
        let mut queue = Queue::new(
            gpu,
            scratch.messages.address,
            Conveyor::new(gpu.context, &mut memory, sizes.largest_offloaded)?,
        )?;
        queue.graphs = settings.uses_graphs.then(Graphs::default);
        queue.member = member;
        queue.blas = Blas::new(gpu.context, scratch.blas.address).ok();
        Ok(Self {
            queue,
            gpu,
            settings,
            memory,
            scratch,
            offload: Offload::new(sizes.offload),
            kernels,
            formats: Vec::new(),
            mixers: Vec::new(),
            distrusted: Vec::new(),
            staged: Vec::new(),
            asked: Vec::new(),
            steps: VecDeque::new(),
        })
    }

    /// Planned memory that nothing has taken.
    pub fn unused_bytes(&self) -> usize {
        self.memory.unused
    }

    fn flush(&mut self) {
        self.queue.flush();
        self.staged.clear();
    }

    /// Called before an operation adds to the message, which it may not flush half way.
    fn make_room(&mut self) {
        if self.queue.is_filling() {
            self.flush();
        }
    }

    /// Runs `work` once the GPU has done all that came before.
    fn when_idle(&mut self, work: impl FnOnce() -> Result<()>) {
        self.flush();
        self.queue
            .attempt(|queue| queue.await_packets(queue.count).and_then(|()| work()));
    }

    fn fail_without_kernel(&mut self, layer_kind: &str) {
        self.queue.attempt(|_| {
            Err(error!(
                "unknown-architecture",
                "the GPU back end has no kernel for {layer_kind} layers; use --device cpu"
            ))
        });
    }

    fn move_rows(&mut self, count: usize, job: Move, [from, to]: [Option<&[u32]>; 2]) {
        self.make_room();
        let [from_rows, to_rows] =
            [from, to].map(|rows| rows.map_or(0, |rows| self.queue.put(Section::Steady, rows)));
        self.queue.launch(
            self.kernels.move_rows,
            [count, 1, 1],
            Move {
                from_rows,
                to_rows,
                joined: job.joined.max(1),
                ..job
            },
        );
    }

    /// Gives every rank all of a tensor, of which each has computed its `share` of the columns.
    pub(crate) fn exchange(
        &mut self,
        tensor: View,
        rows: usize,
        share: impl Fn(Rank) -> Range<usize>,
    ) {
        let Rank {
            index,
            count: ranks @ 2..,
        } = self.rank()
        else {
            return;
        };
        let width = Rank::all(ranks)
            .map(|rank| share(rank).len())
            .max()
            .unwrap_or(0)
            .next_multiple_of(8);
        let starts: Vec<_> = [0]
            .into_iter()
            .chain(Rank::all(ranks).map(|rank| share(rank).end as u32))
            .collect();
        let shares = View {
            values: self.scratch.spare.address,
            stride: width as u32,
            ..tensor
        };
        let starts = self.queue.put(Section::Steady, &starts);
        let row_bytes = width * tensor.value_bytes();
        let most = self.scratch.spare.bytes / (ranks * row_bytes);
        for first in (0..rows).step_by(most) {
            let rows = most.min(rows - first);
            let job = Exchange {
                tensor: tensor.skip_rows(first),
                shares,
                starts,
                rank: index as u32,
                gathers: 0,
            };
            self.queue.launch(self.kernels.exchange, [rows, 1, 1], job);
            self.queue.push(Command::Collective(Collective::Gather {
                all: shares.values,
                bytes: rows * row_bytes,
            }));
            self.queue.launch(
                self.kernels.exchange,
                [rows, ranks, 1],
                Exchange { gathers: 1, ..job },
            );
        }
    }

    pub(crate) fn apply(
        &mut self,
        input: Input,
        linear: &Linear,
        addend: Option<Addend<Tensor>>,
        columns: usize,
        out: &mut Tensor,
    ) {
        let is_half = if let Epilogue::Scale(_) = linear.combine {
            out.view().is_half == 1
        } else {
            linear.is_inner()
        };
        let mut ending = linear.ending(out.reshape(input.rows, columns, is_half), columns);
        if let Some(Addend { values, rows }) = addend {
            let rows: Vec<_> = rows.iter().map(|row| row.unwrap_or(jobs::NO_ROW)).collect();
            ending.addend = values.view();
            ending.addend_rows = self.queue.put(Section::Steady, &rows);
        }
        self.multiply(input, linear, ending);
        if linear.join {
            self.exchange(out.view(), input.rows, |rank| rank.shard_outputs(columns));
        }
    }
}

impl Device for Cuda {
    type Tensor = Tensor;
    type Vector = Region;
    type Linear = Linear;
    type Cache = Cache;

    fn rank(&self) -> Rank {
        self.queue
            .member
            .as_ref()
            .map_or(Rank::ONLY, |member| member.link.rank())
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Tensor> {
        Tensor::new(&mut self.memory, max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        self.load_cache(spec, blocks)
    }

    fn load_vector(&mut self, values: &Stored) -> Result<Region> {
        let region = self.memory.take(4 * values.spec.outputs)?;
        if region.bytes > 0 {
            self.gpu
                .context
                .write(region.address, cast_slice(&values.values()?))?;
        }
        Ok(region)
    }

    fn load_linear(&mut self, projection: Projection) -> Result<Linear> {
        self.load_linear(projection)
    }
}

impl Backend for Cuda {
    const STEPS_IN_FLIGHT: usize = 2;

    fn upload(&mut self, values: &[f32], columns: usize, out: &mut Tensor) {
        let view = out.reshape(values.len() / columns, columns, false);
        let context = self.gpu.context;
        let mut padded = vec![0.0; out.rows * view.stride as usize];
        padded
            .chunks_mut(view.stride as usize)
            .zip(values.chunks(columns))
            .for_each(|(to, from)| to[..columns].copy_from_slice(from));
        self.when_idle(|| context.write(view.values, cast_slice(&padded)));
    }

    fn download(&mut self, x: &Tensor, values: &mut Vec<f32>) {
        let view = x.view();
        let context = self.gpu.context;
        let float = if view.is_half == 0 {
            Float::F32
        } else {
            Float::Bf16
        };
        let row_bytes = view.stride as usize * view.value_bytes();
        let mut bytes = vec![0; x.rows * row_bytes];
        self.when_idle(|| context.read(view.values, &mut bytes));
        bytes
            .chunks(row_bytes)
            .for_each(|row| values.extend(float.decode_all(&row[..x.columns * float.bytes()])));
    }

    fn embed(&mut self, table: &Linear, ids: &[u32], scale: f32, out: &mut Tensor) {
        self.make_room();
        let out = out.reshape(ids.len(), table.inputs, false);
        let picked = self.scratch.picked.address;
        let is_shared = self.rank().count > 1;
        if let Some(last) = ids
            .iter()
            .filter_map(|id| id.checked_sub(PENDING))
            .max()
            .filter(|_| is_shared)
        {
            self.queue.push(Command::Collective(Collective::Broadcast {
                at: picked,
                bytes: 4 * (last as usize + 1),
            }));
        }
        let job = Embed {
            out,
            table: table.address,
            ids: self.queue.put(Section::Steady, ids),
            picked,
            scale,
            unused: 0,
        };
        self.queue
            .launch(table.passes[0].kernels.embed, [ids.len(), 1, 1], job);
        if is_shared {
            self.queue.push(Command::Collective(Collective::Sum {
                floats: out.values,
                count: ids.len() * out.stride as usize,
            }));
        }
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32], out: &mut Tensor) {
        let to = out.reshape(rows.len(), x.columns, x.view().is_half == 1);
        self.move_rows(
            rows.len(),
            Move {
                from: x.view(),
                to,
                columns: x.columns as u32,
                ..Move::default()
            },
            [Some(rows), None],
        );
    }

    fn select_columns(
        &mut self,
        x: &Tensor,
        rows: Option<&[u32]>,
        columns: Range<usize>,
        out: &mut Tensor,
    ) {
        let count = rows.map_or(x.rows, <[u32]>::len);
        let job = Move {
            from: x.view().skip_columns(columns.start),
            to: out.reshape(count, columns.len(), false),
            columns: columns.len() as u32,
            ..Move::default()
        };
        self.move_rows(count, job, [rows, None]);
    }

    fn scatter_rows(&mut self, from: &Tensor, pairs: &[(u32, u32)], to: &mut Tensor) {
        let to = to.reshape(
            pairs
                .iter()
                .map(|&(_, row)| row as usize + 1)
                .fold(to.rows, usize::max),
            from.columns,
            false,
        );
        let (sources, rows): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
        let job = Move {
            from: from.view(),
            to,
            columns: from.columns as u32,
            ..Move::default()
        };
        self.move_rows(pairs.len(), job, [Some(&sources), Some(&rows)]);
    }

    fn norm(&mut self, x: &Tensor, own: &Norm<Self>, count: usize, out: &mut Tensor) {
        let to = out.reshape(x.rows / count, x.columns * count, false);
        let columns = x.columns as u32;
        let job = Move {
            from: x.view(),
            to,
            norm: norm(Some(own)),
            columns,
            joined: count as u32,
            ..Move::default()
        };
        self.move_rows(out.rows * count, job, [None; 2]);
    }

    fn norm_columns(&mut self, x: &mut Tensor, norms: &[ColumnNorm<Self>]) {
        for part in norms {
            // `move_rows` may work in place: a block synchronizes after it has read its row's
            // statistics, and each thread then rewrites only the values that it reads. Its loads
            // are scalar, so any column may come first.
            let view = x.view().skip_columns(part.columns.start);
            let job = Move {
                from: view,
                to: view,
                norm: norm(Some(part.norm)),
                columns: part.columns.len() as u32,
                ..Move::default()
            };
            self.move_rows(x.rows, job, [None; 2]);
        }
    }

    fn linear(
        &mut self,
        x: &Tensor,
        own: Option<&Norm<Self>>,
        linear: &Linear,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.apply(
            Input {
                view: x.view(),
                rows: x.rows,
                norm: norm(own),
            },
            linear,
            None,
            columns,
            out,
        );
    }

    fn linear_with_addend(
        &mut self,
        x: &Tensor,
        own: Option<&Norm<Self>>,
        linear: &Linear,
        addend: Addend<Tensor>,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.make_room();
        self.apply(
            Input {
                view: x.view(),
                rows: x.rows,
                norm: norm(own),
            },
            linear,
            Some(addend),
            columns,
            out,
        );
    }

    fn add(&mut self, x: &mut Tensor, update: &Tensor, own: Option<&Norm<Self>>) {
        let job = Move {
            from: update.view(),
            to: x.view(),
            norm: norm(own),
            columns: x.columns as u32,
            adds: 1,
            ..Move::default()
        };
        self.move_rows(x.rows, job, [None; 2]);
    }

    fn scale(&mut self, x: &mut Tensor, factor: &Region) {
        let job = Move {
            from: x.view(),
            to: x.view(),
            columns: x.columns as u32,
            factor: factor.address,
            ..Move::default()
        };
        self.move_rows(x.rows, job, [None; 2]);
    }

    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Tensor) {
        self.make_room();
        let long = if let LengthRule::Switch { long, .. } = &rope.rule {
            &long[..]
        } else {
            &[]
        };
        let places = batch.rows().enumerate().map(|(row, (slice, position))| {
            let coordinates = batch
                .mrope_positions
                .get(row)
                .copied()
                .unwrap_or([position as u32; 3]);
            let is_long = (!long.is_empty() && slice.rope_length > 0).into();
            Place {
                coordinates,
                stretch: rope
                    .stretch(coordinates[0], slice.rope_length)
                    .unwrap_or(1.0) as f32,
                is_long,
            }
        });
        let places = places.collect::<Vec<_>>();
        let pairs = rope.frequencies.len();
        let axes: Vec<u32> = (0..pairs)
            .map(|pair| rope.axes.get(pair).map_or(0, |&axis| axis.into()))
            .collect();
        let job = Angles {
            out: out.reshape(places.len(), 2 * pairs, false),
            places: self.queue.put(Section::Steady, &places),
            frequencies: self
                .queue
                .put(Section::Steady, &[&rope.frequencies, long].concat()),
            axes: self.queue.put(Section::Steady, &axes),
            pairs: pairs as u32,
            magnitude: rope.magnitude,
        };
        self.queue
            .launch(self.kernels.angles, [places.len(), 1, 1], job);
    }

    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        angles: Option<&Tensor>,
        qkv: &mut Tensor,
        cache: &mut Cache,
    ) {
        self.make_room();
        self.store(attention, batch, angles, qkv, cache);
    }

    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &Tensor,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        let heads = attention.heads;
        self.look_back(
            attention,
            batch,
            qkv.view(),
            cache,
            out.reshape(qkv.rows, heads.query * heads.dim, true),
        );
        self.exchange(out.view(), qkv.rows, |rank| {
            let queries = heads.shard(rank).query;
            queries.start * heads.dim..queries.end * heads.dim
        });
    }

    fn gated_delta_net(
        &mut self,
        delta: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        let heads = delta.heads.value;
        let dim = delta.heads.value_dim;
        self.make_room();
        self.advance(
            delta,
            batch,
            projected.view(),
            cache,
            out.reshape(projected.rows, heads * dim, true),
        );
        self.exchange(out.view(), projected.rows, |rank| {
            rank.shard(heads).start * dim..rank.shard(heads).end * dim
        });
    }

    fn mamba2(
        &mut self,
        mamba2: &Mamba2<Self>,
        _batch: &Batch,
        projected: &Tensor,
        _cache: &mut Cache,
        out: &mut Tensor,
    ) {
        out.reshape(
            projected.rows,
            mamba2.heads.num_heads * mamba2.heads.head_dim,
            true,
        );
        self.fail_without_kernel("Mamba2");
    }

    fn short_conv(
        &mut self,
        conv: &ShortConv<Self>,
        _batch: &Batch,
        projected: &Tensor,
        _cache: &mut Cache,
        out: &mut Tensor,
    ) {
        out.reshape(projected.rows, conv.shape.channels, true);
        self.fail_without_kernel("short convolution");
    }

    fn moe(
        &mut self,
        moe: &Moe<Self>,
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Tensor>,
        out: &mut Tensor,
    ) {
        self.mix(moe, router_input, expert_input, workspace, out);
    }

    fn sample(&mut self, logits: &mut Tensor, picks: &[SamplingMetadata]) {
        self.flush();
        self.pick(logits, picks);
    }

    fn submit(&mut self) -> Result<()> {
        self.flush();
        self.steps
            .push_back((self.queue.count, std::mem::take(&mut self.asked)));
        self.queue.status()
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        let (packets, asked) = self.steps.pop_front().unwrap_or_default();
        self.queue.attempt(|queue| queue.await_packets(packets));
        self.queue.status()?;
        Ok(asked
            .iter()
            .zip(self.queue.replies.drain(..asked.len()))
            .flat_map(|(asked, reply)| read_reply(asked, &reply))
            .collect())
    }
}
