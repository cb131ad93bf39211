//! A tensor in a weight file, whose elements are read on demand.

mod views;

use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use ops::{Float, Result, bail};

use crate::file::File;
use crate::formats::misshapen;

const SAMPLED_ELEMENTS: usize = 1 << 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dtype {
    Float(Float),
    I8,
    U8,
    I16,
    I32,
    I64,
    /// A type that no format reads. Such a tensor may still lie unused in a file.
    Other(&'static str),
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Float(float) => float.bytes(),
            Self::I8 | Self::U8 | Self::Other(_) => 1,
            Self::I16 => 2,
            Self::I32 => 4,
            Self::I64 => 8,
        }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(float) => f.write_str(float.name()),
            Self::Other(name) => f.write_str(name),
            integer => f.write_str(&format!("{integer:?}").to_lowercase()),
        }
    }
}

/// Where a tensor is. Its container has checked that it lies within the file.
#[derive(Clone)]
pub struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub file: Arc<File>,
    /// [`Self::floats`] undoes it.
    pub stored_as: StoredAs,
    /// Column `k` of a quantized matrix multiplies input `input_order[k]`.
    pub input_order: Option<Arc<[u32]>>,
    offset: u64,
    /// Present if the tensor is two views, one after the other.
    halves: Option<Box<[Self; 2]>>,
    /// Present if the tensor is not contiguous.
    strided: Option<Box<[Dimension]>>,
    /// All elements in row-major order, for reads that cannot take a few rows alone. Each clone
    /// fills and frees its own.
    contiguous: OnceLock<Box<Result<Vec<u8>>>>,
    pub used: Mark,
}

/// What a container has done to every value.
#[derive(Clone, Copy)]
pub enum StoredAs {
    Plain,
    /// Gemma's and Qwen3.5's norms in GGUF, and some in MLX.
    PlusOne,
    /// Mamba's `A_log` in GGUF.
    NegatedExp,
    /// Ling 3's `A_log` in GGUF.
    Exp,
}

/// Whether a model has asked for a tensor. A clone starts unmarked.
#[derive(Default)]
pub struct Mark(AtomicBool);

