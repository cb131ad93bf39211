//! The KV cache, and how a batch is cut up for attention.

use std::sync::Arc;

use ops::{
    Attention, AttentionSpec, BLOCK_TOKENS, Batch, CacheSpec, Device, Float, GatedDeltaHeads,
    HeadShard, KvSource, Result, Slice, StateSpec,
};

use crate::jobs::{Address, Attend, Pages, Remember, Span, View, WIDEST_TILED_HEAD};
use crate::kernels::{self, Kernel, Program};
use crate::memory::{Region, Tensor};
use crate::project::Route;
use crate::queue::Section;
use crate::{Cuda, backend};

/// In a block of one warp.
const FEW_QUERIES: usize = 16;
const MOST_SPLITS: usize = 32;

/// In a block of four warps. Wider heads leave no registers for more.
pub fn many_queries(dim: usize) -> usize {
    if dim <= 128 { 128 } else { 64 }
}

pub struct Cache {
    pub(crate) spec: CacheSpec,
    pub(crate) region: Region,
    kernels: Vec<(AttentionSpec, Kernels)>,
    pub(crate) recur: Vec<(GatedDeltaHeads, Kernel)>,
}

/// For one kind of page.
#[derive(Clone, Copy)]
struct Kernels {
    remember: Kernel,
    merge: Kernel,
    simple: Kernel,
    /// For few queries and for many.
    tiled: Option<[Kernel; 2]>,
}

/// What the current message says of a batch, for one group of a cache's layers.
pub struct Staged {
    slices: Vec<Slice>,
    group: (Address, usize),
    slots: Address,
    /// Of few queries and of many, with their numbers.
    spans: [(Address, usize); 2],
}

fn is_same(a: &Slice, b: &Slice) -> bool {
    (a.start, a.len, a.bidirectional_len) == (b.start, b.len, b.bidirectional_len)
        && Arc::ptr_eq(&a.block_tables, &b.block_tables)
}

impl Cache {
    fn kernels(&self, layer: usize) -> Kernels {
        let paging = self.spec.pages(layer).spec;
        self.kernels
            .iter()
            .find(|(own, _)| *own == paging)
            .expect("each kind of page has its kernels")
            .1
    }
}

impl Cuda {
    fn mixing_kernels(
        &mut self,
        program: Program,
    ) -> Result<impl Fn(&str, u32, u32) -> Result<Kernel> + use<>> {
        self.mixers
            .extend((!self.mixers.contains(&program)).then_some(program));
        kernels::load(self.gpu, program, self.settings.kernel_cache.as_deref())
    }

