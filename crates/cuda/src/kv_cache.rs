//! The paged KV cache, with the kernels that are compiled for its layers' shapes.

use ops::{AttentionSpec, CacheSpec, Float, GatedDeltaHeads, Result, StateSpec};

use crate::Cuda;
use crate::attention::{DECODE_QUERIES, prefill_queries};
use crate::kernels::{self, Kernel, LoadedProgram, Program};
use crate::memory::Region;
use crate::params::MAX_FLASH_HEAD_DIM;

pub struct Cache {
    pub(crate) spec: CacheSpec,
    pub(crate) region: Region,
    attention_kernels: Vec<(AttentionSpec, AttentionKernels)>,
    gated_delta_kernels: Vec<(GatedDeltaHeads, Kernel)>,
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
}

impl Cache {
    pub(crate) fn attention_kernels(&self, layer: usize) -> AttentionKernels {
        let spec = self.spec.pages(layer).spec;
        let found = self
            .attention_kernels
            .iter()
            .find(|(known, _)| *known == spec);
        let (_, kernels) = found.expect("each attention spec has its kernels");
        *kernels
    }

    pub(crate) fn gated_delta_kernel(&self, heads: GatedDeltaHeads) -> Kernel {
        let found = self
            .gated_delta_kernels
            .iter()
            .find(|(known, _)| *known == heads);
        let (_, kernel) = found.expect("each state spec has its kernel");
        *kernel
    }
}

/// The queries and two pages. FP8 pages are half the size, and need one more page in bf16.
fn flash_shared_bytes(queries: usize, dim: usize, cache: Float) -> u32 {
    let padded_dim = dim.next_multiple_of(16);
    let pitch = 2 * padded_dim + 16;
    let page_bytes = if cache == Float::E4m3 {
        128 * padded_dim + 64 * pitch
    } else {
        128 * pitch
    };
    (queries * pitch + page_bytes) as u32
}

impl Cuda {
    pub(crate) fn new_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Cache> {
        let mut attention_kernels = Vec::new();
        for attention in spec.attention_specs() {
            if attention_kernels
                .iter()
                .all(|(known, _)| *known != attention)
            {
                let kernels = self.load_attention_kernels(attention, spec.float)?;
                attention_kernels.push((attention, kernels));
            }
        }
        let mut gated_delta_kernels = Vec::new();
        for state in spec.state_specs() {
            if let StateSpec::GatedDeltaNet(heads) = state
                && gated_delta_kernels.iter().all(|(known, _)| *known != heads)
            {
                let module = self.load_mixer(Program::GatedDeltaNet {
                    key_dim: heads.key_dim,
                    value_dim: heads.value_dim,
                    conv_kernel_size: heads.conv_kernel_size,
                })?;
                let threads = 4 * heads.value_dim.next_multiple_of(16) as u32;
                gated_delta_kernels.push((heads, module.kernel("gated_delta_net", threads, 0)?));
            }
        }
        Ok(Cache {
            spec: spec.clone(),
            region: self.memory.allocate(blocks * spec.block_bytes)?,
            attention_kernels,
            gated_delta_kernels,
        })
    }

    /// Loads an attention or recurrent program, and lists it for the self-test.
    fn load_mixer(&mut self, program: Program) -> Result<LoadedProgram> {
        if !self.mixer_programs.contains(&program) {
            self.mixer_programs.push(program);
        }
        kernels::load(self.gpu, program, self.settings.kernel_cache.as_deref())
    }

    fn load_attention_kernels(
        &mut self,
        spec: AttentionSpec,
        cache: Float,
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
            });
        }
        Ok(kernels)
    }
}
