//! Chooses how each product runs.

use ops::Form;

use crate::Cuda;
use crate::ffi::blas::{ALIGNMENT, Gemm, Shape};
use crate::jobs::{
    self, Address, Ending, FEW_TOKENS, FINISH_OUTPUTS, HEADER_BYTES, Prepare, Product, TILE_LINES,
    TILE_TOKENS, View,
};
use crate::linear::{Linear, Pass};
use crate::queue::Command;

/// The ways to multiply, and to attend, that have a simpler one behind them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    FewRows,
    Tiles,
    Library,
    Attention,
    Graphs,
}

/// The rows that a projection reads.
#[derive(Clone, Copy)]
pub struct Input {
    pub view: View,
    pub rows: usize,
    pub norm: jobs::Norm,
}

impl Input {
    /// Whether a pass can read it where it lies.
    pub fn suits(&self, pass: &Pass, inputs: usize) -> bool {
        let is_plain =
            self.view.is_half == 1 && self.norm.kind == jobs::NORM_NONE && pass.reads_plainly;
        is_plain
            && pass.format.input_type() == jobs::TYPE_BF16
            && [pass.format.padded(inputs), self.view.stride as usize] == [inputs; 2]
    }
}

impl Cuda {
    pub(crate) fn trusts(&self, route: Route) -> bool {
        !self.distrusted.contains(&route)
    }

    pub(crate) fn multiply(&mut self, input: Input, linear: &Linear, ending: Ending) {
        let (address, commands) = linear
            .offloaded
            .map_or((linear.address, Vec::new()), |index| {
                self.queue.conveyor.bring(index)
            });
        commands
            .into_iter()
            .for_each(|command| self.queue.push(command));
        for pass in &linear.passes {
            let input = Input {
                view: input.view.skip_columns(pass.first_input),
                ..input
            };
            let parts = &linear.parts[pass.parts.clone()];
            let mut headers = [0; 3];
            headers
                .iter_mut()
                .zip(parts)
                .for_each(|(header, part)| *header = address + part.offset);
            let outputs = parts.iter().map(|part| part.outputs).max().unwrap_or(0);
            let padded = pass.format.padded(linear.inputs);
            let job = Product {
                ending: Ending {
                    combine: pass.combine,
                    ..ending
                },
                parts: headers,
                partials: self.scratch.spare.address,
                stride: padded as u32,
                rows: input.rows as u32,
                part_count: parts.len() as u32,
                splits: 1,
                partial_stride: outputs.next_multiple_of(16) as u32,
                ..Product::default()
            };
            if outputs > 0 && input.rows > 0 && self.by_library(input, linear, pass, job).is_none()
            {
                let inputs = self.prepared(input, linear, pass, job, pass.format.input_type());
                self.by_own_kernels(pass, Product { inputs, ..job }, outputs, None);
            }
        }
    }

    fn prepared(
        &mut self,
        input: Input,
        linear: &Linear,
        pass: &Pass,
        job: Product,
        kind: u32,
    ) -> Address {
        if kind == jobs::TYPE_BF16 && input.suits(pass, linear.inputs) {
            return input.view.values;
        }
        let to = self.scratch.inputs.address;
        let stride = job.stride;
        assert!(input.rows * 2 * stride as usize <= self.scratch.inputs.bytes);
        let prepare = Prepare {
            from: input.view,
            norm: input.norm,
            matrix: job.parts[0],
            to,
            scales: job.token_scales,
            stride,
            kind,
            ..Prepare::default()
        };
        self.queue
            .launch(self.kernels.prepare, [input.rows, 1, 1], prepare);
        to
    }

    /// The tokens that one block takes, where each matrix has about `rows`.
    pub(crate) fn block_tokens(&self, rows: usize) -> usize {
        let is_tiled = self.trusts(Route::Tiles)
            && (rows > FEW_TOKENS as usize || !self.trusts(Route::FewRows));
        (if is_tiled { TILE_TOKENS } else { FEW_TOKENS }) as usize
    }

    /// For experts, `runs` are their most runs and the tokens in each.
    pub(crate) fn by_own_kernels(
        &mut self,
        pass: &Pass,
        mut job: Product,
        outputs: usize,
        runs: Option<(usize, usize)>,
    ) {
        let rows = job.rows as usize;
        let is_gated = pass.combine == jobs::COMBINE_GATE;
        let (count, tokens) = runs.unwrap_or((
            rows.div_ceil(self.block_tokens(rows)),
            self.block_tokens(rows),
        ));
        let (lines, parts) = if is_gated {
            (2 * outputs.next_multiple_of(8), 1)
        } else {
            (outputs, job.part_count as usize)
        };
        if tokens == FEW_TOKENS as usize {
            let kernel = if self.trusts(Route::FewRows) {
                pass.kernels.few
            } else {
                pass.kernels.simple
            };
            return self
                .queue
                .launch(kernel, [lines.div_ceil(16), count, parts], job);
        }
        let tiles = lines.div_ceil(TILE_LINES as usize);
        if runs.is_none() {
            // Too few blocks to fill the GPU share out the inputs too, with at least four slabs
            // each.
            let wanted = 2 * self.gpu.multiprocessors / (count * tiles);
            let slabs = job.stride as usize * pass.format.form.bits() / 512;
            let room = self.scratch.spare.bytes
                / (4 * rows * (job.part_count * job.partial_stride) as usize);
            job.splits = wanted.min(slabs / 4).min(room).clamp(1, 16) as u32;
        }
        self.queue.launch(
            pass.kernels.tiles,
            [count, tiles, parts * job.splits as usize],
            job,
        );
        if job.splits > 1 {
            self.finish(pass, job);
        }
    }

