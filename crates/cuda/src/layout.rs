//! The packed layout of a weight on the GPU: a header, row-major codes, and then the scales.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{bytes_of, cast_slice};
use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec};

use crate::format::Format;
use crate::params::{HEADER_BYTES, WeightHeader};

/// The number of weights that a thread packs and uploads at once.
const CHUNK_WEIGHTS: usize = 2 << 20;
/// The size of a piece of a row that the kernels copy at once.
const PIECE_BYTES: usize = 16;

pub struct Layout {
    pub format: Format,
    /// Lacks the fields that depend on the data, which `pack` fills in.
    pub header: WeightHeader,
    pub bytes: usize,
}

impl Layout {
    pub fn new(spec: &WeightSpec) -> Self {
        let format = Format::of(spec);
        let groups = spec.outputs * spec.groups();
        let [low_bytes, high_bytes] = plane_bytes(format, spec.inputs);
        let row_bytes = low_bytes + high_bytes;
        let mut end = HEADER_BYTES as usize + spec.outputs * row_bytes;
        // Kernels read whole K tiles, which may reach past the last row.
        let read_end = if format.form.bits() < 8 {
            end + 3 * PIECE_BYTES
        } else {
            end
        };
        let floats = 1 + usize::from(spec.form.has_offsets());
        let (scales, integer_bytes) = match format.integer_bits() {
            Some(bits) => (
                spec.outputs * spec.superblocks() * floats,
                groups * floats * bits / 8,
            ),
            None => (groups, 0),
        };
        let mut section = |is_present: bool, bytes: usize| {
            if !is_present {
                return 0;
            }
            let start = end as u64;
            end += bytes.next_multiple_of(16);
            start
        };
        let header = WeightHeader {
            scales: section(groups > 0, scales * spec.scale.bytes()),
            offsets: section(
                spec.form.has_offsets() && format.integer_bits().is_none(),
                groups * spec.scale.bytes(),
            ),
            integers: section(integer_bytes > 0, integer_bytes),
            zeros: section(spec.form.has_zeros(), groups),
            order: section(spec.permuted, 4 * spec.inputs),
            input_scale: section(spec.input_scaled, 4 * spec.inputs),
            outputs: spec.outputs as u32,
            inputs: spec.inputs as u32,
            row_bytes: row_bytes as u32,
            high_plane: low_bytes as u32,
            groups: spec.groups() as u32,
            multiplier: 1.0,
            ..WeightHeader::default()
        };
        Self {
            format,
            header,
            bytes: end.max(read_end).next_multiple_of(256),
        }
    }

