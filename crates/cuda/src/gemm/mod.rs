//! GEMM dispatch: cuBLASLt, the skinny kernel, or the tiled kernel with split-K.

mod cublas;

use ops::{Addend, Epilogue, Norm};

use crate::Cuda;
use crate::fast_path::FastPath;
use crate::linear::{GemmPass, Linear, MAX_PASS_PARTS};
use crate::memory::Tensor;
use crate::params::{
    self, Address, EpilogueParams, GemmParams, NormParams, PrepareInputParams,
    REDUCE_BLOCK_OUTPUTS, SKINNY_M, TILE_M, TILE_N, View,
};
use crate::queue::Section;

const MAX_SPLIT_K: usize = 16;
const MIN_K_TILES_PER_SPLIT: usize = 4;

/// The activations that a GEMM reads, and the norm to apply to them first.
#[derive(Clone, Copy)]
pub struct GemmInput {
    pub view: View,
    pub rows: usize,
    pub norm: NormParams,
}

impl GemmInput {
    pub fn new(x: &Tensor, norm: Option<&Norm<Cuda>>) -> Self {
        Self {
            view: x.view(),
            rows: x.rows,
            norm: NormParams::new(norm),
        }
    }

    /// Whether `pass` can read it in place, without `prepare_input`.
    pub fn is_ready_for(&self, pass: &GemmPass, inputs: usize) -> bool {
        self.view.is_bf16 == 1
            && self.norm.kind == params::NORM_NONE
            && pass.has_plain_inputs
            && pass.format.input_type() == params::TYPE_BF16
            && pass.format.padded(inputs) == inputs
            && self.view.stride as usize == inputs
    }
}

/// How a GEMM's tokens are divided among thread blocks.
#[derive(Clone, Copy)]
pub struct TokenTiles {
    pub count: usize,
    pub tokens_per_tile: usize,
}

impl Cuda {
    /// Runs a linear layer with its epilogue, and all-gathers the output if the layer asks for it.
    pub(crate) fn run_linear(
        &mut self,
        input: GemmInput,
        linear: &Linear,
        addend: Option<Addend<Tensor>>,
        columns: usize,
        out: &mut Tensor,
    ) {
        let is_bf16 = match linear.epilogue {
            Epilogue::Add | Epilogue::Scale(_) => out.view().is_bf16 == 1,
            // These are inputs of another GEMM, or gates.
            Epilogue::Gate(_) | Epilogue::Activate(_) => true,
            _ => false,
        };
        let view = out.reshape(input.rows, columns, is_bf16);
        let mut epilogue = linear.epilogue_params(view, columns);
        if let Some(Addend { values, rows }) = addend {
            let rows: Vec<_> = rows
                .iter()
                .map(|row| row.unwrap_or(params::NO_ROW))
                .collect();
            epilogue.addend = values.view();
            epilogue.addend_rows = self.queue.stage(Section::Direct, &rows);
        }
        let weights = match linear.offload_index {
            Some(index) => self.queue.fetch_offloaded(index),
            None => linear.address,
        };
        for pass in &linear.passes {
            self.run_pass(input, linear, weights, pass, epilogue);
        }
        if linear.gather_output {
            self.all_gather(view, input.rows, |rank| rank.shard_outputs(columns));
        }
    }

    fn run_pass(
        &mut self,
        mut input: GemmInput,
        linear: &Linear,
        weights: Address,
        pass: &GemmPass,
        epilogue: EpilogueParams,
    ) {
        let parts = &linear.parts[pass.parts.clone()];
        let outputs = parts.iter().map(|part| part.outputs).max().unwrap_or(0);
        if outputs == 0 || input.rows == 0 {
            return;
        }
        input.view = input.view.skip_columns(pass.first_input);
        let mut headers = [0; MAX_PASS_PARTS];
        for (header, part) in headers.iter_mut().zip(parts) {
            *header = weights + part.offset;
        }
        let mut gemm = GemmParams {
            epilogue: EpilogueParams {
                kind: pass.epilogue,
                ..epilogue
            },
            parts: headers,
            partials: self.scratch.shared.address,
            stride: pass.format.padded(linear.inputs) as u32,
            rows: input.rows as u32,
            part_count: parts.len() as u32,
            splits: 1,
            partial_stride: outputs.next_multiple_of(16) as u32,
            ..GemmParams::default()
        };
        if let Some(plan) = self.plan_cublas(pass, parts, &gemm) {
            self.run_cublas(&plan, input, linear, pass, gemm);
            return;
        }
        gemm.inputs = self.prepare_input(input, linear, pass, &gemm, pass.format.input_type());
        let tokens_per_tile = self.tokens_per_tile(input.rows);
        let tiles = TokenTiles {
            count: input.rows.div_ceil(tokens_per_tile),
            tokens_per_tile,
        };
        self.launch_gemm(pass, gemm, outputs, tiles);
    }

