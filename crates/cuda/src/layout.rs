//! How a weight lies in a GPU's memory: a header, plain rows of codes, and then each row's scales.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use bytemuck::{bytes_of, cast_slice};
use ops::{Common, Float, Form, Result, Stored, Weight, WeightSpec, Zero};

use crate::jobs::{self, HEADER_BYTES, Matrix, TILE_LINES, TILE_TOKENS};

/// Weights that one thread packs and sends at once.
const PIECE_WEIGHTS: usize = 2 << 20;

/// All that a product's kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub(crate) form: Form,
    /// Zero with one scale a row.
    pub(crate) group: usize,
    pub(crate) scale: Float,
    pub(crate) runs_on: bool,
    /// Whether every group begins at a multiple of eight inputs.
    pub(crate) is_aligned: bool,
}

impl Format {
    pub fn of(spec: &WeightSpec) -> Self {
        // Tensor cores take no wider.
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

    /// The type of the activations that our own kernels multiply it by.
    pub(crate) fn input_type(self) -> u32 {
        if self.form == Form::Dense(Float::F16) {
            jobs::TYPE_F16
        } else {
            jobs::TYPE_BF16
        }
    }

    /// The 8-bit type that cuBLASLt can take its codes as.
    pub(crate) fn narrow_type(self) -> Option<u32> {
        let kind = if self.form == Form::Fp8 {
            Some(jobs::TYPE_FP8)
        } else {
            (self.form == Form::symmetric(8)).then_some(jobs::TYPE_I8)
        };
        kind.filter(|_| self.group == 0)
    }

    /// Inputs, up to a whole number of slabs.
    pub(crate) fn padded(self, inputs: usize) -> usize {
        inputs.next_multiple_of(512 / self.form.bits())
    }

    fn stages(self) -> u32 {
        if self.form.bits() == 4 { 3 } else { 4 }
    }

    pub(crate) fn tile_shared_bytes(self) -> u32 {
        self.stages() * (64 * TILE_LINES + 16 / self.form.bits() as u32 * 64 * TILE_TOKENS + 128)
    }

    pub(crate) fn settings(self) -> Vec<(&'static str, u32)> {
        let (form, zero) = match self.form {
            Form::Dense(_) => (jobs::FORM_DENSE, 0),
            Form::Affine {
                zero: Zero::Fixed(zero),
                ..
            } => (jobs::FORM_AFFINE, zero.into()),
            Form::Affine { .. } => (jobs::FORM_AFFINE, jobs::ZERO_PER_GROUP),
            Form::Codebook => (jobs::FORM_CODEBOOK, 0),
            Form::Fp8 => (jobs::FORM_FP8, 0),
        };
        vec![
            ("FORM", form),
            ("BITS", self.form.bits() as u32),
            ("INPUT", self.input_type()),
            ("GROUP", self.group as u32),
            ("SCALE", jobs::type_of(self.scale)),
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
    /// Without what only the data can say.
    pub header: Matrix,
    pub bytes: usize,
}

impl Layout {
    pub fn new(spec: &WeightSpec) -> Self {
        let format = Format::of(spec);
        let groups = spec.outputs * spec.groups();
        let row_bytes = format.padded(spec.inputs) * format.form.bits() / 8;
        let mut end = HEADER_BYTES as usize + spec.outputs * row_bytes;
        let mut section = |is_there: bool, bytes: usize| {
            let start = end as u64;
            end += usize::from(is_there) * bytes.next_multiple_of(16);
            if is_there { start } else { 0 }
        };
        let header = Matrix {
            scales: section(groups > 0, groups * spec.scale.bytes()),
            offsets: section(spec.form.has_offsets(), groups * spec.scale.bytes()),
            zeros: section(spec.form.has_zeros(), groups),
            order: section(spec.permuted, 4 * spec.inputs),
            input_scale: section(spec.input_scaled, 4 * spec.inputs),
            outputs: spec.outputs as u32,
            inputs: spec.inputs as u32,
            row_bytes: row_bytes as u32,
            groups: spec.groups() as u32,
            ..Matrix::default()
        };
        Self {
            format,
            header,
            bytes: end.next_multiple_of(256),
        }
    }

    /// Calls `write` with each piece and its offset, from up to `threads` threads. Returns what all
    /// rows have in common.
    pub fn pack(
        &self,
        stored: &Stored,
        threads: usize,
        write: &(dyn Fn(usize, &[u8]) -> Result<()> + Sync),
    ) -> Result<Arc<Common>> {
        let WeightSpec {
            outputs, inputs, ..
        } = stored.spec;
        let rows = (PIECE_WEIGHTS / inputs).max(1);
        let next = AtomicUsize::new(0);
        let first = Mutex::new((0, Arc::default()));
        let work = || loop {
            let start = next.fetch_add(rows, Ordering::Relaxed);
            if start >= outputs {
                return Ok(());
            }
            let weight = stored.read(start..outputs.min(start + rows))?;
            self.pack_rows(&weight, start..outputs.min(start + rows), write)?;
            if let (0, Ok(mut first)) = (start, first.lock()) {
                *first = (weight.lead as u32, weight.common);
            }
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads.min(outputs.div_ceil(rows)))
                .map(|_| scope.spawn(work))
                .collect();
            others.into_iter().fold(work(), |all: Result<()>, other| {
                all.and(
                    other
                        .join()
                        .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
                )
            })
        })?;
        let (lead, common): (u32, Arc<Common>) = first.into_inner().unwrap_or_default();
        let mut header = Matrix {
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
        write(0, bytes_of(&header)).map(|()| common)
    }

    fn pack_rows(
        &self,
        weight: &Weight,
        rows: Range<usize>,
        write: &dyn Fn(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let spec = &weight.spec;
        let Matrix {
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
                Form::Affine { bits: 8, .. } => packed
                    .iter_mut()
                    .zip(codes)
                    .for_each(|(byte, code)| *byte = code ^ 0x80),
                // Integers are unpacked a pair at a time from the two halves of a word, and a
                // codebook's in their order.
                Form::Affine { .. } => pack_nibbles(codes, [0, 16, 4, 20, 8, 24, 12, 28], packed),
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
        let mut sections = sections.iter().filter(|(offset, _)| *offset > 0);
        sections.try_for_each(|(offset, bytes)| {
            write(
                *offset as usize + bytes.len() / rows.len() * rows.start,
                bytes,
            )
        })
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
        extras
            .iter()
            .filter(|(has, _)| *has)
            .try_for_each(|(_, extra)| write!(f, " {extra}"))
    }
}
