//! Products of plain matrices, on the kernels that run projections.

use std::sync::Arc;

use cpu::{Arena, Cpu, CpuFootprint, Level, Settings};
use ops::{Backend, Device, Epilogue, Float, Footprint, Part, Projection, Result, Stored};

use super::STEP;

pub struct Products {
    footprint: CpuFootprint,
    /// Kept between products, since fresh memory is slow to touch.
    space: Option<Space>,
}

struct Space {
    backend: Cpu,
    /// The bytes of the arena, and the columns of each tensor.
    sizes: [usize; 3],
    input: <Cpu as Device>::Tensor,
    output: <Cpu as Device>::Tensor,
}

impl Products {
    pub(super) fn new(level: Level, threads: usize) -> Self {
        Self {
            footprint: CpuFootprint {
                level,
                threads,
                ranks: 1,
            },
            space: None,
        }
    }

    /// Adds the product of row `i` of `left` and row `j` of `right` to `sums[i * stride + j]`. Rows
    /// have `depth` values, and are multiplied with at least the precision of `float`.
    pub fn add(
        &mut self,
        (sums, stride): (&mut [f32], usize),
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
        let Space {
            backend,
            input,
            output,
            ..
        } = self.space([self.footprint.weight(&weight.spec) as usize, depth, columns])?;
        backend.forget_weights();
        let parts = vec![Part {
            weight,
            bias: None,
            column: 0,
            first_input: 0,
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
                sums.iter_mut()
                    .zip(output.row(row))
                    .for_each(|(sum, product)| *sum += product);
            }
        }
        Ok(())
    }

    fn space(&mut self, needed: [usize; 3]) -> Result<&mut Space> {
        let had = self.space.as_ref().map_or([0; 3], |space| space.sizes);
        let sizes = [0, 1, 2].map(|at| had[at].max(needed[at].next_power_of_two()));
        let space = match self.space.take().filter(|_| sizes == had) {
            Some(space) => space,
            None => {
                let CpuFootprint { level, threads, .. } = self.footprint;
                let mut backend = Cpu::new(
                    Settings {
                        level,
                        threads,
                        shared: None,
                    },
                    Arena::new(sizes[0] as u64)?,
                )?;
                let input = backend.alloc_tensor(STEP.rows, sizes[1])?;
                let output = backend.alloc_tensor(STEP.rows, sizes[2])?;
                Space {
                    backend,
                    sizes,
                    input,
                    output,
                }
            }
        };
        Ok(self.space.insert(space))
    }
}
