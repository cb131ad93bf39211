//! A linear layer, with its weights packed.

use std::ops::Range;
use std::sync::Arc;

use ops::{Epilogue, Projection, Result};

use super::input;
use crate::simd::LANES;
use crate::weights::{Arena, PackedWeight};
use crate::workers::Workers;

pub struct CpuLinear {
    /// The name of its first part.
    pub(crate) name: Arc<str>,
    pub(crate) parts: Vec<PackedPart>,
    pub(crate) epilogue: Epilogue,
    pub(crate) gather_output: bool,
    pub(crate) max_rows: usize,
}

/// A loaded [`ops::Part`].
pub struct PackedPart {
    pub weight: PackedWeight,
    /// Padded to whole strips, or empty.
    pub bias: Vec<f32>,
    pub column: usize,
    pub first_input: usize,
    /// Whether the input that was prepared for the part before serves this one too.
    pub reuses_input: bool,
}

impl CpuLinear {
    pub(crate) fn load(
        workers: &mut Workers,
        arena: &mut Arena,
        projection: Projection,
    ) -> Result<Self> {
        let name = projection.parts[0].weight.origin.name.clone();
        let mut parts = Vec::<PackedPart>::new();
        for part in projection.parts {
            let mut weight = PackedWeight::load(workers, arena, &part.weight)?;
            weight.global_scale *= part.scale;
            let mut bias = match part.bias {
                Some(bias) => bias.values()?,
                None => Vec::new(),
            };
            for value in &mut bias {
                *value *= part.scale;
            }
            bias.resize(bias.len().next_multiple_of(LANES), 0.0);
            let reuses_input = parts.last().is_some_and(|last| {
                last.first_input == part.first_input && input::is_shared(&last.weight, &weight)
            });
            parts.push(PackedPart {
                weight,
                bias,
                column: part.column,
                first_input: part.first_input,
                reuses_input,
            });
        }
        Ok(Self {
            name,
            parts,
            epilogue: projection.epilogue,
            gather_output: projection.gather_output,
            max_rows: projection.max_rows,
        })
    }

    pub(crate) fn prepared_input_bytes(&self) -> usize {
        let row_bytes = self.parts.iter().map(PackedPart::input_row_bytes);
        self.max_rows * row_bytes.fold(0, usize::max)
    }

    /// The columns of the output that this rank computes.
    pub(crate) fn local_columns(&self) -> Range<usize> {
        self.parts[0].column..self.parts[self.parts.len() - 1].columns().end
    }

    /// Whether the two can be groups of one GEMM.
    pub(crate) fn can_group_with(&self, other: &Self) -> bool {
        let mut pairs = self.parts.iter().zip(&other.parts);
        self.parts.len() == other.parts.len() && pairs.all(|(a, b)| a.has_shape_of(b))
    }
}

impl PackedPart {
    pub fn columns(&self) -> Range<usize> {
        self.column..self.column + self.weight.layout.spec.outputs
    }

    fn input_row_bytes(&self) -> usize {
        input::row_bytes(&self.weight.layout)
    }

    fn has_shape_of(&self, other: &Self) -> bool {
        self.columns() == other.columns()
            && self.reuses_input == other.reuses_input
            && self.input_row_bytes() == other.input_row_bytes()
            && self.weight.layout.chunks == other.weight.layout.chunks
    }
}
