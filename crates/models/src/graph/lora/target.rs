//! How an adapter's matrices map onto one rank's shard of a projection.

use checkpoint::{Adapter, LowRank};
use ops::{Epilogue, Float, Origin, Part, Projection, Result, Stored};

use crate::graph::Finder;

/// A module that can take an adapter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LoraModule {
    /// Its path within the base model.
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
}

/// Gives an adapter's matrices for a whole module, if it has any.
pub type FindLora<'a> = dyn Fn(&LoraModule) -> Result<Option<LowRank>> + 'a;

/// What adapters need to know of a projection. It holds no weight.
pub struct LoraTarget {
    parts: Vec<TargetPart>,
    pub(super) addend_width: usize,
    max_rows: usize,
}

struct TargetPart {
    module: LoraModule,
    /// Which of the module's rows it has, and how many.
    origin: Origin,
    outputs: usize,
    /// In the addend.
    column: usize,
    scale: f32,
}

impl LoraModule {
    pub fn find_in(&self, adapter: &Adapter, family: &str) -> Result<Option<LowRank>> {
        adapter.find(family, &self.name, self.outputs, self.inputs)
    }
}

impl LoraTarget {
    /// `stored_outputs` has the number of rows in the module of each part.
    pub fn new(base: &Projection, width: usize, stored_outputs: &[usize], finder: &Finder) -> Self {
        let is_gate = matches!(base.epilogue, Epilogue::Gate(_));
        let part_offset = if is_gate { width } else { 0 };
        let mut parts = Vec::new();
        for (index, part) in base.parts.iter().enumerate() {
            let Stored { origin, spec, .. } = &part.weight;
            parts.push(TargetPart {
                module: LoraModule {
                    name: finder.without_prefix(&origin.name).into(),
                    outputs: stored_outputs[index],
                    inputs: spec.inputs,
                },
                origin: origin.clone(),
                outputs: spec.outputs,
                column: part.column + index * part_offset,
                scale: part.scale,
            });
        }
        Self {
            parts,
            addend_width: width + part_offset,
            max_rows: base.max_rows,
        }
    }

    /// One for each part.
    pub(super) fn modules(&self) -> impl Iterator<Item = &LoraModule> {
        self.parts.iter().map(|part| &part.module)
    }

    /// The wider of its input and its addend.
    pub(super) fn columns(&self) -> usize {
        let inputs = self.modules().map(|module| module.inputs);
        inputs.fold(self.addend_width, usize::max)
    }

    /// An adapter's `lora_A` and `lora_B` for all parts, stacked. Gives nothing if it has none.
    pub(super) fn projections(&self, find: &FindLora) -> Result<Option<[Projection; 2]>> {
        let matrices: Vec<_> = self.modules().map(find).collect::<Result<_>>()?;
        let ranks = matrices.iter().flatten().map(|pair| pair.down.spec.outputs);
        let rank: usize = ranks.sum();
        if rank == 0 {
            return Ok(None);
        }
        let mut a_parts = Vec::new();
        let mut b_parts = Vec::new();
        let mut first_rank = 0;
        for (target, pair) in self.parts.iter().zip(matrices) {
            let up = pair.as_ref().map(|pair| target.own_rows(&pair.up));
            let lora_b = pad_columns(up, target.outputs, first_rank, rank);
            b_parts.push(part(lora_b, target.column, target.scale));
            if let Some(LowRank { down, .. }) = pair {
                let next_rank = first_rank + down.spec.outputs;
                a_parts.push(part(down, first_rank, 1.0));
                first_rank = next_rank;
            }
        }
        Ok(Some(
            [a_parts, b_parts].map(|parts| plain_projection(parts, self.max_rows)),
        ))
    }
}

impl TargetPart {
    fn own_rows(&self, matrix: &Stored) -> Stored {
        let rows = self.origin.first_row..self.origin.first_row + self.outputs;
        match &self.origin.gathered {
            Some(gathered) => matrix.gather(gathered.iter().copied()).rows(rows),
            None => matrix.rows(rows),
        }
    }
}

pub(super) fn part(weight: Stored, column: usize, scale: f32) -> Part {
    Part {
        weight,
        bias: None,
        column,
        first_input: 0,
        scale,
    }
}

pub(super) fn plain_projection(parts: Vec<Part>, max_rows: usize) -> Projection {
    Projection {
        parts,
        epilogue: Epilogue::Plain,
        gather_output: false,
        max_rows,
    }
}

/// A matrix of `width` columns that holds `matrix` from `first_column` on, and zeros elsewhere.
fn pad_columns(
    matrix: Option<Stored>,
    outputs: usize,
    first_column: usize,
    width: usize,
) -> Stored {
    Stored::dense([outputs, width], Float::F32, move |rows| {
        let mut padded = vec![0.0; rows.len() * width];
        if let Some(matrix) = &matrix {
            let values = matrix.rows(rows).values()?;
            for (padded, row) in padded
                .chunks_mut(width)
                .zip(values.chunks(matrix.spec.inputs))
            {
                padded[first_column..][..row.len()].copy_from_slice(row);
            }
        }
        Ok(padded)
    })
}
