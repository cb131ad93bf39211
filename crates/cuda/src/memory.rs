//! Device memory: the allocator, tensors, scratch buffers, and their sizes for the memory plan.

use std::sync::Arc;

use ops::{CacheSpec, Feature, Footprint, Result, Superblock, WeightSpec, bail};

use crate::ffi::blas;
use crate::ffi::driver::{Buffer, Context};
use crate::format::Format;
use crate::layout::Layout;
use crate::params::{Address, View};
use crate::{moe, queue};

/// The maximum number of tokens in a step, which is the limit of a grid's y dimension.
pub const MAX_ROWS: usize = 65535;
/// Every tensor can hold one token's expert assignments, however small a step is.
const MIN_ROWS: usize = 64;

fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(256)
}

pub struct Region {
    pub address: Address,
    pub bytes: usize,
    _buffer: Arc<Buffer>,
}

impl Region {
    /// `None` if it does not reach that far.
    pub(crate) fn part(&self, offset: usize, bytes: usize) -> Option<Self> {
        (offset + bytes <= self.bytes).then(|| Self {
            address: self.address + offset as u64,
            bytes,
            _buffer: self._buffer.clone(),
        })
    }
}

/// Null for a vector that is absent.
pub fn address_of(vector: Option<&Region>) -> Address {
    vector.map_or(0, |vector| vector.address)
}

/// One allocation for all that the plan counts, since the driver rounds each up to 2 MiB.
struct Arena {
    buffer: Arc<Buffer>,
    next: Address,
}

pub struct Memory {
    context: Context,
    /// Without a plan, each region is a separate allocation, so that a sanitizer sees its bounds.
    arena: Option<Arena>,
    pub unused: usize,
}

impl Memory {
    pub fn new(context: Context, planned_bytes: Option<u64>) -> Result<Self> {
        // The plan counts the cache exactly, and blocks of states may end anywhere.
        let planned_bytes = planned_bytes.map(|bytes| aligned(bytes as usize));
        let mut arena = None;
        if let Some(bytes) = planned_bytes {
            let buffer = context.allocate(bytes)?;
            arena = Some(Arena {
                next: buffer.address,
                buffer: Arc::new(buffer),
            });
        }
        Ok(Self {
            context,
            arena,
            unused: planned_bytes.unwrap_or(0),
        })
    }

    pub fn allocate(&mut self, bytes: usize) -> Result<Region> {
        let Some(arena) = &mut self.arena else {
            let buffer = self.context.allocate(bytes)?;
            return Ok(Region {
                address: buffer.address,
                bytes,
                _buffer: buffer.into(),
            });
        };
        if aligned(bytes) > self.unused {
            bail!(
                "plan-mismatch",
                "loading takes more memory than was planned; please report this"
            );
        }
        let address = arena.next;
        arena.next += aligned(bytes) as u64;
        self.unused -= aligned(bytes);
        Ok(Region {
            address,
            bytes,
            _buffer: arena.buffer.clone(),
        })
    }
}

/// A tensor that only a GEMM will read holds bf16, and any other holds f32.
pub struct Tensor {
    pub(crate) region: Region,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    is_bf16: bool,
}

impl Tensor {
    pub(crate) fn new(memory: &mut Memory, rows: usize, columns: usize) -> Result<Self> {
        Ok(Self {
            region: memory.allocate(Self::bytes_for(rows, columns))?,
            rows: 0,
            columns: 0,
            is_bf16: false,
        })
    }

    fn bytes_for(rows: usize, columns: usize) -> usize {
        rows.max(MIN_ROWS) * columns.next_multiple_of(8) * 4
    }

    pub(crate) fn reshape(&mut self, rows: usize, columns: usize, is_bf16: bool) -> View {
        self.rows = rows;
        self.columns = columns;
        self.is_bf16 = is_bf16;
        assert!(
            self.view().skip_rows(rows).values <= self.region.address + self.region.bytes as u64
        );
        self.view()
    }

    pub(crate) fn view(&self) -> View {
        View {
            values: self.region.address,
            stride: self.columns.next_multiple_of(8) as u32,
            is_bf16: self.is_bf16.into(),
        }
    }
}

/// Buffers that every model needs.
pub struct Scratch {
    /// A GEMM's prepared inputs, and then their per-token scales.
    pub inputs: Region,
    /// Used by one operation at a time, in chunks that fit: for partial sums, all-gather shards and
    /// edited logits.
    pub shared: Region,
    /// The tokens that the latest step sampled, which async scheduling reads on the GPU.
    pub sampled_ids: Region,
    pub routing: Region,
    pub blas: Region,
    pub staging: Region,
}

const SAMPLED_IDS_BYTES: usize = 4 * MAX_ROWS;

impl Scratch {
    fn shared_bytes(largest_tensor: u64) -> usize {
        aligned(2 * largest_tensor as usize).clamp(4 << 20, 128 << 20)
    }