    pub(crate) fn load_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        let mut kernels = Vec::new();
        for paging in spec.attention_specs() {
            if kernels.iter().all(|(known, _)| *known != paging) {
                kernels.push((paging, self.attention_kernels(paging, spec.float)?));
            }
        }
        let mut recur = Vec::new();
        for state in spec.state_specs() {
            if let StateSpec::GatedDeltaNet(heads) = state
                && recur.iter().all(|(known, _)| *known != heads)
            {
                let kernel = self.mixing_kernels(Program::Recur {
                    key_dim: heads.key_dim,
                    value_dim: heads.value_dim,
                    taps: heads.conv_kernel_size,
                })?;
                let threads = 4 * heads.value_dim.next_multiple_of(16) as u32;
                recur.push((heads, kernel("recur", threads, 0)?));
            }
        }
        Ok(Cache {
            recur,
            spec: spec.clone(),
            region: self.memory.take(blocks * spec.block_bytes)?,
            kernels,
        })
    }

    fn attention_kernels(
        &mut self,
        AttentionSpec { heads, is_mla, .. }: AttentionSpec,
        cache: Float,
    ) -> Result<Kernels> {
        let (dim, kernel) = (
            heads.dim,
            self.mixing_kernels(Program::Attend {
                dim: heads.dim,
                cache,
                is_mla,
            })?,
        );
        // The queries and two pages, or the queries, two narrow pages and a widened one.
        let width = dim.next_multiple_of(16);
        let pitch = 2 * dim.next_multiple_of(16) + 16;
        let shared = |queries| {
            (queries * pitch
                + if cache == Float::E4m3 {
                    128 * width + 64 * pitch
                } else {
                    128 * pitch
                }) as u32
        };
        let tiled = || {
            Ok([
                kernel("attend_few", 32, shared(FEW_QUERIES))?,
                kernel("attend_many", 128, shared(many_queries(dim)))?,
            ])
        };
        Ok(Kernels {
            remember: kernel("remember", 128, 0)?,
            merge: kernel("merge_splits", 128, 0)?,
            simple: kernel("attend_simply", 32, 0)?,
            tiled: (dim <= WIDEST_TILED_HEAD as usize)
                .then(tiled)
                .transpose()?,
        })
    }

    fn stage(&mut self, attention: &Attention<Self>, batch: &Batch, cache: &Cache) -> &Staged {
        let group = cache.spec.pages(attention.cache_layer).group;
        let is_known = |staged: &Staged| {
            staged.group == (cache.region.address, group)
                && staged.slices.len() == batch.slices.len()
                && staged
                    .slices
                    .iter()
                    .zip(&batch.slices)
                    .all(|(a, b)| is_same(a, b))
        };
        if let Some(at) = self.staged.iter().position(is_known) {
            return &self.staged[at];
        }
        let slot = |(slice, at): (&Slice, usize)| {
            slice.block_tables[group][at / BLOCK_TOKENS] * BLOCK_TOKENS as u32
                + (at % BLOCK_TOKENS) as u32
        };
        let slots = self
            .queue
            .put(Section::Steady, &batch.rows().map(slot).collect::<Vec<_>>());
        let window = cache.spec.groups.windows[group].unwrap_or(usize::MAX);
        let mut spans = [Vec::new(), Vec::new()];
        let mut row = 0;
        for &Slice {
            start,
            len,
            bidirectional_len: sees,
            block_tables: ref blocks,
            ..
        } in &batch.slices
        {
            let seen = sees.map_or((start + 1).saturating_sub(window)..start + len, |sees| {
                0..sees
            });
            let first_page = seen.start / BLOCK_TOKENS;
            let queries = len * attention.heads.queries_per_kv();
            let blocks = self.queue.put(
                Section::Loose,
                &blocks[group][first_page..seen.end.div_ceil(BLOCK_TOKENS)],
            );
            let is_many = len > 1 && queries > 2 * FEW_QUERIES;
            let each = if is_many {
                many_queries(attention.heads.dim)
            } else {
                FEW_QUERIES
            };
            // The last queries see the most, so they start first.
            spans[usize::from(is_many)].extend((0..queries).step_by(each).rev().map(|first| {
                Span {
                    blocks,
                    first_page: first_page as u32,
                    row: row as u32,
                    start: start as u32,
                    sees: sees.unwrap_or(0) as u32,
                    first: first as u32,
                    queries: each.min(queries - first) as u32,
                }
            }));
            row += len;
        }
        let spans = spans.map(|spans| (self.queue.put(Section::Steady, &spans), spans.len()));
        self.staged.push(Staged {
            slices: batch.slices.clone(),
            group: (cache.region.address, group),
            slots,
            spans,
        });
        &self.staged[self.staged.len() - 1]
    }

    fn pages(&self, attention: &Attention<Self>, cache: &Cache) -> Pages {
        let spec = &cache.spec;
        let HeadShard { query: queries, kv } = attention.heads.shard(self.rank());
        let [key_scale, value_scale] = attention.kv_scales.as_ref().map_or([0; 2], |scales| {
            [scales.k_scale.address, scales.v_scale.address]
        });
        Pages {
            first: cache.region.address + spec.pages(attention.cache_layer).offset as u64,
            block_bytes: spec.block_bytes as u64,
            key_scale,
            value_scale,
            heads: kv.len() as u32,
            first_query: queries.start as u32,
            end_query: queries.end as u32,
            unused: 0,
        }
    }

    pub(crate) fn store(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        angles: Option<&Tensor>,
        qkv: &Tensor,
        cache: &Cache,
    ) {
        let heads = attention.heads;
        let HeadShard { query: queries, kv } = attention.heads.shard(self.rank());
        let query_norm = backend::norm(attention.q_norm.as_ref());
        let key_norm = backend::norm(attention.k_norm.as_ref());
        let value_norm = backend::norm(attention.v_norm.as_ref());
        let kinds = match attention.kv_source {
            KvSource::Shared => 0,
            KvSource::Mla => 1,
            KvSource::Own => 2,
        };
        let job = Remember {
            qkv: qkv.view(),
            angles: angles.map(Tensor::view).unwrap_or_default(),
            pages: self.pages(attention, cache),
            query_norm,
            key_norm,
            value_norm,
            slots: self.stage(attention, batch, cache).slots,
            key_column: heads.key_column(kv.start) as u32,
            value_column: heads.value_column(kv.start) as u32,
            pairs: angles.map_or(0, |angles| angles.columns as u32 / 2),
            kinds: kinds as u32,
        };
        self.queue.launch(
            cache.kernels(attention.cache_layer).remember,
            [qkv.rows, (queries.len() + kinds * kv.len()).div_ceil(4), 1],
            job,
        );
    }

    pub(crate) fn look_back(
        &mut self,
        attention: &Attention<Self>,
        batch: &Batch,
        qkv: View,
        cache: &Cache,
        out: View,
    ) {
        let heads = attention.heads;
        let kv = attention.heads.shard(self.rank()).kv;
        let window = cache.spec.pages(attention.cache_layer).spec.window;
        let own = cache.kernels(attention.cache_layer);
        let job = Attend {
            qkv,
            out,
            pages: self.pages(attention, cache),
            spans: 0,
            partials: self.scratch.spare.address,
            sinks: attention.sinks.as_ref().map_or(0, |sinks| sinks.address),
            first_head: kv.start as u32,
            group: heads.queries_per_kv() as u32,
            window: window
                .and_then(|window| window.try_into().ok())
                .unwrap_or(u32::MAX),
            splits: 1,
            scale: attention.scale,
            cap: attention.soft_cap.unwrap_or(0.0),
        };
        let [(few, few_count), (many, many_count)] = self.stage(attention, batch, cache).spans;
        let [few, many] = [few, many].map(|spans| Attend { spans, ..job });
        let Some(kernels) = own.tiled.filter(|_| self.trusts(Route::Attention)) else {
            self.queue
                .launch(own.simple, [few_count, kv.len(), FEW_QUERIES], few);
            return self.queue.launch(
                own.simple,
                [many_count, kv.len(), many_queries(heads.dim)],
                many,
            );
        };
        self.queue
            .launch(kernels[1], [many_count, kv.len(), 1], many);
        // Few queries cannot fill the GPU, so their contexts are split: not by their lengths, which
        // a graph must not know.
        let blocks = (few_count * kv.len()).max(1);
        let room = self.scratch.spare.bytes / (blocks * FEW_QUERIES * (heads.dim + 2) * 4);
        let splits = (8 * self.gpu.multiprocessors / blocks)
            .min(room)
            .clamp(1, MOST_SPLITS);
        let few = Attend {
            splits: splits as u32,
            ..few
        };
        self.queue
            .launch(kernels[0], [few_count, kv.len(), splits], few);
        if splits > 1 {
            self.queue
                .launch(own.merge, [few_count, kv.len(), FEW_QUERIES], few);
        }
    }
}
