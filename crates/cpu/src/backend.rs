//! `Backend` for the CPU: owns the memory and the threads, and hands each operation to its kernel.

use std::ops::Range;
use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use ops::{
    Addend, Attention, Backend, Batch, CacheSpec, ColumnNorm, Device, GatedDeltaNet, LinearInput,
    Mamba2, Mlp, Moe, MoeWorkspace, Norm, Projection, Rank, Result, Rope, SamplerOutput,
    SamplingMetadata, ShortConv, Stored,
};

use crate::attention::{Layer, partial_bytes};
use crate::cache::Cache;
use crate::experts::{Assigned, route, waves};
use crate::input::{self, Input};
use crate::level::with_simd;
use crate::memory::{Mapping, Tensor};
use crate::packed::Packed;
use crate::project::{Group, Linear, Part, project};
use crate::recurrent::{self, Recurrent};
use crate::simd::{LANES, Simd};
use crate::workers::Workers;
use crate::{Arena, Level, Peers, rowwise, sample};

pub struct Settings {
    pub level: Level,
    pub threads: usize,
    /// The other ranks, if there are any.
    pub shared: Option<Peers>,
}

/// Is shown the name of each projection that runs, and the rows that it reads.
pub type Watcher = Box<dyn FnMut(&str, Vec<f32>) + Send>;

pub struct Cpu {
    settings: Settings,
    workers: Workers,
    weights: Arena,
    prepared: Mapping,
    partials: Mapping,
    assigned: Vec<Assigned>,
    exchanges: usize,
    picked: Vec<Option<SamplerOutput>>,
    watcher: Option<Watcher>,
}

impl Cpu {
    pub fn new(settings: Settings, weights: Arena) -> Result<Self> {
        let workers = Workers::new(settings.level, settings.threads)?;
        let prepared = Mapping::new(0)?;
        let partials = Mapping::new(partial_bytes(settings.threads))?;
        Ok(Self {
            settings,
            workers,
            weights,
            prepared,
            partials,
            assigned: Vec::new(),
            exchanges: 0,
            picked: Vec::new(),
            watcher: None,
        })
    }

    pub fn weights(&self) -> &Arena {
        &self.weights
    }

    /// Packs the next weights from the start of the arena. All earlier ones must have been dropped.
    pub fn forget_weights(&mut self) {
        self.weights.rewind();
    }

    pub fn watch(&mut self, watcher: Option<Watcher>) {
        self.watcher = watcher;
    }

    /// Ends its own threads. The two back ends then run their parallel loops one at a time.
    pub fn use_threads_of(&mut self, other: &Self) {
        self.workers.use_threads_of(&other.workers);
    }

    fn exchange(&mut self, tensor: &mut Tensor, owned: impl Fn(usize) -> Range<usize>) {
        if let Some(peers) = &self.settings.shared {
            // SAFETY: all ranks run the same operations, and `Rank` gives them outputs and heads
            // that do not overlap.
            unsafe { peers.exchange(self.exchanges, tensor, owned) };
            self.exchanges += 1;
        }
    }

    fn apply(
        &mut self,
        input: Input,
        groups: &[Group],
        addend: Option<&Addend<Tensor>>,
        columns: usize,
        out: &mut Tensor,
    ) {
        let linear = groups[0].linear;
        assert!(
            linear
                .parts
                .iter()
                .all(|part| part.columns().end <= columns)
        );
        if let Some(watcher) = &mut self.watcher {
            groups.iter().for_each(|group| {
                watcher(
                    &group.linear.name,
                    input.values(group.rows.clone(), self.settings.level),
                )
            });
        }
        out.reshape(input.rows(), columns);
        project(
            &mut self.workers,
            self.prepared.bytes_mut(),
            input,
            groups,
            addend,
            out,
        );
        if linear.join {
            self.exchange(out, |_| {
                linear.parts[0].column..linear.parts[linear.parts.len() - 1].columns().end
            });
        }
    }

    fn recurrent(
        &mut self,
        layer: &impl Recurrent,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        let rank = self.rank();
        let columns =
            recurrent::forward(&mut self.workers, layer, rank, batch, projected, cache, out);
        self.exchange(out, |_| columns.clone());
    }

