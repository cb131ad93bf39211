//! The paged KV cache, with the kernels that are compiled for its layers' shapes.

use ops::{AttentionSpec, CacheSpec, KvCacheDtype, Result, StateSpec};

use crate::Cuda;
use crate::attention::{DECODE_QUERIES, prefill_queries};
use crate::kernels::{self, Kernel, LoadedProgram, Program};
use crate::memory::Region;
use crate::params::{Address, INDEX_THREADS, MAX_FLASH_HEAD_DIM, ROW_THREADS};
use crate::recurrent::RecurrentKernel;

pub struct Cache {
    pub(crate) spec: CacheSpec,
    pub(crate) region: Region,
    attention_kernels: Vec<(AttentionSpec, AttentionKernels)>,
    recurrent_kernels: Vec<(StateSpec, Kernel)>,
    /// For each width of an entry.
    indexer_kernels: Vec<(usize, IndexerKernels)>,
}

#[derive(Clone, Copy)]
pub struct AttentionKernels {
    pub rope_and_cache_kv: Kernel,
    pub merge_states: Kernel,
    pub simple: Kernel,
    /// `None` for heads above `MAX_FLASH_HEAD_DIM`.
    pub flash: Option<FlashKernels>,
}

#[derive(Clone, Copy)]
pub struct FlashKernels {
    pub decode: Kernel,
    pub prefill: Kernel,
    pub sparse: Kernel,
}

#[derive(Clone, Copy)]
pub struct IndexerKernels {
    pub keep_in_window: Kernel,
    pub compress: Kernel,
    pub lightning_scores: Kernel,
    pub block_max_scores: Kernel,
    pub select_blocks: Kernel,
}

fn find<K: PartialEq, V: Copy>(loaded: &[(K, V)], key: &K) -> Option<V> {
    let found = loaded.iter().find(|(known, _)| known == key);
    found.map(|&(_, kernels)| kernels)
}

/// Loads once for each distinct key.
fn load_each<K: PartialEq + Copy, V: Copy>(
    keys: impl Iterator<Item = K>,
    mut load: impl FnMut(K) -> Result<V>,
) -> Result<Vec<(K, V)>> {
    let mut loaded = Vec::new();
    for key in keys {
        if find(&loaded, &key).is_none() {
            loaded.push((key, load(key)?));
        }
    }
    Ok(loaded)
}

const LOADED: &str = "each layer's kernels are loaded with the cache";

impl Cache {
    pub(crate) fn block_address(&self, block: u32) -> Address {
        let offset = block as usize * self.spec.block_bytes;
        assert!(offset < self.region.bytes);
        self.region.address + offset as u64
    }

    pub(crate) fn attention_kernels(&self, layer: usize) -> AttentionKernels {
        find(&self.attention_kernels, &self.spec.pages(layer).spec).expect(LOADED)
    }

    pub(crate) fn recurrent_kernel(&self, layer: usize) -> Kernel {
        find(&self.recurrent_kernels, &self.spec.cells(layer).spec).expect(LOADED)
    }

    pub(crate) fn indexer_kernels(&self, layer: usize) -> IndexerKernels {
        find(&self.indexer_kernels, &self.spec.entries(layer).spec.width).expect(LOADED)
    }
}

/// The queries and two pages. FP8 pages are half the size, and need one more page in bf16.
fn flash_shared_bytes(queries: usize, dim: usize, cache: KvCacheDtype) -> u32 {
    let padded_dim = dim.next_multiple_of(16);
    let pitch = 2 * padded_dim + 16;
    let page_bytes = if cache == KvCacheDtype::Fp8 {
        128 * padded_dim + 64 * pitch
    } else {
        128 * pitch
    };
    (queries * pitch + page_bytes) as u32
}

impl Cuda {
    pub(crate) fn new_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        // The self-test compares with the CPU, whose `Auto` may be integers.
        let dtype = match spec.dtype {
            KvCacheDtype::Auto => KvCacheDtype::Bf16,
            dtype => dtype,
        };
        // The other entries are the rows that wait to be pooled.
        let index_keys = spec
            .entry_specs()
            .filter(|entries| entries.window.is_none());
        Ok(Cache {
            attention_kernels: load_each(spec.attention_specs(), |attention| {
                self.load_attention_kernels(attention, dtype)
            })?,
            recurrent_kernels: load_each(spec.state_specs(), |state| {
                let RecurrentKernel {
                    program,
                    name,
                    threads,
                } = RecurrentKernel::of(state);
                self.load_mixer(program)?.kernel(name, threads, 0)
            })?,
            indexer_kernels: load_each(index_keys.map(|entries| entries.width), |dim| {
                self.load_indexer_kernels(dim)
            })?,
            spec: spec.clone(),
            region: self.memory.allocate(blocks * spec.block_bytes)?,
        })
    }

    /// Loads the program of a layer of the cache, and lists it for the self-test.
    fn load_mixer(&mut self, program: Program) -> Result<LoadedProgram> {
        if !self.mixer_programs.contains(&program) {
            self.mixer_programs.push(program);
        }
        kernels::load(self.gpu, program, self.settings.kernel_cache.as_deref())
    }

    fn load_indexer_kernels(&mut self, dim: usize) -> Result<IndexerKernels> {
        let module = self.load_mixer(Program::Indexer { dim })?;
        Ok(IndexerKernels {
            keep_in_window: module.kernel("keep_in_window", INDEX_THREADS, 0)?,
            compress: module.kernel("compress", INDEX_THREADS, 0)?,
            lightning_scores: module.kernel("lightning_scores", INDEX_THREADS, 0)?,
            block_max_scores: module.kernel("block_max_scores", INDEX_THREADS, 0)?,
            select_blocks: module.kernel("select_blocks", ROW_THREADS, 0)?,
        })
    }

    fn load_attention_kernels(
        &mut self,
        spec: AttentionSpec,
        cache: KvCacheDtype,
    ) -> Result<AttentionKernels> {
        let dim = spec.heads.dim;
        let module = self.load_mixer(Program::Attention {
            dim,
            cache,
            is_mla: spec.is_mla,
        })?;
        let mut kernels = AttentionKernels {
            rope_and_cache_kv: module.kernel("rope_and_cache_kv", 128, 0)?,
            merge_states: module.kernel("merge_attention_states", 128, 0)?,
            simple: module.kernel("attention_simple", 32, 0)?,
            flash: None,
        };
        if dim <= MAX_FLASH_HEAD_DIM as usize {
            let decode_bytes = flash_shared_bytes(DECODE_QUERIES, dim, cache);
            let prefill_bytes = flash_shared_bytes(prefill_queries(dim), dim, cache);
            kernels.flash = Some(FlashKernels {
                decode: module.kernel("attention_decode", 32, decode_bytes)?,
                prefill: module.kernel("attention_prefill", 128, prefill_bytes)?,
                sparse: module.kernel("attention_sparse", 32, decode_bytes)?,
            });
        }
        Ok(kernels)
    }
}
