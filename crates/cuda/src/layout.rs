//! The packed layout of a weight on the GPU: a header, row-major codes, and then the scales.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{bytes_of, cast_slice};
use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec, ZeroPoint};

use crate::params::{self, HEADER_BYTES, TILE_M, TILE_N, WeightHeader};

/// The number of weights that a thread packs and uploads at once.
const CHUNK_WEIGHTS: usize = 2 << 20;

/// Everything that the GEMM kernels are specialized for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub(crate) form: Form,
    /// The quantization group size, or zero for per-channel scales.
    pub(crate) group: usize,
    pub(crate) scale: Float,
    pub(crate) runs_on: bool,
    /// Whether every group begins at a multiple of eight inputs.
    pub(crate) is_aligned: bool,
}

impl Format {
    pub fn of(spec: &WeightSpec) -> Self {
        // f32 weights are stored as bf16, for the tensor cores.
        let form = if matches!(spec.form, Form::Dense(float) if float != Float::F16) {
            Form::Dense(Float::Bf16)
        } else {
            spec.form
        };
        let group = if spec.groups() > 1 { spec.group } else { 0 };
        let is_aligned =
            group.is_multiple_of(8) && (!spec.runs_on || spec.inputs.is_multiple_of(8));
        Self {
            form,
            group,
            scale: spec.scale,
            runs_on: spec.runs_on,
            is_aligned,
        }
    }

    /// The activation type that this crate's GEMM kernels use with it.
    pub(crate) fn input_type(self) -> u32 {
        if self.form == Form::Dense(Float::F16) {
            params::TYPE_F16
        } else {
            params::TYPE_BF16
        }
    }

    /// The activation type for a W8A8 GEMM in cuBLASLt, which needs per-channel scales.
    pub(crate) fn quantized_input_type(self) -> Option<u32> {
        if self.group != 0 {
            None
        } else if self.form == Form::Fp8 {
            Some(params::TYPE_FP8)
        } else if self.form == Form::symmetric(8) {
            Some(params::TYPE_I8)
        } else {
            None
        }
    }

    /// `inputs`, rounded up to whole K tiles.
    pub(crate) fn padded(self, inputs: usize) -> usize {
        inputs.next_multiple_of(512 / self.form.bits())
    }

    fn stages(self) -> u32 {
        if self.form.bits() == 4 { 3 } else { 4 }
    }

    pub(crate) fn tile_shared_bytes(self) -> u32 {
        self.stages() * (64 * TILE_N + 16 / self.form.bits() as u32 * 64 * TILE_M + 128)
    }

    pub(crate) fn defines(self) -> Vec<(&'static str, u32)> {
        let (form, zero) = match self.form {
            Form::Dense(_) => (params::FORM_DENSE, 0),
            Form::Affine {
                zero: ZeroPoint::Fixed(zero),
                ..
            } => (params::FORM_AFFINE, zero.into()),
            Form::Affine { .. } | Form::Binary => (params::FORM_AFFINE, params::ZERO_PER_GROUP),
            Form::Codebook => (params::FORM_CODEBOOK, 0),
            Form::Fp8 => (params::FORM_FP8, 0),
        };
        vec![
            ("FORM", form),
            ("BITS", self.form.bits() as u32),
            ("INPUT", self.input_type()),
            ("GROUP", self.group as u32),
            ("SCALE", params::dtype_of(self.scale)),
            ("ZERO", zero),
            ("OFFSET", self.form.has_offsets().into()),
            ("RUNS_ON", self.runs_on.into()),
            ("ALIGNED", self.is_aligned.into()),
            ("STAGES", self.stages()),
            ("TILE_SHARED", self.tile_shared_bytes()),
        ]
    }
}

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
        let row_bytes = format.padded(spec.inputs) * format.form.bits() / 8;
        let mut end = HEADER_BYTES as usize + spec.outputs * row_bytes;
        let mut section = |is_present: bool, bytes: usize| {
            if !is_present {
                return 0;
            }
            let start = end as u64;
            end += bytes.next_multiple_of(16);
            start
        };
        let header = WeightHeader {
            scales: section(groups > 0, groups * spec.scale.bytes()),
            offsets: section(spec.form.has_offsets(), groups * spec.scale.bytes()),
            zeros: section(spec.form.has_zeros(), groups),
            order: section(spec.permuted, 4 * spec.inputs),
            input_scale: section(spec.input_scaled, 4 * spec.inputs),
            outputs: spec.outputs as u32,
            inputs: spec.inputs as u32,
            row_bytes: row_bytes as u32,
            groups: spec.groups() as u32,
            multiplier: 1.0,
            ..WeightHeader::default()
        };
        Self {
            format,
            header,
            bytes: end.next_multiple_of(256),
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
            row_bytes,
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
                // Kernels unpack integers in pairs, one from each half of a word, and codebook
                // indices in order.
                Form::Affine { .. } | Form::Binary => {
                    pack_nibbles(codes, [0, 16, 4, 20, 8, 24, 12, 28], packed)
                }
                Form::Codebook => pack_nibbles(codes, [0, 4, 8, 12, 16, 20, 24, 28], packed),
            }
        }
        write(
            HEADER_BYTES as usize + rows.start * row_bytes as usize,
            &packed,
        )?;
        let sections = [
            (scales, spec.scale.encode_all(&weight.scales)),
            (offsets, spec.scale.encode_all(&weight.offsets)),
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
}

#[inline(always)]
fn pack_nibbles(codes: &[u8], shifts: [u32; 8], packed: &mut [u8]) {
    for (word, codes) in packed.as_chunks_mut().0.iter_mut().zip(codes.chunks(8)) {
        *word = codes
            .iter()
            .zip(shifts)
            .fold(0u32, |word, (&code, shift)| {
                word | u32::from(code & 15) << shift
            })
            .to_le_bytes();
    }
}

impl std::fmt::Display for Format {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.form {
            Form::Dense(float) => return f.write_str(float.name()),
            Form::Affine { bits, .. } => write!(f, "int{bits}"),
            Form::Binary => write!(f, "binary"),
            Form::Codebook => write!(f, "codebook"),
            Form::Fp8 => write!(f, "fp8"),
        }?;
        if self.group == 0 {
            write!(f, " by row")
        } else {
            write!(f, " by {}", self.group)
        }?;
        let extras = [
            (self.form.has_zeros(), "zeros"),
            (self.form.has_offsets(), "offsets"),
            (self.runs_on, "run-on"),
            (!self.is_aligned, "ragged"),
        ];
        for (is_present, extra) in extras {
            if is_present {
                write!(f, " {extra}")?;
            }
        }
        Ok(())
    }
}