    /// Calls `run` on each row of `out`, with `lines` vectors of space.
    fn for_each_row(
        &mut self,
        out: &mut Tensor,
        lines: usize,
        run: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let rows = out.rows;
        let columns = out.columns;
        let out = out.shared_rows();
        self.workers.for_each_row(rows, lines, |row, space| {
            // SAFETY: each row is given to one task.
            run(
                row,
                unsafe { out.slice(row, 0, columns) },
                cast_slice_mut(space),
            );
        });
    }
}

impl Device for Cpu {
    type Tensor = Tensor;
    type Vector = Vec<f32>;
    type Linear = Linear;
    type Cache = Cache;

    fn rank(&self) -> Rank {
        self.settings
            .shared
            .as_ref()
            .map_or(Rank::ONLY, |peers| peers.link.rank())
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Tensor> {
        Tensor::new(max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        Cache::new(spec, blocks, self.settings.level)
    }

    fn load_vector(&mut self, values: &Stored) -> Result<Vec<f32>> {
        values.values()
    }

    fn load_linear(&mut self, projection: Projection) -> Result<Linear> {
        let name = projection.parts[0].weight.origin.name.clone();
        let mut parts = Vec::<Part>::new();
        for part in projection.parts {
            let weight = Packed::load(&mut self.workers, &mut self.weights, &part.weight)?;
            let mut bias = part
                .bias
                .map(|bias| bias.values())
                .transpose()?
                .unwrap_or_default();
            bias.resize(bias.len().next_multiple_of(LANES), 0.0);
            let prepared = projection.max_rows * input::row_bytes(&weight.layout);
            if prepared > self.prepared.len() {
                self.prepared = Mapping::new(prepared)?;
            }
            let reuses_input = parts.last().is_some_and(|last| {
                last.first_input == part.first_input && input::is_shared(&last.weight, &weight)
            });
            parts.push(Part {
                weight,
                bias,
                column: part.column,
                first_input: part.first_input,
                reuses_input,
            });
        }
        Ok(Linear {
            name,
            parts,
            combine: projection.epilogue,
            join: projection.gather_output,
            max_rows: projection.max_rows,
        })
    }
}

impl Backend for Cpu {
    fn upload(&mut self, values: &[f32], columns: usize, out: &mut Tensor) {
        out.fill(columns, values);
    }

    fn download(&mut self, x: &Tensor, values: &mut Vec<f32>) {
        (0..x.rows).for_each(|row| values.extend(x.row(row)));
    }

    fn embed(&mut self, table: &Linear, ids: &[u32], scale: f32, out: &mut Tensor) {
        let table = &table.parts[0];
        let held = table.columns();
        let columns = table.weight.layout.spec.inputs;
        let is_held = |row: usize| held.contains(&(ids[row] as usize));
        out.reshape(ids.len(), columns);
        self.for_each_row(out, 0, |row, values, _| {
            if is_held(row) {
                table
                    .weight
                    .row(ids[row] as usize - held.start)
                    .dequantize_row(0, values);
                values.iter_mut().for_each(|value| *value *= scale);
            }
        });
        self.exchange(out, |row| if is_held(row) { 0..columns } else { 0..0 });
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32], out: &mut Tensor) {
        out.reshape(rows.len(), x.columns);
        self.for_each_row(out, 0, |row, values, _| {
            values.copy_from_slice(x.row(rows[row] as usize))
        });
    }

    fn select_columns(
        &mut self,
        x: &Tensor,
        rows: Option<&[u32]>,
        columns: Range<usize>,
        out: &mut Tensor,
    ) {
        out.reshape(rows.map_or(x.rows, <[u32]>::len), columns.len());
        self.for_each_row(out, 0, |row, values, _| {
            let source = rows.map_or(row, |rows| rows[row] as usize);
            values.copy_from_slice(&x.row(source)[columns.clone()]);
        });
    }

    fn scatter_rows(&mut self, from: &Tensor, pairs: &[(u32, u32)], to: &mut Tensor) {
        to.reshape(
            pairs
                .iter()
                .map(|&(_, row)| row as usize + 1)
                .fold(to.rows, usize::max),
            from.columns,
        );
        for &(source, row) in pairs {
            to.row_mut(row as usize)
                .copy_from_slice(from.row(source as usize));
        }
    }

    fn norm(&mut self, x: &Tensor, norm: &Norm<Self>, count: usize, out: &mut Tensor) {
        let level = self.settings.level;
        out.reshape(x.rows / count, x.columns * count);
        self.for_each_row(out, 0, |row, values, _| {
            for (index, part) in values.chunks_mut(x.columns).enumerate() {
                part.copy_from_slice(x.row(row * count + index));
                with_simd!(level, s => s.enter(#[inline(always)] || rowwise::normalize(s, norm, part)));
            }
        });
    }

    fn norm_columns(&mut self, x: &mut Tensor, norms: &[ColumnNorm<Self>]) {
        let level = self.settings.level;
        self.for_each_row(x, 0, |_, values, _| {
            for ColumnNorm { columns, norm } in norms {
                let part = &mut values[columns.clone()];
                with_simd!(level, s => s.enter(#[inline(always)] || rowwise::normalize(s, norm, part)));
            }
        });
    }

    fn linear(
        &mut self,
        x: &Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Linear,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.apply(
            Input {
                tensor: x,
                subset: None,
                norm,
            },
            &[Group {
                linear,
                rows: 0..x.rows,
            }],
            None,
            columns,
            out,
        );
    }

    fn linear_with_addend(
        &mut self,
        x: &Tensor,
        norm: Option<&Norm<Self>>,
        linear: &Linear,
        addend: Addend<Tensor>,
        columns: usize,
        out: &mut Tensor,
    ) {
        self.apply(
            Input {
                tensor: x,
                subset: None,
                norm,
            },
            &[Group {
                linear,
                rows: 0..x.rows,
            }],
            Some(&addend),
            columns,
            out,
        );
    }

    fn add(&mut self, x: &mut Tensor, update: &Tensor, norm: Option<&Norm<Self>>) {
        let level = self.settings.level;
        self.for_each_row(x, update.columns.div_ceil(LANES), |row, values, space| {
            with_simd!(level, s => s.enter(#[inline(always)] || {
                let mut update = update.row(row);
                if let Some(norm) = norm {
                    let normed = &mut space[..update.len()];
                    normed.copy_from_slice(update);
                    rowwise::normalize(s, norm, normed);
                    update = normed;
                }
                rowwise::add(values, update, 1.0);
            }));
        });
    }

    fn scale(&mut self, x: &mut Tensor, factor: &Vec<f32>) {
        self.for_each_row(x, 0, |_, values, _| {
            values.iter_mut().for_each(|value| *value *= factor[0])
        });
    }

    fn rope_cos_sin(&mut self, rope: &Rope, batch: &Batch, out: &mut Tensor) {
        out.reshape(batch.row_count(), 2 * rope.frequencies.len());
        let rows: Vec<_> = batch.rows().collect();
        self.for_each_row(out, 0, |row, angles, _| {
            let (slice, position) = rows[row];
            rope.cos_sin(
                batch
                    .mrope_positions
                    .get(row)
                    .copied()
                    .unwrap_or([position as u32; 3]),
                slice.rope_length,
                angles,
            );
        });
    }

    fn rope_and_cache_kv(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        angles: Option<&Tensor>,
        qkv: &mut Tensor,
        cache: &mut Cache,
    ) {
        Layer::new(attention, cache, self.rank()).store(&mut self.workers, batch, angles, qkv);
    }

    fn attention(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: &Tensor,
        cache: &Cache,
        out: &mut Tensor,
    ) {
        out.reshape(qkv.rows, attention.heads.query * attention.heads.dim);
        let columns = Layer::new(attention, cache, self.rank()).attend(
            &mut self.workers,
            batch,
            qkv,
            &mut self.partials,
            out,
        );
        self.exchange(out, |_| columns.clone());
    }

    fn gated_delta_net(
        &mut self,
        delta: &GatedDeltaNet<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.recurrent(delta, batch, projected, cache, out);
    }

    fn mamba2(
        &mut self,
        mamba2: &Mamba2<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.recurrent(mamba2, batch, projected, cache, out);
    }

    fn short_conv(
        &mut self,
        conv: &ShortConv<Self>,
        batch: &Batch,
        projected: &Tensor,
        cache: &mut Cache,
        out: &mut Tensor,
    ) {
        self.recurrent(conv, batch, projected, cache, out);
    }

    fn moe(
        &mut self,
        experts: &Moe<Self>,
        router_input: LinearInput<Self>,
        expert_input: LinearInput<Self>,
        workspace: MoeWorkspace<Tensor>,
        out: &mut Tensor,
    ) {
        let x = expert_input.x;
        let inner = workspace.intermediate;
        let update = workspace.expert_outputs;
        let mut assigned = std::mem::take(&mut self.assigned);
        self.linear(
            router_input.x,
            router_input.norm,
            &experts.router,
            experts.experts.len(),
            inner,
        );
        route(inner, experts, &mut assigned);
        out.reshape(x.rows, x.columns);
        self.for_each_row(out, 0, |_, values, _| values.fill(0.0));
        let room = |expert: &Mlp<Self>| {
            expert
                .up
                .max_rows
                .min(inner.room(expert.intermediate_size))
                .min(update.room(x.columns))
        };
        for wave in waves(experts, &assigned, room) {
            let subset: Vec<u32> = wave
                .iter()
                .flat_map(|share| &share.assigned.rows)
                .copied()
                .collect();
            let groups = |linear: fn(&Mlp<Self>) -> &Linear| -> Vec<_> {
                wave.iter()
                    .map(|share| Group {
                        linear: linear(share.expert),
                        rows: share.rows.clone(),
                    })
                    .collect()
            };
            let input = Input {
                tensor: x,
                subset: Some(&subset),
                norm: expert_input.norm,
            };
            self.apply(
                input,
                &groups(|expert| &expert.up),
                None,
                wave[0].expert.intermediate_size,
                inner,
            );
            let input = Input {
                tensor: inner,
                subset: None,
                norm: None,
            };
            self.apply(
                input,
                &groups(|expert| &expert.down),
                None,
                x.columns,
                update,
            );
            // Each row adds its experts in their own order, whatever the other rows chose.
            self.for_each_row(out, 0, |row, values, _| {
                for share in &wave {
                    if let Ok(index) = share.assigned.rows.binary_search(&(row as u32)) {
                        rowwise::add(
                            values,
                            update.row(share.rows.start + index),
                            share.assigned.weights[index],
                        );
                    }
                }
            });
        }
        self.assigned = assigned;
    }

    fn sample(&mut self, logits: &mut Tensor, picks: &[SamplingMetadata]) {
        let level = self.settings.level;
        let vocabulary = logits.columns;
        let logits = logits.shared_rows();
        let picked: Vec<_> = picks.iter().map(|_| OnceLock::new()).collect();
        self.workers.for_each(picks.len(), sample::space_lines(vocabulary), |index, space| {
            // SAFETY: each row is given to one task, and rows are padded to whole vectors.
            let row = unsafe { logits.slice(index, 0, vocabulary.next_multiple_of(LANES)) };
            row[vocabulary..].fill(f32::NEG_INFINITY);
            let row = cast_slice_mut(row);
            picked[index].get_or_init(
                || with_simd!(level, s => s.enter(#[inline(always)] || sample::pick(s, row, &picks[index], space))),
            );
        });
        self.picked.extend(
            picked
                .into_iter()
                .map(|picked| picked.into_inner().flatten()),
        );
    }

    fn submit(&mut self) -> Result<()> {
        self.settings
            .shared
            .iter()
            .try_for_each(|peers| peers.link.check())
    }

    fn collect(&mut self) -> Result<Vec<Option<SamplerOutput>>> {
        Ok(std::mem::take(&mut self.picked))
    }
}
