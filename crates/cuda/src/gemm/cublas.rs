//! Large dense, FP8 and int8 GEMMs through cuBLASLt.

use std::ops::Range;

use ops::Form;

use super::GemmInput;
use crate::Cuda;
use crate::fast_path::FastPath;
use crate::ffi::blas::{ALIGNMENT, Gemm, Shape};
use crate::linear::{GemmPass, Linear, Part};
use crate::params::{self, GemmParams, HEADER_BYTES, SKINNY_M};
use crate::queue::Command;

/// A pass for which cuBLASLt has every kernel that it needs.
pub(super) struct CublasPlan {
    input_type: u32,
    result_type: u32,
    result_stride: usize,
    /// Whether the results go straight to the output. If not, they go to scratch, and a second
    /// kernel applies the epilogue.
    is_direct: bool,
    /// Ranges of tokens whose results fit in the scratch.
    chunks: Vec<Range<usize>>,
}

impl CublasPlan {
    fn shape(&self, gemm: &GemmParams, part: &Part, rows: usize) -> Shape {
        Shape {
            outputs: part.outputs,
            inputs: gemm.stride as usize,
            rows,
            result_stride: self.result_stride,
            input_type: self.input_type,
            result_type: self.result_type,
        }
    }
}

fn is_quantized(dtype: u32) -> bool {
    params::dtype_bytes(dtype) == 1
}

impl Cuda {
    fn cublas_input_type(&self, pass: &GemmPass) -> Option<u32> {
        if let Form::Dense(_) = pass.format.form {
            return Some(pass.format.input_type());
        }
        let dtype = pass.format.quantized_input_type()?;
        let has_tensor_cores = dtype == params::TYPE_I8 || self.gpu.compute_capability >= 89;
        (self.settings.quantizes_activations && has_tensor_cores).then_some(dtype)
    }

    /// Returns `None` unless cuBLASLt can run the whole pass.
    pub(super) fn plan_cublas(
        &mut self,
        pass: &GemmPass,
        parts: &[Part],
        gemm: &GemmParams,
    ) -> Option<CublasPlan> {
        if gemm.rows <= SKINNY_M || !self.is_enabled(FastPath::CublasLt) {
            return None;
        }
        let rows = gemm.rows as usize;
        let out = gemm.epilogue.out;
        let input_type = self.cublas_input_type(pass)?;
        let is_direct = !is_quantized(input_type)
            && out.is_bf16 == 0
            && gemm.epilogue.addend_rows == 0
            && matches!(pass.epilogue, params::EPILOGUE_ADD | params::EPILOGUE_PLAIN)
            && parts
                .iter()
                .all(|part| part.is_plain && (4 * part.column).is_multiple_of(ALIGNMENT as usize));
        let result_type = match input_type {
            params::TYPE_I8 => params::TYPE_I32,
            params::TYPE_BF16 | params::TYPE_FP8 if out.is_bf16 == 1 => params::TYPE_BF16,
            _ => params::TYPE_F32,
        };
        let row_bytes = gemm.partial_stride as usize * params::dtype_bytes(result_type);
        let max_rows = if is_direct {
            rows
        } else {
            self.scratch.shared.bytes / (row_bytes * parts.len())
        };
        if max_rows == 0 {
            return None;
        }
        let chunk_rows = rows.div_ceil(rows.div_ceil(max_rows));
        let result_stride = if is_direct {
            out.stride
        } else {
            gemm.partial_stride
        };
        let plan = CublasPlan {
            input_type,
            result_type,
            result_stride: result_stride as usize,
            is_direct,
            chunks: (0..rows)
                .step_by(chunk_rows)
                .map(|first| first..rows.min(first + chunk_rows))
                .collect(),
        };
        let blas = self.queue.blas.as_mut()?;
        for chunk in &plan.chunks {
            for part in parts {
                if !blas.supports(plan.shape(gemm, part, chunk.len())) {
                    return None;
                }
            }
        }
        Some(plan)
    }

    pub(super) fn run_cublas(
        &mut self,
        plan: &CublasPlan,
        input: GemmInput,
        linear: &Linear,
        pass: &GemmPass,
        mut gemm: GemmParams,
    ) {
        let stride = gemm.stride as usize;
        gemm.partial_type = plan.result_type;
        if is_quantized(plan.input_type) {
            // 8-bit inputs fill half of the buffer, and their per-token scales follow them.
            gemm.token_scales = self.scratch.inputs.address + (input.rows * stride) as u64;
        }
        let inputs = self.prepare_input(input, linear, pass, &gemm, plan.input_type);
        let input_row_bytes = stride * params::dtype_bytes(plan.input_type);
        let partial_row_bytes =
            gemm.partial_stride as usize * params::dtype_bytes(plan.result_type);
        for chunk in &plan.chunks {
            for (index, part) in linear.parts[pass.parts.clone()].iter().enumerate() {
                let result = if plan.is_direct {
                    gemm.epilogue.out.values + 4 * part.column as u64
                } else {
                    gemm.partials + (index * chunk.len() * partial_row_bytes) as u64
                };
                self.queue.push(Command::Gemm(Gemm {
                    shape: plan.shape(&gemm, part, chunk.len()),
                    weights: gemm.parts[index] + u64::from(HEADER_BYTES),
                    inputs: inputs + (chunk.start * input_row_bytes) as u64,
                    result,
                    accumulates: plan.is_direct && pass.epilogue == params::EPILOGUE_ADD,
                }));
            }
            if !plan.is_direct {
                self.reduce_and_epilogue(pass, narrow_to_rows(gemm, chunk));
            }
        }
    }
}

fn narrow_to_rows(mut gemm: GemmParams, rows: &Range<usize>) -> GemmParams {
    gemm.rows = rows.len() as u32;
    gemm.epilogue.out = gemm.epilogue.out.skip_rows(rows.start);
    for per_token in [&mut gemm.epilogue.addend_rows, &mut gemm.token_scales] {
        if *per_token != 0 {
            *per_token += 4 * rows.start as u64;
        }
    }
    gemm
}
