//! Dense matrix multiplication, on the GEMM kernels that run projections.

use std::sync::Arc;

use cpu::{Arena, Cpu, CpuFootprint, CpuSettings, Level};
use ops::{Backend, Device, Epilogue, Float, Footprint, Part, Projection, Result, Stored};

use super::STEP;

pub struct Matmul {
    footprint: CpuFootprint,
    /// Reused between calls, since fresh memory is slow to touch.
    buffers: Option<MatmulBuffers>,
}

struct MatmulBuffers {
    backend: Cpu,
    capacity: Capacity,
    input: <Cpu as Device>::Tensor,
    output: <Cpu as Device>::Tensor,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Capacity {
    weight_bytes: usize,
    inputs: usize,
    outputs: usize,
}

impl Matmul {
    pub(super) fn new(level: Level, threads: usize) -> Self {
        Self {
            footprint: CpuFootprint {
                level,
                threads,
                ranks: 1,
            },
            buffers: None,
        }
    }

    /// Adds the product of row `i` of `left` and row `j` of `right` to `sums[i * stride + j]`. Rows
    /// have `depth` values, and are multiplied with at least the precision of `float`.
    pub fn add(
        &mut self,
        sums: &mut [f32],
        stride: usize,
        left: &[f32],
        right: Arc<Vec<f32>>,
        depth: usize,
        float: Float,
    ) -> Result<()> {
        if left.is_empty() || right.is_empty() {
            return Ok(());
        }
        let columns = right.len() / depth;
        let weight = Stored::dense([columns, depth], float, move |rows| {
            Ok(right[rows.start * depth..rows.end * depth].into())
        });
        let needed = Capacity {
            weight_bytes: self.footprint.weight(&weight.spec) as usize,
            inputs: depth,
            outputs: columns,
        };
        let MatmulBuffers {
            backend,
            input,
            output,
            ..
        } = self.buffers(needed)?;
        backend.forget_weights();
        let parts = vec![Part {
            weight,
            bias: None,
            column: 0,
            first_input: 0,
            scale: 1.0,
        }];
        let linear = backend.load_linear(Projection {
            parts,
            epilogue: Epilogue::Plain,
            gather_output: false,
            max_rows: STEP.rows,
        })?;
        for (left, sums) in left
            .chunks(STEP.rows * depth)
            .zip(sums.chunks_mut(STEP.rows * stride))
        {
            backend.upload(left, depth, input);
            backend.linear(input, None, &linear, columns, output);
            for (row, sums) in sums.chunks_mut(stride).take(left.len() / depth).enumerate() {
                for (sum, product) in sums.iter_mut().zip(output.row(row)) {
                    *sum += product;
                }
            }
        }
        Ok(())
    }

    fn buffers(&mut self, needed: Capacity) -> Result<&mut MatmulBuffers> {
        let current = self
            .buffers
            .as_ref()
            .map(|buffers| buffers.capacity)
            .unwrap_or_default();
        let capacity = Capacity {
            weight_bytes: current
                .weight_bytes
                .max(needed.weight_bytes.next_power_of_two()),
            inputs: current.inputs.max(needed.inputs.next_power_of_two()),
            outputs: current.outputs.max(needed.outputs.next_power_of_two()),
        };
        let buffers = match self.buffers.take().filter(|_| capacity == current) {
            Some(buffers) => buffers,
            None => {
                let CpuFootprint { level, threads, .. } = self.footprint;
                let mut backend = Cpu::new(
                    CpuSettings {
                        level,
                        threads,
                        peers: None,
                    },
                    Arena::new(capacity.weight_bytes as u64)?,
                )?;
                let input = backend.alloc_tensor(STEP.rows, capacity.inputs)?;
                let output = backend.alloc_tensor(STEP.rows, capacity.outputs)?;
                MatmulBuffers {
                    backend,
                    capacity,
                    input,
                    output,
                }
            }
        };
        Ok(self.buffers.insert(buffers))
    }
}
