//! The layout of a *page*: one block's keys and values, for one layer and KV head.
//!
//! Keys have positions across the lanes and values have dimensions across them, so neither of
//! attention's products needs a horizontal sum. An int8 page has its scales between the two. An MLA
//! page has only keys, which are transposed into values as they are read.

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{BLOCK_TOKENS, Float, KvCacheDtype, MAX_HEAD_DIM};

use crate::Level;
use crate::simd::{LANES, LINE};
use crate::weights::Codec;

/// How a page holds its numbers. `AAsB` is stored as `A`, and unpacked to `B` to be multiplied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum KvCodec {
    Bf16,
    Bf16AsF32,
    Fp8AsBf16,
    Fp8AsF32,
    Int16,
    Int8AsInt16,
}

impl KvCodec {
    fn new(dtype: KvCacheDtype, level: Level) -> Self {
        match (dtype, level) {
            (KvCacheDtype::Auto | KvCacheDtype::Bf16, Level::Avx512Bf16) => Self::Bf16,
            (KvCacheDtype::Auto, Level::Reference) | (KvCacheDtype::Bf16, _) => Self::Bf16AsF32,
            // Without bf16 instructions, integers multiply twice as fast as floats.
            (KvCacheDtype::Auto, _) => Self::Int16,
            (KvCacheDtype::Fp8, Level::Avx512Bf16) => Self::Fp8AsBf16,
            (KvCacheDtype::Fp8, _) => Self::Fp8AsF32,
            (KvCacheDtype::Int8, _) => Self::Int8AsInt16,
        }
    }

    /// The weights' codec whose bytes lie in a line as this one's do.
    #[inline(always)]
    const fn arrangement(self) -> Codec {
        match self {
            Self::Bf16 | Self::Bf16AsF32 | Self::Int16 => Codec::Bf16,
            Self::Fp8AsBf16 => Codec::Fp8AsBf16,
            Self::Fp8AsF32 => Codec::Fp8AsF32,
            Self::Int8AsInt16 => Codec::F16AsF32,
        }
    }

    /// The type that is multiplied, which is also that of the queries and the softmax's weights.
    #[inline(always)]
    pub const fn operand(self) -> Codec {
        match self {
            Self::Bf16 | Self::Fp8AsBf16 => Codec::Bf16,
            Self::Bf16AsF32 | Self::Fp8AsF32 => Codec::F32,
            Self::Int16 | Self::Int8AsInt16 => Codec::Int16,
        }
    }

    #[inline(always)]
    pub const fn is_integer(self) -> bool {
        matches!(self, Self::Int16 | Self::Int8AsInt16)
    }

    /// What one number takes.
    #[inline(always)]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::Bf16AsF32 | Self::Int16 => 2,
            Self::Fp8AsBf16 | Self::Fp8AsF32 | Self::Int8AsInt16 => 1,
        }
    }

    /// What products must be multiplied by, to undo a shortcut in unpacking.
    pub const fn unpack_scale(self) -> f32 {
        self.arrangement().unpack_scale()
    }
}

#[derive(Clone, Copy)]
pub struct PageLayout {
    pub codec: KvCodec,
    /// Vectors of `f32` in a head.
    pub lines: usize,
    /// The size of a page's keys, and of its values.
    pub key_bytes: usize,
    pub values_offset: usize,
}

impl PageLayout {
    pub fn new(dtype: KvCacheDtype, level: Level, dim: usize) -> Self {
        let lines = dim.div_ceil(LANES);
        let key_bytes = BLOCK_TOKENS * lines * LANES * dtype.bytes();
        Self {
            codec: KvCodec::new(dtype, level),
            lines,
            key_bytes,
            values_offset: key_bytes + dtype.scale_bytes(),
        }
    }

