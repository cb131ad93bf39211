//! LoRA (Hu et al., arXiv:2106.09685). Each row of a batch may have its own adapter, or none.

use checkpoint::LowRank;
use ops::{
    Addend, Backend, Device, Epilogue, Float, LinearInput, Part, Projection, Result, Stored,
};

pub struct LinearWithLora<D: Device> {
    pub base: D::Linear,
    /// One for each of the model's adapters, of which some may leave this layer alone.
    adapters: Vec<Option<LoraWeights<D>>>,
    width: usize,
    /// A gate has an addend for each of its two halves.
    addend_width: usize,
}

/// One adapter's matrices for all parts of a projection, stacked.
struct LoraWeights<D: Device> {
    lora_a: D::Linear,
    lora_b: D::Linear,
    rank: usize,
}

/// The buffers that all layers' adapters share.
pub struct LoraWorkspace<D: Device> {
    /// One adapter's rows of the input, and then of its product.
    rows: D::Tensor,
    shrunk: D::Tensor,
    addends: D::Tensor,
}

/// The widths that the workspace needs.
#[derive(Clone, Copy, Default)]
pub struct LoraWidths {
    columns: usize,
    rank: usize,
}

impl<D: Device> LoraWorkspace<D> {
    /// Gives nothing if no layer has an adapter.
    pub fn new(device: &mut D, rows: usize, widths: LoraWidths) -> Result<Option<Self>> {
        if widths.rank == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            rows: device.alloc_local_tensor(rows, widths.columns)?,
            shrunk: device.alloc_local_tensor(rows, widths.rank)?,
            addends: device.alloc_local_tensor(rows, widths.columns)?,
        }))
    }
}

impl<D: Device> LinearWithLora<D> {
    /// `adapters` has each adapter's matrices for each part, with only the part's rows of `lora_B`.
    pub fn load(
        device: &mut D,
        projection: Projection,
        width: usize,
        adapters: Vec<Vec<Option<LowRank>>>,
        widths: &mut LoraWidths,
    ) -> Result<Self> {
        let is_gate = matches!(projection.epilogue, Epilogue::Gate(_));
        let part_offset = if is_gate { width } else { 0 };
        let addend_width = width + part_offset;
        let mut loaded = Vec::new();
        for matrices in adapters {
            let weights = LoraWeights::load(device, &projection, part_offset, matrices)?;
            let inputs = projection.parts[0].weight.spec.inputs;
            widths.columns = widths.columns.max(addend_width).max(inputs);
            widths.rank = widths
                .rank
                .max(weights.as_ref().map_or(0, |weights| weights.rank));
            loaded.push(weights);
        }
        Ok(Self {
            base: device.load_linear(projection)?,
            adapters: loaded,
            width,
            addend_width,
        })
    }
}

impl<D: Device> LoraWeights<D> {
    fn load(
        device: &mut D,
        base: &Projection,
        part_offset: usize,
        matrices: Vec<Option<LowRank>>,
    ) -> Result<Option<Self>> {
        let rank: usize = matrices
            .iter()
            .flatten()
            .map(|pair| pair.down.spec.outputs)
            .sum();
        if rank == 0 {
            return Ok(None);
        }
        let part = |weight, column, scale| Part {
            weight,
            bias: None,
            column,
            first_input: 0,
            scale,
        };
        let mut a_parts = Vec::new();
        let mut b_parts = Vec::new();
        let mut first_rank = 0;
        for (index, (base_part, pair)) in base.parts.iter().zip(matrices).enumerate() {
            let outputs = base_part.weight.spec.outputs;
            let lora_b = pad_columns(
                pair.as_ref().map(|pair| pair.up.clone()),
                outputs,
                first_rank,
                rank,
            );
            b_parts.push(part(
                lora_b,
                base_part.column + index * part_offset,
                base_part.scale,
            ));
            if let Some(LowRank { down, .. }) = pair {
                let next_rank = first_rank + down.spec.outputs;
                a_parts.push(part(down, first_rank, 1.0));
                first_rank = next_rank;
            }
        }
        let mut load = |parts| {
            device.load_linear(Projection {
                parts,
                epilogue: Epilogue::Plain,
                gather_output: false,
                max_rows: base.max_rows,
            })
        };
        Ok(Some(Self {
            lora_a: load(a_parts)?,
            lora_b: load(b_parts)?,
            rank,
        }))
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

impl<B: Backend> LinearWithLora<B> {
    /// `row_adapters` has each row's adapter, or is empty if no row has one.
    pub fn forward(
        &self,
        backend: &mut B,
        LinearInput { x, norm }: LinearInput<B>,
        row_adapters: &[Option<usize>],
        workspace: Option<&mut LoraWorkspace<B>>,
        out: &mut B::Tensor,
    ) {
        let Some(LoraWorkspace {
            rows,
            shrunk,
            addends,
        }) = workspace
        else {
            return backend.linear(x, norm, &self.base, self.width, out);
        };
        let mut addend_rows = vec![None; row_adapters.len()];
        let mut num_addends = 0;
        for (adapter, weights) in self.adapters.iter().enumerate() {
            let Some(weights) = weights else {
                continue;
            };
            let uses_adapter = |&row: &u32| row_adapters[row as usize] == Some(adapter);
            let adapted: Vec<u32> = (0..row_adapters.len() as u32)
                .filter(uses_adapter)
                .collect();
            if adapted.is_empty() {
                continue;
            }
            backend.select_rows(x, &adapted, rows);
            backend.linear(rows, norm, &weights.lora_a, weights.rank, shrunk);
            backend.linear(shrunk, None, &weights.lora_b, self.addend_width, rows);
            let mut moves = Vec::new();
            for (product_row, row) in (0..).zip(adapted) {
                moves.push((product_row, num_addends));
                addend_rows[row as usize] = Some(num_addends);
                num_addends += 1;
            }
            backend.scatter_rows(rows, &moves, addends);
        }
        if num_addends == 0 {
            return backend.linear(x, norm, &self.base, self.width, out);
        }
        let addend = Addend {
            values: &*addends,
            rows: &addend_rows,
        };
        backend.linear_with_addend(x, norm, &self.base, addend, self.width, out);
    }
}
