use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use ops::{Float, Result, bail};

use crate::file::File;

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
    pub offset: u64,
}

impl Tensor {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of a run of elements, counted row after row.
    pub fn read(&self, elements: Range<usize>) -> Result<Vec<u8>> {
        assert!(elements.end <= self.len());
        let width = self.dtype.bytes();
        self.file.read(self.offset + (elements.start * width) as u64, elements.len() * width)
    }

    pub fn rows(&self, rows: &Range<usize>, width: usize) -> Result<Vec<u8>> {
        self.read(rows.start * width..rows.end * width)
    }

    pub fn all(&self) -> Result<Vec<u8>> {
        self.read(0..self.len())
    }

    pub fn float(&self) -> Result<Float> {
        match self.dtype {
            Dtype::Float(float) => Ok(float),
            other => bail!("bad-tensor", "{self} must hold floats, not {other}; export the model again"),
        }
    }

    /// Values that must all be finite.
    pub fn floats(&self, elements: Range<usize>) -> Result<Vec<f32>> {
        let values = self.float()?.decode_all(&self.read(elements)?);
        if let Some(value) = values.iter().find(|value| !value.is_finite()) {
            bail!(
                "not-finite",
                "{self} holds {value}, so the model's answers would be noise; download or quantize it again"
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
