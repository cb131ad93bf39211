//! The paged KV cache, whose blocks hold recurrent states too.
//!
//! A block holds a *page* for each of its layers and KV heads: keys, then values, both in the
//! weights' layout. Keys have positions across the lanes and values have dimensions across them, so
//! both of attention's products run on the GEMM's tiles. An MLA page has only keys, which are
//! transposed into values as they are read.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{BLOCK_TOKENS, CacheSpec, Entries, Float, MAX_HEAD_DIM, Pages, Result, Slice};

use crate::Level;
use crate::mapping::Mapping;
use crate::simd::{LANES, LINE};
use crate::weights::Codec;

pub struct CpuCache {
    pub(crate) spec: CacheSpec,
    pub(crate) codec: Codec,
    memory: Mapping,
}

impl CpuCache {
    pub(crate) fn new(spec: &CacheSpec, blocks: usize, level: Level) -> Result<Self> {
        let memory = Mapping::new(blocks * spec.block_bytes)?;
        Ok(Self {
            spec: spec.clone(),
            codec: Codec::for_float(spec.float, level),
            memory,
        })
    }

    pub(crate) fn block(&self, block: u32) -> &[u8] {
        let len = self.spec.block_bytes;
        &self.memory.bytes()[block as usize * len..][..len]
    }

    pub(crate) fn block_mut(&mut self, block: u32) -> &mut [u8] {
        let len = self.spec.block_bytes;
        &mut self.memory.bytes_mut()[block as usize * len..][..len]
    }

    #[inline]
    fn address(&self, block: u32, offset: usize, bytes: usize) -> *mut u8 {
        let start = block as usize * self.spec.block_bytes + offset;
        assert!(offset + bytes <= self.spec.block_bytes && start + bytes <= self.memory.len());
        self.memory.pointer().wrapping_add(start)
    }

    /// `head` counts from this rank's first.
    #[inline]
    pub(crate) fn page(&self, block: u32, pages: &Pages, head: usize) -> *mut u8 {
        self.address(
            block,
            pages.offset + head * pages.page_bytes,
            pages.page_bytes,
        )
    }

    /// One head's part of a recurrent state. `head` counts from this rank's first.
    #[inline]
    pub(crate) fn cell(&self, state: &[u32], layer: usize, head: usize) -> *mut u8 {
        let cells = self.spec.cells(layer);
        let index = cells.first + head;
        self.address(
            state[index / cells.per_block],
            cells.offset + index % cells.per_block * cells.stride,
            cells.stride,
        )
    }

    /// Where one of a sequence's entries begins.
    #[inline]
    pub(crate) fn entry(&self, entries: &Entries, slice: &Slice, index: usize) -> *mut u8 {
        let (block, offset) = entries.locate(index);
        self.address(
            slice.block_tables[entries.group][block],
            offset,
            entries.spec.entry_bytes(),
        )
    }

    /// Writes one position's key, which it first divides by `scale`.
    #[inline(always)]
    pub(crate) fn write_key(&self, keys: &mut [u8], position: usize, key: &mut [f32], scale: f32) {
        let mut bytes = [0; MAX_HEAD_DIM * 2];
        let bytes = &mut bytes[..keys.len() / BLOCK_TOKENS];
        self.encode(key, scale, bytes);
        self.write_key_bytes(keys, position % BLOCK_TOKENS, bytes);
    }

    /// Likewise for its value.
    #[inline(always)]
    pub(crate) fn write_value(
        &self,
        values: &mut [u8],
        position: usize,
        value: &mut [f32],
        scale: f32,
    ) {
        let mut bytes = [0; MAX_HEAD_DIM * 2];
        let bytes = &mut bytes[..values.len() / BLOCK_TOKENS];
        self.encode(value, scale, bytes);
        self.write_value_bytes(values, position % BLOCK_TOKENS, bytes);
    }

    /// Lays a page's keys out as values.
    #[inline(always)]
    pub(crate) fn transpose_keys(&self, keys: &[u8], values: &mut [u8]) {
        let mut bytes = [0; MAX_HEAD_DIM * 2];
        let bytes = &mut bytes[..keys.len() / BLOCK_TOKENS];
        for slot in 0..BLOCK_TOKENS {
            self.read_key_bytes(keys, slot, bytes);
            self.write_value_bytes(values, slot, bytes);
        }
    }

