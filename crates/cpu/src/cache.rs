//! The paged KV cache.
//!
//! A block holds a *page* for each of its layers and heads: keys, then values, both in the weights' lines. Keys have
//! positions across the lanes and values have dimensions across them, so both products run on the weights' tiles.

use ops::{BLOCK_TOKENS, CacheSpec, Float, Result};

use crate::Level;
use crate::layout::Codec;
use crate::memory::Mapping;
use crate::simd::{LANES, LINE};

/// The widest head that the kernels' buffers hold.
pub const MAX_HEAD_DIM: usize = 512;

pub struct Cache {
    pub spec: CacheSpec,
    pub codec: Codec,
    memory: Mapping,
}

impl Cache {
    pub fn new(spec: &CacheSpec, blocks: usize, level: Level) -> Result<Self> {
        assert!(spec.head_dim <= MAX_HEAD_DIM);
        let memory = Mapping::new(blocks * Self::block_bytes(spec))?;
        Ok(Self { spec: spec.clone(), codec: Codec::for_float(spec.float, level), memory })
    }

    pub fn block_bytes(spec: &CacheSpec) -> usize {
        spec.groups.layers_per_group * spec.heads * 2 * Self::half_page_bytes(spec)
    }

    /// The size of a page's keys, and of its values.
    #[inline]
    pub fn half_page_bytes(spec: &CacheSpec) -> usize {
        BLOCK_TOKENS * spec.head_dim.next_multiple_of(LANES) * spec.float.bytes()
    }

    /// `place` is the layer's within its group, and `head` counts from this rank's first.
    #[inline]
    pub fn page(&self, block: u32, place: usize, head: usize) -> *mut u8 {
        let index = (block as usize * self.spec.groups.layers_per_group + place) * self.spec.heads + head;
        let bytes = 2 * Self::half_page_bytes(&self.spec);
        assert!((index + 1) * bytes <= self.memory.len());
        self.memory.pointer().wrapping_add(index * bytes)
    }

    /// Writes one position's key and value, which it first divides by `scales`.
    #[inline(always)]
    pub fn write(&self, page: &mut [u8], position: usize, key: &mut [f32], value: &mut [f32], scales: [f32; 2]) {
        let (keys, values) = page.split_at_mut(page.len() / 2);
        let at = position % BLOCK_TOKENS;
        let mut bytes = [0; MAX_HEAD_DIM * 2];
        let bytes = &mut bytes[..keys.len() / BLOCK_TOKENS];
        self.encode(key, scales[0], bytes);
        self.codec.write_lane(&mut keys[at / LANES * LANES * bytes.len()..], at % LANES, bytes);
        self.encode(value, scales[1], bytes);
        match self.spec.float {
            Float::E4m3 => write_across(self.codec, 1, values, at, bytes),
            _ => write_across(Codec::Bf16, 2, values, at, bytes),
        }
    }

    #[inline(always)]
    fn encode(&self, values: &mut [f32], scale: f32, bytes: &mut [u8]) {
        // A later owner of the block multiplies stale values by zero, which must give zero.
        for value in values.iter_mut() {
            *value = if value.abs() < 1e38 { *value / scale } else { 0.0 };
        }
        self.spec.float.encode_into(values, bytes);
    }
}

/// Writes one position's values, of `width` bytes each, a lane each in one line of every strip.
#[inline(always)]
fn write_across(codec: Codec, width: usize, values: &mut [u8], position: usize, bytes: &[u8]) {
    let (line, first_byte) = (position * width / 4, position * width % 4);
    for (strip, bytes) in values.chunks_exact_mut(BLOCK_TOKENS * LANES * width).zip(bytes.chunks_exact(LANES * width)) {
        let line = &mut strip[line * LINE..][..LINE];
        for lane in 0..LANES {
            line[codec.place(lane, first_byte)..][..width].copy_from_slice(&bytes[lane * width..][..width]);
        }
    }
}
