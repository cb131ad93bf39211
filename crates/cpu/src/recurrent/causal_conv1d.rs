//! The depthwise causal convolution of recurrent layers, like vLLM's `causal_conv1d_update`.

use std::ops::Range;

use bytemuck::cast;
use ops::{Conv1dShape, MAX_CONV_KERNEL_SIZE, StateSpec};

use super::{MAX_HEADS_PER_TASK, Recurrent, TokenChunk, channels_of};
use crate::Cpu;
use crate::simd::{LANES, Simd};
use crate::workers::Line;

/// A head's convolution state is its last `kernel_size - 1` inputs, from the oldest.
pub struct CausalConv1d<'a> {
    /// `[kernel_size, channels]`, from the oldest position.
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub channels: usize,
    pub kernel_size: usize,
    /// The vectors that one position takes in a head's state.
    pub state_lines: usize,
}

impl CausalConv1d<'_> {
    /// Convolves up to one vector of `channels`, and shifts `input` into their `line` of the state.
    #[inline(always)]
    pub fn update<S: Simd>(
        &self,
        s: S,
        input: S::V,
        channels: Range<usize>,
        state: &mut [Line],
        line: usize,
    ) -> S::V {
        let mut sum = match self.bias {
            Some(bias) => s.load_padded(&bias[channels.clone()]),
            None => s.splat(0.0),
        };
        let mut input = input;
        for tap in (0..self.kernel_size).rev() {
            let weight = s.load_padded(&self.weight[tap * self.channels..][channels.clone()]);
            sum = s.fma(input, weight, sum);
            if tap > 0 {
                let older = &mut state[(tap - 1) * self.state_lines + line];
                input = cast(std::mem::replace(older, cast(input)));
            }
        }
        sum
    }

    /// Convolves three ranges of a row's channels and applies SiLU. Each begins a new vector of
    /// `out`, and is padded with zeros.
    #[inline(always)]
    pub fn update_with_silu<S: Simd>(
        &self,
        s: S,
        row: &[f32],
        parts: [Range<usize>; 3],
        state: &mut [Line],
        out: &mut [Line],
    ) {
        let mut line = 0;
        for part in parts {
            for first in part.clone().step_by(LANES) {
                let channels = first..part.end.min(first + LANES);
                let input = s.load_padded(&row[channels.clone()]);
                let sum = self.update(s, input, channels, state, line);
                out[line] = cast(s.mul_sigmoid(sum, sum));
                line += 1;
            }
        }
    }
}

/// The convolution as a layer by itself. A head is one vector of channels.
impl Recurrent for ops::CausalConv1d<Cpu> {
    const HEADS_PER_TASK: usize = MAX_HEADS_PER_TASK;

    #[inline(always)]
    fn cache_layer(&self) -> usize {
        self.cache_layer
    }

    #[inline(always)]
    fn state_spec(&self) -> StateSpec {
        StateSpec::CausalConv1d(self.shape)
    }

    #[inline(always)]
    fn output_columns(&self, heads: Range<usize>) -> Range<usize> {
        channels_of(heads, self.shape.channels)
    }

    /// Its input, and its share of the state that comes before the chunk.
    #[inline(always)]
    fn token_lines(&self) -> usize {
        1 + self.shape.history().div_ceil(super::CHUNK_TOKENS)
    }

    #[inline(always)]
    fn scan<S: Simd>(&self, s: S, chunk: TokenChunk, cell: &mut [Line], scratch: &mut [Line]) {
        let Conv1dShape {
            channels: width,
            kernel_size,
            dilation,
        } = self.shape;
        let channels = self.output_columns(chunk.head..chunk.head + 1);
        let mut taps = [s.splat(0.0); MAX_CONV_KERNEL_SIZE];
        for (tap, weights) in taps.iter_mut().zip(self.weight.chunks_exact(width)) {
            *tap = s.load_padded(&weights[channels.clone()]);
        }
        let bias = match &self.bias {
            Some(bias) => s.load_padded(&bias[channels.clone()]),
            None => s.splat(0.0),
        };
        let history = cell.len();
        let inputs = &mut scratch[..history + chunk.rows.len()];
        inputs[..history].copy_from_slice(cell);
        for (index, row) in chunk.rows.clone().enumerate() {
            inputs[history + index] =
                cast(s.load_padded(&chunk.projected.row(row)[channels.clone()]));
            let mut sum = bias;
            for tap in 0..kernel_size {
                sum = s.fma(s.load(&inputs[index + tap * dilation].0), taps[tap], sum);
            }
            // SAFETY: this head's columns of the chunk's rows belong to this task.
            let out = unsafe { chunk.out.slice(row, channels.start, channels.len()) };
            s.store_partial(s.mul_sigmoid(sum, sum), out);
        }
        cell.copy_from_slice(&inputs[chunk.rows.len()..]);
    }
}
