//! Mamba's selective scan (Gu and Dao, arXiv:2312.00752).
//!
//! A head is one vector of channels, and its cell has a vector for each dimension of their states.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use bytemuck::cast;
use ops::{Mamba, MambaShape, StateSpec};

use super::{CHUNK_TOKENS, MAX_HEADS_PER_TASK, Recurrent, TokenChunk, channels_of};
use crate::Cpu;
use crate::activation::softplus;
use crate::simd::Simd;
use crate::tensor::CpuTensor;
use crate::workers::Line;

/// A layer with its inputs, apart from `x`.
pub struct MambaScan<'a> {
    pub layer: &'a Mamba<Cpu>,
    pub dt: &'a CpuTensor,
    pub bc: &'a CpuTensor,
}

impl Recurrent for MambaScan<'_> {
    const HEADS_PER_TASK: usize = MAX_HEADS_PER_TASK;

    #[inline(always)]
    fn cache_layer(&self) -> usize {
        self.layer.cache_layer
    }

    #[inline(always)]
    fn state_spec(&self) -> StateSpec {
        StateSpec::Mamba(self.layer.shape)
    }

    #[inline(always)]
    fn output_columns(&self, heads: Range<usize>) -> Range<usize> {
        channels_of(heads, self.layer.shape.channels)
    }

    /// Its share of the head's decay rates.
    #[inline(always)]
    fn token_lines(&self) -> usize {
        self.layer.shape.state_size.div_ceil(CHUNK_TOKENS)
    }

    #[inline(always)]
    fn scan<S: Simd>(&self, s: S, chunk: TokenChunk, cell: &mut [Line], scratch: &mut [Line]) {
        let MambaShape {
            channels: width,
            state_size,
        } = self.layer.shape;
        let channels = self.output_columns(chunk.head..chunk.head + 1);
        let log2_decays = &mut scratch[..state_size];
        for (line, rates) in log2_decays
            .iter_mut()
            .zip(self.layer.decay_rate.chunks_exact(width))
        {
            *line = cast(s.mul(s.load_padded(&rates[channels.clone()]), s.splat(-LOG2_E)));
        }
        let skip = s.load_padded(&self.layer.skip[channels.clone()]);
        for row in chunk.rows {
            let x = s.load_padded(&chunk.projected.row(row)[channels.clone()]);
            let dt = softplus(s, s.load_padded(&self.dt.row(row)[channels.clone()]));
            let dt_x = s.mul(dt, x);
            let (b, c) = self.bc.row(row)[self.bc.columns - 2 * state_size..].split_at(state_size);
            let mut y = s.mul(x, skip);
            for (((state, log2_decay), &b), &c) in cell.iter_mut().zip(&*log2_decays).zip(b).zip(c)
            {
                let decay = s.exp2::<6>(s.mul(dt, s.load(&log2_decay.0)));
                let updated = s.fma(s.load(&state.0), decay, s.mul(dt_x, s.splat(b)));
                *state = cast(updated);
                y = s.fma(updated, s.splat(c), y);
            }
            // SAFETY: this head's columns of the chunk's rows belong to this task.
            s.store_partial(y, unsafe {
                chunk.out.slice(row, channels.start, channels.len())
            });
        }
    }
}
