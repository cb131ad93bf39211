//! The depthwise causal convolution of recurrent layers, like vLLM's `causal_conv1d_update`.

use std::ops::Range;

use bytemuck::cast;
use ops::{Conv1dShape, MAX_CONV_KERNEL_SIZE, StateSpec};

use super::{CHUNK_TOKENS, MAX_HEADS_PER_TASK, Recurrent, TokenChunk, channels_of};
use crate::Cpu;
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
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
    /// Convolves up to one vector of `channels` over some rows. `state` begins at that vector's
    /// oldest position.
    #[inline(always)]
    pub fn convolve<S: Simd>(
        &self,
        s: S,
        channels: Range<usize>,
        state: &mut [Line],
        rows: Range<usize>,
        input: impl Fn(usize) -> S::V,
        output: impl FnMut(usize, S::V),
    ) {
        // With a constant size, the weights and the state stay in registers.
        match self.kernel_size {
            3 => self
                .with_kernel_size(3)
                .slide(s, channels, state, rows, input, output),
            4 => self
                .with_kernel_size(4)
                .slide(s, channels, state, rows, input, output),
            _ => self.slide(s, channels, state, rows, input, output),
        }
    }

    #[inline(always)]
    fn with_kernel_size(&self, kernel_size: usize) -> Self {
        Self {
            kernel_size,
            ..*self
        }
    }

    #[inline(always)]
    fn slide<S: Simd>(
        &self,
        s: S,
        channels: Range<usize>,
        state: &mut [Line],
        rows: Range<usize>,
        input: impl Fn(usize) -> S::V,
        mut output: impl FnMut(usize, S::V),
    ) {
        let newest = self.kernel_size - 1;
        let bias = match self.bias {
            Some(bias) => s.load_padded(&bias[channels.clone()]),
            None => s.splat(0.0),
        };
        let mut weights = [s.splat(0.0); MAX_CONV_KERNEL_SIZE];
        let mut window = weights;
        for tap in 0..self.kernel_size {
            weights[tap] = s.load_padded(&self.weight[tap * self.channels..][channels.clone()]);
        }
        for tap in 0..newest {
            window[tap] = s.load(&state[tap * self.state_lines].0);
        }
        for row in rows {
            window[newest] = input(row);
            let mut sum = bias;
            for tap in (0..self.kernel_size).rev() {
                sum = s.fma(window[tap], weights[tap], sum);
            }
            output(row, sum);
            for tap in 0..newest {
                window[tap] = window[tap + 1];
            }
        }
        for tap in 0..newest {
            state[tap * self.state_lines] = cast(window[tap]);
        }
    }

    /// Convolves three ranges of a chunk's channels, which begin at `first_column`, and applies
    /// SiLU. `tokens` has an equal part for each row. There each range begins a new vector, and is
    /// padded with zeros. With `has_shared`, the first two are there already, and only their state
    /// moves on.
    #[inline(always)]
    #[allow(clippy::too_many_arguments)]
    pub fn convolve_with_silu<S: Simd>(
        &self,
        s: S,
        chunk: &TokenChunk,
        first_column: usize,
        parts: [Range<usize>; 3],
        has_shared: bool,
        state: &mut [Line],
        tokens: &mut [Line],
    ) {
        let len = chunk.rows.len();
        let token_lines = tokens.len() / len;
        let mut inputs = [&[][..]; CHUNK_TOKENS];
        for (input, row) in inputs.iter_mut().zip(chunk.rows.clone()) {
            *input = &chunk.projected.row(row)[first_column..];
        }
        let mut line = 0;
        for (index, part) in parts.into_iter().enumerate() {
            for first in part.clone().step_by(LANES) {
                let channels = first..part.end.min(first + LANES);
                let state = state.get_mut(line..).unwrap_or_default();
                if has_shared && index < 2 {
                    let history = self.kernel_size - 1;
                    for tap in 0..history {
                        state[tap * self.state_lines] = match (len + tap).checked_sub(history) {
                            Some(token) => cast(s.load_padded(&inputs[token][channels.clone()])),
                            None => state[(len + tap) * self.state_lines],
                        };
                    }
                } else {
                    self.convolve(
                        s,
                        channels.clone(),
                        state,
                        0..len,
                        #[inline(always)]
                        |token| {
                            let input = &inputs[token][channels.clone()];
                            // The rows lie too far apart for the hardware prefetcher.
                            prefetch(
                                input.as_ptr().wrapping_add(2 * LANES).cast(),
                                CacheLevel::L2,
                            );
                            s.load_padded(input)
                        },
                        #[inline(always)]
                        |token, sum| tokens[token * token_lines + line] = cast(sum),
                    );
                    // A loop of its own has registers for the sigmoid's constants.
                    for token in 0..len {
                        let sum = &mut tokens[token * token_lines + line];
                        *sum = cast(s.mul_sigmoid(cast(*sum), cast(*sum)));
                    }
                }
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
        1 + self.shape.history().div_ceil(CHUNK_TOKENS)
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
