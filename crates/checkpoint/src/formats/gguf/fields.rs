//! Reads the fields that blocks are made of.

use ops::Float;

pub fn read_u16(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

pub fn read_u32(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

pub fn read_f16(bytes: &[u8]) -> f32 {
    Float::F16.decode(read_u16(bytes).into())
}

/// `N` fields of `BITS` bits. Each `RUN` bytes give the lowest field of each, then the next lowest,
/// and so on.
#[inline(always)]
pub fn fields<const N: usize, const BITS: usize, const RUN: usize>(bytes: &[u8]) -> [u8; N] {
    let mut fields = [0; N];
    let per_byte = 8 / BITS;
    for (index, out) in fields.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
        let run = &bytes[index / per_byte * RUN..][..RUN];
        for (field, byte) in out.iter_mut().zip(run) {
            *field = byte >> (index % per_byte * BITS) & ((1 << BITS) - 1);
        }
    }
    fields
}

/// Puts each of `high` above the `low_bits` of one of `low`.
#[inline(always)]
pub fn join<const N: usize>(high: [u8; N], mut low: [u8; N], low_bits: usize) -> [u8; N] {
    for (low, high) in low.iter_mut().zip(high) {
        *low |= high << low_bits;
    }
    low
}