    /// Room for one position's key or value.
    #[inline(always)]
    pub fn position_bytes<'a>(&self, buffer: &'a mut [u8; 2 * MAX_HEAD_DIM]) -> &'a mut [u8] {
        &mut buffer[..self.key_bytes / BLOCK_TOKENS]
    }

    /// For a page of floats. It first divides `values` by `scale`.
    #[inline(always)]
    pub fn encode(&self, values: &mut [f32], scale: f32, bytes: &mut [u8]) {
        if scale != 1.0 {
            for value in values.iter_mut() {
                *value /= scale;
            }
        }
        match self.codec.bytes() {
            1 => Float::E4m3.encode_into(values, bytes),
            _ => Float::Bf16.encode_into(values, bytes),
        }
    }

    /// Lays a page's keys out as values.
    #[inline(always)]
    pub fn transpose_keys(&self, keys: &[u8], values: &mut [u8]) {
        let mut buffer = [0; _];
        let bytes = self.position_bytes(&mut buffer);
        for slot in 0..BLOCK_TOKENS {
            self.read_key(keys, slot, bytes);
            self.write_value(values, slot, bytes);
        }
    }

    #[inline(always)]
    pub fn read_key(&self, keys: &[u8], slot: usize, bytes: &mut [u8]) {
        let strip = &keys[slot / LANES * LANES * bytes.len()..];
        self.codec
            .arrangement()
            .read_lane(strip, slot % LANES, bytes);
    }

    #[inline(always)]
    pub fn write_key(&self, keys: &mut [u8], slot: usize, bytes: &[u8]) {
        let strip = &mut keys[slot / LANES * LANES * bytes.len()..];
        self.codec
            .arrangement()
            .write_lane(strip, slot % LANES, bytes);
    }

    #[inline(always)]
    pub fn read_value(&self, values: &[u8], slot: usize, bytes: &mut [u8]) {
        let place = self.value_place(slot);
        match self.codec.bytes() {
            1 => read_8_bit_value(self.codec.arrangement(), values, place, bytes),
            _ => read_16_bit_value(values, place, bytes),
        }
    }

    #[inline(always)]
    pub fn write_value(&self, values: &mut [u8], slot: usize, bytes: &[u8]) {
        let place = self.value_place(slot);
        match self.codec.bytes() {
            1 => write_8_bit_value(self.codec.arrangement(), values, place, bytes),
            _ => write_16_bit_value(values, place, bytes),
        }
    }

    /// Integer values pair each position with the one sixteen on, so that two vectors of weights
    /// pack into one with no shuffle.
    #[inline(always)]
    fn value_place(&self, slot: usize) -> usize {
        if self.codec.is_integer() {
            slot % LANES * 2 + slot / LANES
        } else {
            slot
        }
    }
}

/// Writes one position's 8-bit values, a lane each in one line of every strip.
#[inline(always)]
fn write_8_bit_value(codec: Codec, values: &mut [u8], position: usize, bytes: &[u8]) {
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

/// The same for 16 bits. Whole lanes are rewritten, which takes one instruction a line.
#[inline(always)]
fn write_16_bit_value(values: &mut [u8], position: usize, bytes: &[u8]) {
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
fn read_8_bit_value(codec: Codec, values: &[u8], position: usize, bytes: &mut [u8]) {
    let strips = values.chunks_exact(BLOCK_TOKENS * LANES);
    for (strip, bytes) in strips.zip(bytes.chunks_exact_mut(LANES)) {
        let line = &strip[position / 4 * LINE..][..LINE];
        for lane in 0..LANES {
            bytes[lane] = line[codec.byte_offset(lane, position % 4)];
        }
    }
}

#[inline(always)]
fn read_16_bit_value(values: &[u8], position: usize, bytes: &mut [u8]) {
    let shift = position as u32 % 2 * 16;
    let strips = cast_slice::<_, [u32; LANES]>(values).chunks_exact(BLOCK_TOKENS / 2);
    for (strip, bytes) in strips.zip(bytes.as_chunks_mut::<{ 2 * LANES }>().0) {
        *bytes = cast(strip[position / 2].map(|pair| (pair >> shift) as u16));
    }
}