    /// All that `new` allocates, except for `inputs`.
    fn overhead_bytes(largest_tensor: u64) -> usize {
        let sizes = [
            Self::shared_bytes(largest_tensor),
            SAMPLED_IDS_BYTES,
            moe::ROUTING_BYTES,
            blas::WORKSPACE_BYTES,
            queue::STAGING_BYTES,
        ];
        sizes.into_iter().map(aligned).sum()
    }

    pub fn new(memory: &mut Memory, workspace: u64, largest_tensor: u64) -> Result<Self> {
        Ok(Self {
            shared: memory.allocate(Self::shared_bytes(largest_tensor))?,
            sampled_ids: memory.allocate(SAMPLED_IDS_BYTES)?,
            routing: memory.allocate(moe::ROUTING_BYTES)?,
            blas: memory.allocate(blas::WORKSPACE_BYTES)?,
            staging: memory.allocate(queue::STAGING_BYTES)?,
            inputs: memory.allocate(workspace as usize)?,
        })
    }
}

/// Sizes are the same on every GPU, so planning needs none.
pub struct GpuFootprint;

impl GpuFootprint {
    /// Whether a GPU keeps weights of this type in over 5% more bytes than they are stored in.
    pub fn widens(spec: &WeightSpec) -> bool {
        // So large that headers and padding do not count.
        let inputs = 256 * Superblock::INPUTS;
        let is_per_channel = spec.group == spec.inputs && spec.superblock.is_none();
        let large = WeightSpec {
            outputs: 1024,
            inputs,
            group: if is_per_channel { inputs } else { spec.group },
            ..*spec
        };
        100 * Self.weight(&large) > 105 * large.bytes()
    }
}

impl Footprint for GpuFootprint {
    fn weight(&self, spec: &WeightSpec) -> u64 {
        Layout::new(spec).bytes as u64
    }

    fn vector(&self, len: usize) -> u64 {
        aligned(4 * len) as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64 {
        aligned(Tensor::bytes_for(rows, columns)) as u64
    }

    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64 {
        aligned(rows * 2 * Format::of(spec).padded(spec.inputs)) as u64
    }

    fn overhead(&self, _cache: &CacheSpec, _vocabulary: usize, largest_tensor: u64) -> u64 {
        Scratch::overhead_bytes(largest_tensor) as u64
    }

    fn supports(&self, feature: Feature) -> bool {
        match feature {
            Feature::CausalConv1d
            | Feature::ClampedSwiglu
            | Feature::DeltaNetOptions
            | Feature::HeadGates
            | Feature::KimiDeltaAttention
            | Feature::Mamba
            | Feature::Mamba2
            | Feature::NormsAfterRope
            | Feature::QueryScale
            | Feature::RoutingOptions
            | Feature::ScaledProjections
            | Feature::ShortConv
            | Feature::SparseAttention
            | Feature::StreamMix => true,
            Feature::Alibi
            | Feature::AltUp
            | Feature::ChunkedAttention
            | Feature::ClipQkv
            | Feature::CompressedKv
            | Feature::HashRouting
            | Feature::HyperConnections
            | Feature::NarrowValues
            | Feature::NgramEmbeddings
            | Feature::PartialEmbeddings
            | Feature::RouterWeightOnInput
            | Feature::SoftplusGates
            | Feature::Xielu => false,
        }
    }

    /// The LM head's weights are read once per this many rows.
    fn logit_rows(&self) -> usize {
        128
    }
}

#[cfg(test)]
mod tests {
    use ops::{Float, Form};

    use super::*;

    fn is_at_stored_width(spec: &WeightSpec) -> bool {
        100 * GpuFootprint.weight(spec) <= 105 * spec.bytes()
    }

    #[test]
    fn only_the_grid_types_and_tq1_are_widened() {
        for superblock in Superblock::ALL {
            let spec = WeightSpec::in_superblocks(512, 768, superblock);
            let is_widened = superblock.grid().is_some() || superblock == Superblock::Tq1;
            assert_eq!(GpuFootprint::widens(&spec), is_widened, "{superblock:?}");
            assert_eq!(is_at_stored_width(&spec), !is_widened, "{superblock:?}");
            // No more than 4-bit codes, a byte for each 16, and an f16.
            assert!(!is_widened || GpuFootprint.weight(&spec) <= 512 * 3 * 146 + 256);
        }
    }

    #[test]
    fn rows_that_end_within_a_k_tile_keep_their_stored_width() {
        for bits in [2, 3, 4, 5, 6, 8] {
            let spec = WeightSpec::quantized(576, 576, Form::symmetric(bits), 32, Float::F16);
            assert!(is_at_stored_width(&spec), "{bits} bits");
            assert!(!GpuFootprint::widens(&spec));
        }
    }
}
