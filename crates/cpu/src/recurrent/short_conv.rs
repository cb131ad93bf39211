//! LFM2's gated short convolution.
//!
//! A head is one vector of channels, and its cell holds their convolution state.

use std::ops::Range;

use ops::{ShortConv, StateSpec};

use super::causal_conv1d::CausalConv1d;
use super::{MAX_HEADS_PER_TASK, Recurrent, TokenChunk, channels_of};
use crate::Cpu;
use crate::simd::Simd;
use crate::workers::Line;

impl Recurrent for ShortConv<Cpu> {
    const HEADS_PER_TASK: usize = MAX_HEADS_PER_TASK;

    #[inline(always)]
    fn cache_layer(&self) -> usize {
        self.cache_layer
    }

    #[inline(always)]
    fn state_spec(&self) -> StateSpec {
        StateSpec::ShortConv(self.shape)
    }

    #[inline(always)]
    fn output_columns(&self, heads: Range<usize>) -> Range<usize> {
        channels_of(heads, self.shape.channels)
    }

    #[inline(always)]
    fn token_lines(&self) -> usize {
        0
    }

    #[inline(always)]
    fn scan<S: Simd>(&self, s: S, chunk: TokenChunk, cell: &mut [Line], _scratch: &mut [Line]) {
        let width = self.shape.channels;
        let conv = CausalConv1d {
            weight: &self.conv_weight,
            bias: self.conv_bias.as_deref(),
            channels: width,
            kernel_size: self.shape.conv_kernel_size,
            state_lines: 1,
        };
        let channels = self.output_columns(chunk.head..chunk.head + 1);
        conv.convolve(
            s,
            channels.clone(),
            cell,
            chunk.rows.clone(),
            #[inline(always)]
            |row| {
                let bcx = chunk.projected.row(row);
                let b = s.load_padded(&bcx[channels.clone()]);
                s.mul(b, s.load_padded(&bcx[2 * width..][channels.clone()]))
            },
            #[inline(always)]
            |row, convolved| {
                let c = s.load_padded(&chunk.projected.row(row)[width..][channels.clone()]);
                // SAFETY: this head's columns of the chunk's rows belong to this task.
                let out = unsafe { chunk.out.slice(row, channels.start, channels.len()) };
                s.store_partial(s.mul(c, convolved), out);
            },
        );
    }
}
