use std::fmt;
use std::ops::Range;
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
    /// What its container has added to every value, and [`Self::floats`] takes off again.
    pub stored_excess: f32,
    offset: u64,
    /// The size and stride of each dimension, if the elements do not lie row after row.
    scattered: Option<Vec<(usize, usize)>>,
    /// Kept by the clone that reads it, when a few rows cannot be read alone, and freed with that
    /// clone.
    whole: OnceLock<Result<Vec<u8>>>,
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
            stored_excess: 0.0,
            offset,
            scattered: None,
            whole: OnceLock::new(),
        }
    }

    pub fn with_strides(mut self, strides: Vec<usize>) -> Self {
        let axes: Vec<_> = self
            .shape
            .iter()
            .copied()
            .zip(strides)
            .filter(|&(size, _)| size != 1)
            .collect();
        let packed = axes.iter().rev().try_fold(1, |step, &(size, stride)| {
            (stride == step).then_some(step * size)
        });
        self.scattered = (packed.is_none() && self.len() > 0).then_some(axes);
        self
    }

    pub fn is_scattered(&self) -> bool {
        self.scattered.is_some()
    }

    /// The matrices of a stack whose elements lie row after row.
    pub fn unstack(&self) -> Vec<Self> {
        let bytes = (self.len() / self.shape[0] * self.dtype.bytes()) as u64;
        let nth = |index| Self {
            shape: self.shape[1..].into(),
            offset: self.offset + index * bytes,
            ..self.clone()
        };
        (0..self.shape[0] as u64).map(nth).collect()
    }

    /// Holds the tensor to a shape. Dimensions of one do not count, and a stack of matrices counts
    /// as their rows.
    pub fn with_shape(mut self, shape: &[usize]) -> Result<Self> {
        let width = |shape: &[usize]| shape.iter().copied().rfind(|&size| size != 1);
        if self.len() != shape.iter().product::<usize>() || width(&self.shape) != width(shape) {
            return Err(misshapen(&self, shape));
        }
        self.shape = shape.into();
        Ok(self)
    }

    pub fn len(&self) -> usize {
        self.shape
            .iter()
            .fold(1, |len, &size| len.saturating_mul(size))
    }

    /// The bytes of a run of elements, counted row after row.
    pub fn read(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        assert!(elements.end <= self.len());
        let bytes = elements.start * self.dtype.bytes()..elements.end * self.dtype.bytes();
        match self.scattered {
            Some(_) => Ok(self.whole()?[bytes].to_vec()),
            None => self
                .file
                .read(self.offset + bytes.start as u64, bytes.len()),
        }
    }

    /// Its first bytes as they are stored, which tell it from another's and are little to read in
    /// any layout.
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

    fn whole(&self) -> Result<&[u8]> {
        let width = self.dtype.bytes();
        let read = || {
            let Some(axes) = &self.scattered else {
                return self.read(0..self.len());
            };
            let reach = 1 + axes
                .iter()
                .map(|(size, stride)| (size - 1) * stride)
                .sum::<usize>();
            let stored = self.file.read(self.offset, reach * width)?;
            let mut bytes = Vec::with_capacity(self.len() * width);
            let run = axes
                .last()
                .filter(|(_, stride)| *stride == 1)
                .map_or(1, |(size, _)| *size);
            for index in (0..self.len()).step_by(run) {
                let step = |(rest, at): (usize, usize), (size, stride): &(usize, usize)| {
                    (rest / size, at + rest % size * stride)
                };
                bytes.extend(
                    &stored[axes.iter().rev().fold((index, 0), step).1 * width..][..run * width],
                );
            }
            Ok(bytes)
        };
        self.whole
            .get_or_init(read)
            .as_deref()
            .map_err(Clone::clone)
    }

    /// Columns of a matrix of two- or four-byte elements, one after another.
    pub fn columns(&self, columns: Range<usize>) -> Result<Vec<u8>> {
        fn transpose<const N: usize>(
            bytes: &[u8],
            [height, width]: [usize; 2],
            columns: Range<usize>,
        ) -> Vec<u8> {
            let mut taken = vec![[0; N]; columns.len() * height];
            for (row, elements) in bytes.as_chunks::<N>().0.chunks_exact(width).enumerate() {
                elements[columns.clone()]
                    .iter()
                    .enumerate()
                    .for_each(|(at, element)| taken[at * height + row] = *element);
            }
            taken.into_flattened()
        }
        let transpose = if self.dtype.bytes() == 2 {
            transpose::<2>
        } else {
            transpose::<4>
        };
        Ok(transpose(
            self.whole()?,
            [self.shape[0], self.shape[1]],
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

    /// Whole numbers, under any type.
    pub fn integers(&self, elements: Range<usize>) -> Result<Vec<i64>> {
        if !matches!(self.dtype, Dtype::Float(_) | Dtype::Other(_)) {
            let value = |bytes: &[u8]| {
                let sign = -i64::from(self.dtype != Dtype::U8 && bytes[bytes.len() - 1] >= 0x80);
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

    /// Values that must all be finite.
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let mut values = self.float()?.decode_all(&self.read(elements)?);
        values
            .iter_mut()
            .for_each(|value| *value -= self.stored_excess);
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

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in {}", self.name, self.file.name)
    }
}
