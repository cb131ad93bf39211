//! Tensors made of another's rows or columns, with nothing read or copied. Each view takes a
//! contiguous tensor, and gives `None` if the shape does not allow it.

use std::ops::Range;

use ops::Result;

use super::Tensor;

impl Tensor {
    /// The same `rows` out of each of `groups` equal runs.
    pub fn rows_of_groups(&self, groups: usize, rows: Range<usize>) -> Option<Self> {
        let group = exact_quotient(self.shape[0], groups)?;
        if rows.is_empty() || rows.end > group {
            return None;
        }
        let width = self.len() / self.shape[0];
        let mut view = self.viewed(&[groups, rows.len() * width], vec![group * width, 1]);
        view.offset += (rows.start * width * self.dtype.bytes()) as u64;
        view.shape[0] = groups * rows.len();
        Some(view)
    }

    pub fn row_range(&self, rows: Range<usize>) -> Option<Self> {
        self.rows_of_groups(1, rows)
    }

    /// Takes the rows as `outer` runs of `inner` heads, and makes them `inner` runs of `outer`.
    pub fn transpose_row_heads(&self, outer: usize, inner: usize) -> Option<Self> {
        let rows = exact_quotient(self.shape[0], outer.checked_mul(inner)?)?;
        let head = self.len() / self.shape[0] * rows;
        Some(self.viewed(&[inner, outer, head], vec![head, inner * head, 1]))
    }

    /// The same for a matrix's columns. A head must be a whole number of any blocks.
    pub fn transpose_column_heads(&self, outer: usize, inner: usize) -> Option<Self> {
        let [rows, width] = self.shape[..] else {
            return None;
        };
        let head = exact_quotient(width, outer.checked_mul(inner)?)?;
        Some(self.viewed(
            &[rows, inner, outer, head],
            vec![width, head, inner * head, 1],
        ))
    }

    /// Its rows and then those of `next`, which has the same type and width.
    pub fn followed_by(self, next: Self) -> Self {
        let mut joined = self.clone();
        joined.shape[0] += next.shape[0];
        joined.halves = Some(Box::new([self, next]));
        joined
    }

    /// The same for one or more views.
    pub fn concatenate(mut parts: Vec<Self>) -> Self {
        if parts.len() == 1 {
            return parts.remove(0);
        }
        let rest = parts.split_off(parts.len() / 2);
        Self::concatenate(parts).followed_by(Self::concatenate(rest))
    }

    fn viewed(&self, sizes: &[usize], strides: Vec<usize>) -> Self {
        let mut view = self.clone();
        view.shape = sizes.into();
        view = view.with_strides(strides);
        view.shape.clone_from(&self.shape);
        view
    }
}

pub fn read_halves([first, second]: &[Tensor; 2], elements: Range<usize>) -> Result<Vec<u8>> {
    let Range { start, end } = elements;
    let middle = first.len();
    let mut bytes = Vec::new();
    if start < middle {
        bytes = first.read(start..end.min(middle))?;
    }
    if end > middle {
        bytes.extend(second.read(start.saturating_sub(middle)..end - middle)?);
    }
    Ok(bytes)
}

fn exact_quotient(size: usize, parts: usize) -> Option<usize> {
    (size > 0 && size.is_multiple_of(parts)).then(|| size / parts)
}