impl Mark {
    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl Clone for Mark {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[derive(Clone, Copy)]
struct Dimension {
    size: usize,
    /// In elements.
    stride: usize,
}

impl Tensor {
    pub fn new(
        name: String,
        dtype: Dtype,
        shape: Vec<usize>,
        file: Arc<File>,
        offset: u64,
    ) -> Self {
        Self {
            name,
            dtype,
            shape,
            file,
            stored_as: StoredAs::Plain,
            input_order: None,
            offset,
            halves: None,
            strided: None,
            contiguous: OnceLock::new(),
            used: Mark::default(),
        }
    }

    pub fn with_strides(mut self, strides: Vec<usize>) -> Self {
        let dimensions: Vec<_> = self
            .shape
            .iter()
            .zip(strides)
            .map(|(&size, stride)| Dimension { size, stride })
            .filter(|dimension| dimension.size != 1)
            .collect();
        let is_strided = self.len() > 0 && !is_row_major(&dimensions);
        self.strided = is_strided.then(|| dimensions.into());
        self
    }

    /// Reorders the rows of a q or k projection from RoPE on neighbouring dimensions to the NeoX
    /// order, in which a pair is half a head apart.
    pub fn deinterleave_rope(mut self, head_dim: usize) -> Self {
        let shape = self.shape.clone();
        let rows = shape.first().copied().unwrap_or(0);
        if rows == 0 || !head_dim.is_multiple_of(2) || !rows.is_multiple_of(head_dim) {
            // Loading will report the shape.
            return self;
        }
        let width = self.len() / rows;
        self.shape = vec![rows / head_dim, 2, head_dim / 2, width];
        self = self.with_strides(vec![head_dim * width, width, 2 * width, 1]);
        self.shape = shape;
        self
    }

    pub fn is_strided(&self) -> bool {
        self.strided.is_some() || self.halves.is_some()
    }

    /// Splits a contiguous tensor along its first dimension.
    pub fn unstack(&self) -> Vec<Self> {
        let bytes = (self.len() / self.shape[0] * self.dtype.bytes()) as u64;
        let nth = |index| Self {
            shape: self.shape[1..].into(),
            offset: self.offset + index * bytes,
            ..self.clone()
        };
        (0..self.shape[0] as u64).map(nth).collect()
    }

    /// Checks the shape, and then adopts it. Dimensions of 1 are ignored, and stacked matrices
    /// match one matrix of all their rows.
    pub fn with_shape(mut self, shape: &[usize]) -> Result<Self> {
        let width = |shape: &[usize]| shape.iter().copied().rfind(|&size| size != 1);
        if self.len() != shape.iter().product::<usize>() || width(&self.shape) != width(shape) {
            return Err(misshapen(&self, shape));
        }
        shape.clone_into(&mut self.shape);
        Ok(self)
    }

    pub fn len(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |len, &size| len.saturating_mul(size))
    }

    /// The bytes of a range of elements, in row-major order.
    pub fn read(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        assert!(elements.end <= self.len());
        if let Some(halves) = &self.halves {
            return views::read_halves(halves, elements);
        }
        let bytes = elements.start * self.dtype.bytes()..elements.end * self.dtype.bytes();
        match self.strided {
            Some(_) => Ok(self.contiguous()?[bytes].to_vec()),
            None => self
                .file
                .read(self.offset + bytes.start as u64, bytes.len()),
        }
    }

    /// Its first stored bytes, as a fingerprint that is cheap to read in any layout.
    pub fn sample(&self) -> Result<Vec<u8>> {
        let len = self.len().min(SAMPLED_ELEMENTS) * self.dtype.bytes();
        self.file.read(
            self.offset,
            len.min(self.file.len.saturating_sub(self.offset) as usize),
        )
    }

    pub fn rows(&self, rows: &Range<usize>, width: usize) -> Result<Vec<u8>> {
        self.read(rows.start * width..rows.end * width)
    }

    fn contiguous(&self) -> Result<&[u8]> {
        let read = || match &self.strided {
            Some(dimensions) => self.gather_strided(dimensions),
            None => self.read(0..self.len()),
        };
        self.contiguous
            .get_or_init(|| Box::new(read()))
            .as_deref()
            .map_err(Clone::clone)
    }

    fn gather_strided(&self, dimensions: &[Dimension]) -> Result<Vec<u8>> {
        let element_size = self.dtype.bytes();
        let last_element: usize = dimensions
            .iter()
            .map(|dimension| (dimension.size - 1) * dimension.stride)
            .sum();
        let stored = self
            .file
            .read(self.offset, (last_element + 1) * element_size)?;
        if let [rows, columns] = dimensions
            && element_size == 1
            && rows.stride == 1
            && columns.stride == rows.size
        {
            return Ok(transpose::<1>(
                &stored,
                columns.size,
                rows.size,
                0..rows.size,
            ));
        }
        // How many consecutive elements can be copied at once.
        let run = match dimensions.last() {
            Some(&Dimension { size, stride: 1 }) => size,
            _ => 1,
        };
        let mut bytes = Vec::with_capacity(self.len() * element_size);
        for index in (0..self.len()).step_by(run) {
            let mut rest = index;
            let mut start = 0;
            for Dimension { size, stride } in dimensions.iter().rev() {
                start += rest % size * stride;
                rest /= size;
            }
            bytes.extend(&stored[start * element_size..][..run * element_size]);
        }
        Ok(bytes)
    }

    /// Columns of a matrix of two- or four-byte elements, one after another.
    pub fn columns(&self, columns: Range<usize>) -> Result<Vec<u8>> {
        let transpose = if self.dtype.bytes() == 2 {
            transpose::<2>
        } else {
            transpose::<4>
        };
        Ok(transpose(
            self.contiguous()?,
            self.shape[0],
            self.shape[1],
            columns,
        ))
    }

    pub fn word_column(&self, column: usize) -> Result<Vec<u32>> {
        Ok(self
            .columns(column..column + 1)?
            .as_chunks()
            .0
            .iter()
            .map(|&word| u32::from_le_bytes(word))
            .collect())
    }

    /// Reads whole numbers, which may be stored as floats.
    pub fn integers(&self, elements: Range<usize>) -> Result<Vec<i64>> {
        if !matches!(self.dtype, Dtype::Float(_) | Dtype::Other(_)) {
            let value = |bytes: &[u8]| {
                let is_negative = self.dtype != Dtype::U8 && bytes[bytes.len() - 1] >= 0x80;
                let sign = if is_negative { -1 } else { 0 };
                bytes
                    .iter()
                    .rev()
                    .fold(sign, |value, &byte| value << 8 | i64::from(byte))
            };
            return Ok(self
                .read(elements)?
                .chunks_exact(self.dtype.bytes())
                .map(value)
                .collect());
        }
        let values = self.floats(elements)?;
        if values.iter().any(|value| value.fract() != 0.0) {
            bail!(
                "bad-tensor",
                "{self} must hold whole numbers; quantize the model again"
            );
        }
        Ok(values.into_iter().map(|value| value as i64).collect())
    }

    pub fn float(&self) -> Result<Float> {
        match self.dtype {
            Dtype::Float(float) => Ok(float),
            other => bail!(
                "bad-tensor",
                "{self} must hold floats, not {other}; export the model again"
            ),
        }
    }

    /// Fails unless all values are finite.
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let mut values = self.float()?.decode_all(&self.read(elements)?);
        for value in &mut values {
            *value = match self.stored_as {
                StoredAs::Plain => *value,
                StoredAs::PlusOne => *value - 1.0,
                StoredAs::NegatedExp => (-*value).ln(),
                StoredAs::Exp => value.ln(),
            };
        }
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            bail!(
                "not-finite",
                "{self} holds {value}, so the model's answers would be noise; download or \
                 quantize it again"
            );
        }
        Ok(values)
    }
}

fn is_row_major(dimensions: &[Dimension]) -> bool {
    let mut expected_stride = 1;
    for dimension in dimensions.iter().rev() {
        if dimension.stride != expected_stride {
            return false;
        }
        expected_stride *= dimension.size;
    }
    true
}

/// Transposes some columns of a matrix of `N`-byte elements.
fn transpose<const N: usize>(
    bytes: &[u8],
    height: usize,
    width: usize,
    columns: Range<usize>,
) -> Vec<u8> {
    let mut transposed = vec![[0; N]; columns.len() * height];
    let (elements, _) = bytes.as_chunks::<N>();
    for (row, elements) in elements.chunks_exact(width).enumerate() {
        for (column, element) in elements[columns.clone()].iter().enumerate() {
            transposed[column * height + row] = *element;
        }
    }
    transposed.into_flattened()
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.name, self.file.name)
    }
}