    /// Returns the address of the input as `pass` needs it, converted to `dtype`.
    fn prepare_input(
        &mut self,
        input: GemmInput,
        linear: &Linear,
        pass: &GemmPass,
        gemm: &GemmParams,
        dtype: u32,
    ) -> Address {
        if dtype == params::TYPE_BF16 && input.is_ready_for(pass, linear.inputs) {
            return input.view.values;
        }
        assert!(input.rows * 2 * gemm.stride as usize <= self.scratch.inputs.bytes);
        let params = PrepareInputParams {
            from: input.view,
            norm: input.norm,
            matrix: gemm.parts[0],
            to: self.scratch.inputs.address,
            scales: gemm.token_scales,
            stride: gemm.stride,
            dtype,
            ..PrepareInputParams::default()
        };
        self.queue
            .launch(self.kernels.prepare_input, [input.rows, 1, 1], params);
        params.to
    }

    /// The tile height for a weight that multiplies about `rows` tokens.
    pub(crate) fn tokens_per_tile(&self, rows: usize) -> usize {
        let is_skinny = rows <= SKINNY_M as usize && self.is_enabled(FastPath::SkinnyGemm);
        if !is_skinny && self.is_enabled(FastPath::TiledGemm) {
            TILE_M as usize
        } else {
            SKINNY_M as usize
        }
    }

    /// Launches one of this crate's GEMM kernels. The tile height selects which.
    pub(crate) fn launch_gemm(
        &mut self,
        pass: &GemmPass,
        mut gemm: GemmParams,
        outputs: usize,
        tiles: TokenTiles,
    ) {
        let weight_rows = if pass.is_gated() {
            2 * outputs.next_multiple_of(8)
        } else {
            outputs
        };
        let parts = output_parts(pass, &gemm);
        if tiles.tokens_per_tile == SKINNY_M as usize {
            let kernel = if self.is_enabled(FastPath::SkinnyGemm) {
                pass.kernels.skinny
            } else {
                pass.kernels.simple
            };
            self.queue
                .launch(kernel, [weight_rows.div_ceil(16), tiles.count, parts], gemm);
            return;
        }
        let n_tiles = weight_rows.div_ceil(TILE_N as usize);
        let is_grouped = gemm.expert_tiles != 0;
        if !is_grouped {
            gemm.splits = self.split_k(pass, &gemm, tiles.count * n_tiles) as u32;
        }
        let grid = [tiles.count, n_tiles, parts * gemm.splits as usize];
        self.queue.launch(pass.kernels.tiled, grid, gemm);
        if gemm.splits > 1 {
            self.reduce_and_epilogue(pass, gemm);
        }
    }

    /// The split-K factor with which `blocks` thread blocks fill the GPU, as far as the scratch
    /// holds their partial sums.
    fn split_k(&self, pass: &GemmPass, gemm: &GemmParams, blocks: usize) -> usize {
        let to_fill_gpu = 2 * self.gpu.multiprocessors / blocks;
        let k_tiles = gemm.stride as usize / pass.format.tile_inputs();
        let split_bytes = 4 * gemm.rows as usize * (gemm.part_count * gemm.partial_stride) as usize;
        to_fill_gpu
            .min(k_tiles / MIN_K_TILES_PER_SPLIT)
            .min(self.scratch.shared.bytes / split_bytes)
            .clamp(1, MAX_SPLIT_K)
    }

    fn reduce_and_epilogue(&mut self, pass: &GemmPass, gemm: GemmParams) {
        let column_blocks = gemm.partial_stride.div_ceil(REDUCE_BLOCK_OUTPUTS) as usize;
        let grid = [gemm.rows as usize, column_blocks, output_parts(pass, &gemm)];
        self.queue
            .launch(pass.kernels.reduce_and_epilogue, grid, gemm);
    }
}

/// A gated pass makes one output from its two parts.
fn output_parts(pass: &GemmPass, gemm: &GemmParams) -> usize {
    if pass.is_gated() {
        1
    } else {
        gemm.part_count as usize
    }
}
