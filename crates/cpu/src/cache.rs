//! The paged KV cache.
//!
//! A block holds a *page* for each of its layers and heads: keys, then values, both in the weights' lines. Keys have
//! positions across the lanes and values have dimensions across them, so both products run on the weights' tiles.

use bytemuck::{cast, cast_slice_mut};
use ops::{BLOCK_TOKENS, CacheSpec, Float, Result};

use crate::Level;
use crate::layout::Codec;
use crate::memory::Mapping;
use crate::simd::{LANES, LINE};

/// The widest head that the kernels' buffers hold.
pub const MAX_HEAD_DIM: usize = 512;

pub struct Cache {
    pub(crate) spec: CacheSpec,
    pub(crate) codec: Codec,
    memory: Mapping,
}

impl Cache {
    pub(crate) fn new(spec: &CacheSpec, blocks: usize, level: Level) -> Result<Self> {
        assert!(spec.head_dim <= MAX_HEAD_DIM);
        let memory = Mapping::new(blocks * Self::block_bytes(spec))?;
        Ok(Self { spec: spec.clone(), codec: Codec::for_float(spec.float, level), memory })
    }

    pub(crate) fn block_bytes(spec: &CacheSpec) -> usize {
        spec.groups.layers_per_group * spec.heads * 2 * Self::half_page_bytes(spec)
    }

    /// The size of a page's keys, and of its values.
    #[inline]
    pub(crate) fn half_page_bytes(spec: &CacheSpec) -> usize {
        BLOCK_TOKENS * spec.head_dim.next_multiple_of(LANES) * spec.float.bytes()
    }

    /// `place` is the layer's within its group, and `head` counts from this rank's first.
    #[inline]
    pub(crate) fn page(&self, block: u32, place: usize, head: usize) -> *mut u8 {
        let index = (block as usize * self.spec.groups.layers_per_group + place) * self.spec.heads + head;
        let bytes = 2 * Self::half_page_bytes(&self.spec);
        assert!((index + 1) * bytes <= self.memory.len());
        self.memory.pointer().wrapping_add(index * bytes)
    }

    /// Writes one position's key and value, which it first divides by `scales`.
    #[inline(always)]
    pub(crate) fn write(&self, page: &mut [u8], position: usize, key: &mut [f32], value: &mut [f32], scales: [f32; 2]) {
        let (keys, values) = page.split_at_mut(page.len() / 2);
        let at = position % BLOCK_TOKENS;
        let mut bytes = [0; MAX_HEAD_DIM * 2];
        let bytes = &mut bytes[..keys.len() / BLOCK_TOKENS];
        self.encode(key, scales[0], bytes);
        self.codec.write_lane(&mut keys[at / LANES * LANES * bytes.len()..], at % LANES, bytes);
        self.encode(value, scales[1], bytes);
        match self.spec.float {
            Float::E4m3 => write_bytes_across(self.codec, values, at, bytes),
            _ => write_halves_across(values, at, bytes),
        }
    }

    #[inline(always)]
    fn encode(&self, values: &mut [f32], scale: f32, bytes: &mut [u8]) {
        // A later owner of the block multiplies stale values by zero, which must give zero.
        for value in values.iter_mut() {
            *value = if value.abs() < 1e38 { *value } else { 0.0 };
        }
        if scale != 1.0 {
            values.iter_mut().for_each(|value| *value /= scale);
        }
        self.spec.float.encode_into(values, bytes);
    }
}

/// Writes one position's values, a lane each in one line of every strip.
#[inline(always)]
fn write_bytes_across(codec: Codec, values: &mut [u8], position: usize, bytes: &[u8]) {
    for (strip, bytes) in values.chunks_exact_mut(BLOCK_TOKENS * LANES).zip(bytes.chunks_exact(LANES)) {
        let line = &mut strip[position / 4 * LINE..][..LINE];
        for lane in 0..LANES {
            line[codec.place(lane, position % 4)] = bytes[lane];
        }
    }
}

/// The same for bf16. Whole lanes are rewritten, which takes one instruction a line.
#[inline(always)]
fn write_halves_across(values: &mut [u8], position: usize, bytes: &[u8]) {
    let (shift, lines) = (position as u32 % 2 * 16, cast_slice_mut::<_, [u32; LANES]>(values));
    for (strip, bytes) in lines.chunks_exact_mut(BLOCK_TOKENS / 2).zip(bytes.as_chunks::<{ 2 * LANES }>().0) {
        let (line, halves) = (&mut strip[position / 2], cast::<_, [u16; LANES]>(*bytes));
        *line = std::array::from_fn(|lane| {
            line[lane] & 0xffff_0000u32.rotate_left(shift) | u32::from(halves[lane]) << shift
        });
    }
}
