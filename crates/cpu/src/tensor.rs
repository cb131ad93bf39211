//! Activations: rows of `f32` in a mapping of their own.

use ops::Result;

use crate::disjoint::Disjoint;
use crate::mapping::Mapping;
use crate::simd::LANES;

/// A tensor that the tasks of one parallel loop write to, each in its own places.
pub struct SharedRows<'a> {
    values: Disjoint<'a, f32>,
    pub stride: usize,
}

impl SharedRows<'_> {
    /// # Safety
    ///
    /// No two slices that are alive together may overlap.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn slice(&self, row: usize, column: usize, len: usize) -> &mut [f32] {
        // SAFETY: the caller's promise.
        unsafe { self.values.slice(row * self.stride + column, len) }
    }
}

pub struct CpuTensor {
    memory: Mapping,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
}

impl CpuTensor {
    /// Rows start on cache lines, an odd number apart, so that a column does not crowd into one
    /// cache set.
    fn stride_for(columns: usize) -> usize {
        (columns.div_ceil(LANES) | 1) * LANES
    }

    pub(crate) fn bytes_for(rows: usize, columns: usize) -> usize {
        rows * Self::stride_for(columns) * size_of::<f32>()
    }

    pub(crate) fn new(max_rows: usize, max_columns: usize) -> Result<Self> {
        Ok(Self {
            memory: Mapping::new(Self::bytes_for(max_rows, max_columns))?,
            rows: 0,
            columns: 0,
        })
    }

    pub(crate) fn reshape(&mut self, rows: usize, columns: usize) {
        assert!(
            Self::bytes_for(rows, columns) <= self.memory.len(),
            "a tensor is smaller than its use"
        );
        self.rows = rows;
        self.columns = columns;
    }

    /// How many rows of this width it can hold.
    pub(crate) fn row_capacity(&self, columns: usize) -> usize {
        self.memory.len() / Self::bytes_for(1, columns)
    }

    pub(crate) fn stride(&self) -> usize {
        Self::stride_for(self.columns)
    }

    pub(crate) fn shared_rows(&mut self) -> SharedRows<'_> {
        SharedRows {
            stride: self.stride(),
            values: Disjoint::new(bytemuck::cast_slice_mut(self.memory.bytes_mut())),
        }
    }

    /// Sets the shape and the values, row after row.
    pub fn fill(&mut self, columns: usize, values: &[f32]) {
        self.reshape(values.len() / columns, columns);
        for (row, values) in values.chunks(columns).enumerate() {
            self.row_mut(row).copy_from_slice(values);
        }
    }

    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        &bytemuck::cast_slice(self.memory.bytes())[row * self.stride()..][..self.columns]
    }

    #[inline]
    pub(crate) fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let start = row * self.stride();
        &mut bytemuck::cast_slice_mut(self.memory.bytes_mut())[start..][..self.columns]
    }
}