    fn finish(&mut self, pass: &Pass, job: Product) {
        let parts = if pass.combine == jobs::COMBINE_GATE {
            1
        } else {
            job.part_count
        };
        let grid = [job.rows, job.partial_stride.div_ceil(FINISH_OUTPUTS), parts];
        self.queue
            .launch(pass.kernels.finish, grid.map(|size| size as usize), job);
    }

    /// Does nothing unless cuBLASLt can do it all.
    fn by_library(
        &mut self,
        input: Input,
        linear: &Linear,
        pass: &Pass,
        mut job: Product,
    ) -> Option<()> {
        let factor_type = match pass.format.form {
            _ if input.rows <= FEW_TOKENS as usize || !self.trusts(Route::Library) => return None,
            Form::Dense(_) => pass.format.input_type(),
            _ => pass.format.narrow_type().filter(|&kind| {
                self.settings.rounds_activations
                    && (kind == jobs::TYPE_I8 || self.gpu.generation >= 89)
            })?,
        };
        let parts = &linear.parts[pass.parts.clone()];
        let Ending {
            out, addend_rows, ..
        } = job.ending;
        let stride = job.stride as usize;
        let is_narrow = jobs::type_bytes(factor_type) == 1;
        let adds = pass.combine == jobs::COMBINE_ADD;
        // With nothing to be done to the sums, they go straight to the result.
        let is_direct = !is_narrow
            && addend_rows == 0
            && (adds || pass.combine == jobs::COMBINE_PLAIN)
            && parts
                .iter()
                .all(|part| !part.has_bias && (4 * part.column).is_multiple_of(ALIGNMENT as usize));
        job.partial_type = match factor_type {
            jobs::TYPE_I8 => jobs::TYPE_I32,
            jobs::TYPE_BF16 | jobs::TYPE_FP8 if out.is_half == 1 => jobs::TYPE_BF16,
            _ => jobs::TYPE_F32,
        };
        let plane_row = job.partial_stride as usize * jobs::type_bytes(job.partial_type);
        let most = if is_direct {
            input.rows
        } else {
            self.scratch.spare.bytes / (plane_row * parts.len())
        };
        let each = input
            .rows
            .div_ceil(input.rows.div_ceil(Some(most).filter(|&most| most > 0)?));
        let chunks = || {
            (0..input.rows)
                .step_by(each)
                .map(|first| (first, each.min(input.rows - first)))
        };
        let result_stride = if is_direct {
            out.stride
        } else {
            job.partial_stride
        } as usize;
        let shape = |outputs, rows| Shape {
            outputs,
            inputs: stride,
            rows,
            result_stride,
            factor_type,
            result_type: job.partial_type,
        };
        let blas = self.queue.blas.as_mut()?;
        chunks()
            .all(|(_, rows)| {
                parts
                    .iter()
                    .all(|part| blas.can_multiply(shape(part.outputs, rows)))
            })
            .then_some(())?;

        // Narrow inputs take half of their space, and their scales follow.
        let token_scales = if is_narrow {
            self.scratch.inputs.address + (input.rows * stride) as u64
        } else {
            0
        };
        let inputs = self.prepared(
            input,
            linear,
            pass,
            Product {
                token_scales,
                ..job
            },
            factor_type,
        );
        for (first, rows) in chunks() {
            for (index, (part, header)) in parts.iter().zip(job.parts).enumerate() {
                self.queue.push(Command::Gemm(Gemm {
                    shape: shape(part.outputs, rows),
                    weights: header + u64::from(HEADER_BYTES),
                    inputs: inputs + (first * stride * jobs::type_bytes(factor_type)) as u64,
                    result: if is_direct {
                        out.values + 4 * part.column as u64
                    } else {
                        job.partials + (index * rows * plane_row) as u64
                    },
                    adds: adds && is_direct,
                }));
            }
            if !is_direct {
                let later = |list: Address| {
                    if list == 0 {
                        0
                    } else {
                        list + 4 * first as u64
                    }
                };
                let ending = Ending {
                    out: out.skip_rows(first),
                    addend_rows: later(addend_rows),
                    ..job.ending
                };
                self.finish(
                    pass,
                    Product {
                        ending,
                        token_scales: later(token_scales),
                        rows: rows as u32,
                        ..job
                    },
                );
            }
        }
        Some(())
    }
}
