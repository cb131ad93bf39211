//! RMSNorm and LayerNorm.

use std::ops::Range;

use crate::Device;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    Rms,
    /// RMSNorm that multiplies by `1 + weight`.
    GemmaRms,
    Layer,
}

pub struct Norm<D: Device> {
    pub kind: NormKind,
    pub epsilon: f32,
    pub weight: D::Vector,
    pub bias: Option<D::Vector>,
}

/// A norm over some of a row's columns.
pub struct ColumnNorm<'a, D: Device> {
    pub columns: Range<usize>,
    pub norm: &'a Norm<D>,
}