    /// Calls `write` with each chunk's offset and bytes, from up to `threads` threads. Returns the
    /// data that all rows share.
    pub fn pack(
        &self,
        stored: &Stored,
        threads: usize,
        write: &(dyn Fn(usize, &[u8]) -> Result<()> + Sync),
    ) -> Result<Arc<Common>> {
        let WeightSpec {
            outputs, inputs, ..
        } = stored.spec;
        let rows = (CHUNK_WEIGHTS / inputs).max(1);
        let next = AtomicUsize::new(0);
        let first = Mutex::new((0, Arc::default()));
        let work = || loop {
            let start = next.fetch_add(rows, Ordering::Relaxed);
            if start >= outputs {
                return Ok(());
            }
            let weight = stored.read(start..outputs.min(start + rows))?;
            self.pack_rows(&weight, start..outputs.min(start + rows), write)?;
            if start == 0
                && let Ok(mut first) = first.lock()
            {
                *first = (weight.lead as u32, weight.common);
            }
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads.min(outputs.div_ceil(rows)))
                .map(|_| scope.spawn(work))
                .collect();
            let mut result: Result<()> = work();
            for other in others {
                let joined = other
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
                result = result.and(joined);
            }
            result
        })?;
        let (lead, common): (u32, Arc<Common>) = first.into_inner().unwrap_or_default();
        let mut header = WeightHeader {
            lead,
            levels: common.levels,
            ..self.header
        };
        let order = common.order.as_deref().map(cast_slice);
        let scales = common.input_scale.as_deref().map(cast_slice);
        for (offset, values) in [
            (&mut header.order, order),
            (&mut header.input_scale, scales),
        ] {
            match values.filter(|_| *offset > 0) {
                Some(bytes) => write(*offset as usize, bytes)?,
                None => *offset = 0,
            }
        }
        write(0, bytes_of(&header))?;
        Ok(common)
    }

    fn pack_rows(
        &self,
        weight: &Weight,
        rows: Range<usize>,
        write: &dyn Fn(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let spec = &weight.spec;
        let WeightHeader {
            scales,
            offsets,
            zeros,
            integers,
            row_bytes,
            high_plane,
            ..
        } = self.header;
        let mut packed = vec![0; rows.len() * row_bytes as usize];
        for (row, packed) in packed.chunks_mut(row_bytes as usize).enumerate() {
            let codes = weight.row_codes(row);
            match spec.form {
                Form::Dense(float) if spec.form != self.format.form => {
                    Float::Bf16.encode_into(&float.decode_all(codes), packed)
                }
                Form::Dense(_) | Form::Fp8 => packed[..codes.len()].copy_from_slice(codes),
                // Signed, as cuBLASLt reads them.
                Form::Affine { bits: 8, .. } => {
                    for (byte, code) in packed.iter_mut().zip(codes) {
                        *byte = code ^ 0x80;
                    }
                }
                Form::Affine { .. } | Form::Binary => {
                    let [low_bits, high_bits] = self.format.plane_bits();
                    let (low, high) = packed.split_at_mut(high_plane as usize);
                    pack_plane(codes, 0, low_bits, low);
                    pack_plane(codes, low_bits, high_bits, high);
                }
                // Kernels look up codebook indices in order.
                Form::Codebook => pack_words::<8>(codes, 0, |input| 4 * input, packed),
            }
        }
        write(
            HEADER_BYTES as usize + rows.start * row_bytes as usize,
            &packed,
        )?;
        let (scale_values, integer_bytes) = self.scale_levels(weight);
        let sections = [
            (scales, spec.scale.encode_all(&scale_values)),
            (offsets, spec.scale.encode_all(&weight.offsets)),
            (integers, integer_bytes),
            (zeros, weight.zeros.clone()),
        ];
        for (offset, bytes) in sections {
            if offset > 0 {
                let bytes_per_row = bytes.len() / rows.len();
                write(offset as usize + bytes_per_row * rows.start, &bytes)?;
            }
        }
        Ok(())
    }

    /// The values of the `scales` section, and the bytes of the `integers` section.
    fn scale_levels(&self, weight: &Weight) -> (Vec<f32>, Vec<u8>) {
        if self.format.superblock.is_none() {
            return (weight.scales.clone(), Vec::new());
        }
        let floats = interleave(&weight.super_scales, &weight.super_offsets);
        let integers = interleave(&weight.scales, &weight.offsets);
        let byte = |integer: f32| integer as i8 as u8;
        let bytes = match self.format.integer_bits() {
            None => Vec::new(),
            Some(4) => integers
                .chunks(2)
                .map(|pair| byte(pair[0]) | byte(pair[1]) << 4)
                .collect(),
            Some(_) => integers.into_iter().map(byte).collect(),
        };
        (floats, bytes)
    }
}

/// The size of a row's low plane, and of its high plane.
fn plane_bytes(format: Format, inputs: usize) -> [usize; 2] {
    // cuBLASLt may read wider codes, as rows of whole K tiles. Narrow ones have K tiles so long
    // that padding would add a tenth to a small model.
    let inputs = if format.form.bits() < 8 {
        inputs
    } else {
        format.padded(inputs)
    };
    format
        .plane_bits()
        .map(|bits| (inputs * bits).div_ceil(8).next_multiple_of(PIECE_BYTES))
}

/// Each scale with its offset after it, if there are offsets.
fn interleave(scales: &[f32], offsets: &[f32]) -> Vec<f32> {
    if offsets.is_empty() {
        return scales.to_vec();
    }
    let pairs = scales.iter().zip(offsets);
    pairs
        .flat_map(|(&scale, &offset)| [scale, offset])
        .collect()
}

/// Packs `bits` of each code, from `first_bit` on. Kernels unpack integers in pairs, one from each
/// half of a word.
fn pack_plane(codes: &[u8], first_bit: usize, bits: usize, plane: &mut [u8]) {
    let shift = |input: usize| bits * (input / 2) + 16 * (input % 2);
    match bits {
        0 => {}
        1 => pack_words::<32>(codes, first_bit, shift, plane),
        2 => pack_words::<16>(codes, first_bit, shift, plane),
        _ => pack_words::<8>(codes, first_bit, shift, plane),
    }
}

/// Fills each word with `CODES` codes, whose places `shift` gives.
#[inline(always)]
fn pack_words<const CODES: usize>(
    codes: &[u8],
    first_bit: usize,
    shift: impl Fn(usize) -> usize,
    packed: &mut [u8],
) {
    let mask = (1 << (32 / CODES)) - 1;
    let shifts: [usize; CODES] = std::array::from_fn(shift);
    for (word, codes) in packed.as_chunks_mut().0.iter_mut().zip(codes.chunks(CODES)) {
        *word = codes
            .iter()
            .zip(shifts)
            .fold(0u32, |word, (&code, shift)| {
                word | (u32::from(code) >> first_bit & mask) << shift
            })
            .to_le_bytes();
    }
}