    #[inline(always)]
    pub(crate) fn read_key_bytes(&self, keys: &[u8], slot: usize, bytes: &mut [u8]) {
        let strip = &keys[slot / LANES * LANES * bytes.len()..];
        self.codec.read_lane(strip, slot % LANES, bytes);
    }

    #[inline(always)]
    pub(crate) fn write_key_bytes(&self, keys: &mut [u8], slot: usize, bytes: &[u8]) {
        let strip = &mut keys[slot / LANES * LANES * bytes.len()..];
        self.codec.write_lane(strip, slot % LANES, bytes);
    }

    #[inline(always)]
    pub(crate) fn read_value_bytes(&self, values: &[u8], slot: usize, bytes: &mut [u8]) {
        match self.spec.float {
            Float::E4m3 => read_fp8_value(self.codec, values, slot, bytes),
            _ => read_bf16_value(values, slot, bytes),
        }
    }

    #[inline(always)]
    pub(crate) fn write_value_bytes(&self, values: &mut [u8], slot: usize, bytes: &[u8]) {
        match self.spec.float {
            Float::E4m3 => write_fp8_value(self.codec, values, slot, bytes),
            _ => write_bf16_value(values, slot, bytes),
        }
    }

    #[inline(always)]
    fn encode(&self, values: &mut [f32], scale: f32, bytes: &mut [u8]) {
        if scale != 1.0 {
            for value in values.iter_mut() {
                *value /= scale;
            }
        }
        self.spec.float.encode_into(values, bytes);
    }
}

/// Writes one position's FP8 values, a lane each in one line of every strip.
#[inline(always)]
fn write_fp8_value(codec: Codec, values: &mut [u8], position: usize, bytes: &[u8]) {
    for (strip, bytes) in values
        .chunks_exact_mut(BLOCK_TOKENS * LANES)
        .zip(bytes.chunks_exact(LANES))
    {
        let line = &mut strip[position / 4 * LINE..][..LINE];
        for lane in 0..LANES {
            line[codec.byte_offset(lane, position % 4)] = bytes[lane];
        }
    }
}

/// The same for bf16. Whole lanes are rewritten, which takes one instruction a line.
#[inline(always)]
fn write_bf16_value(values: &mut [u8], position: usize, bytes: &[u8]) {
    let shift = position as u32 % 2 * 16;
    let lines = cast_slice_mut::<_, [u32; LANES]>(values);
    for (strip, bytes) in lines
        .chunks_exact_mut(BLOCK_TOKENS / 2)
        .zip(bytes.as_chunks::<{ 2 * LANES }>().0)
    {
        let line = &mut strip[position / 2];
        let halves = cast::<_, [u16; LANES]>(*bytes);
        *line = std::array::from_fn(|lane| {
            line[lane] & 0xffff_0000u32.rotate_left(shift) | u32::from(halves[lane]) << shift
        });
    }
}

#[inline(always)]
fn read_fp8_value(codec: Codec, values: &[u8], position: usize, bytes: &mut [u8]) {
    let strips = values.chunks_exact(BLOCK_TOKENS * LANES);
    for (strip, bytes) in strips.zip(bytes.chunks_exact_mut(LANES)) {
        let line = &strip[position / 4 * LINE..][..LINE];
        for lane in 0..LANES {
            bytes[lane] = line[codec.byte_offset(lane, position % 4)];
        }
    }
}

#[inline(always)]
fn read_bf16_value(values: &[u8], position: usize, bytes: &mut [u8]) {
    let shift = position as u32 % 2 * 16;
    let strips = cast_slice::<_, [u32; LANES]>(values).chunks_exact(BLOCK_TOKENS / 2);
    for (strip, bytes) in strips.zip(bytes.as_chunks_mut::<{ 2 * LANES }>().0) {
        *bytes = cast(strip[position / 2].map(|pair| (pair >> shift) as u16));
    }
}
