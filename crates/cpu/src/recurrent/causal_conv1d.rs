//! The depthwise causal convolution of recurrent layers, like vLLM's `causal_conv1d_update`.

use std::ops::Range;

use bytemuck::cast;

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
