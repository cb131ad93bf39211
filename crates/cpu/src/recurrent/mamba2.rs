//! Mamba2's selective scan (Dao and Gu, arXiv:2405.21060), in its recurrent form.
//!
//! A head's cell holds its `[state_size, head_dim]` SSM state in bands of columns, and then the
//! convolution state of its `B`, `C` and `x`.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use ops::{Activation, Mamba2, StateSpec};

use super::causal_conv1d::CausalConv1d;
use super::{BAND_LINES, CHUNK_TOKENS, Recurrent, TokenChunk, band_width, gate};
use crate::Cpu;
use crate::scalar::softplus;
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::workers::Line;

/// In decoding, each state comes from memory.
const PREFETCH_BYTES: usize = 4096;

/// One token's scalars, for one head.
#[derive(Clone, Copy, Default)]
struct Discretization {
    dt: f32,
    decay: f32,
    skip: f32,
}

impl Recurrent for Mamba2<Cpu> {
    #[inline(always)]
    fn cache_layer(&self) -> usize {
        self.cache_layer
    }

    #[inline(always)]
    fn state_spec(&self) -> StateSpec {
        StateSpec::Mamba2(self.heads)
    }

    #[inline(always)]
    fn output_columns(&self, heads: Range<usize>) -> Range<usize> {
        heads.start * self.heads.head_dim..heads.end * self.heads.head_dim
    }

    /// Its `B`, `C` and `x`.
    #[inline(always)]
    fn token_lines(&self) -> usize {
        2 * self.heads.state_size.div_ceil(LANES) + self.heads.head_dim.div_ceil(LANES)
    }

    #[inline(always)]
    fn scan<S: Simd>(&self, s: S, chunk: TokenChunk, cell: &mut [Line], scratch: &mut [Line]) {
        let TokenChunk {
            head,
            projected,
            out,
            ..
        } = chunk;
        let rows = chunk.rows.clone();
        let state_size = self.heads.state_size;
        let head_dim = self.heads.head_dim;
        let state_lines = state_size.div_ceil(LANES);
        let head_lines = head_dim.div_ceil(LANES);
        let token_lines = self.token_lines();
        let dt_column = self.heads.columns().dt + head;
        let (mut ssm_state, conv_state) = cell.split_at_mut(state_size * head_lines);
        let tokens = &mut scratch[..rows.len() * token_lines];

        prepare_bcx(s, self, &chunk, conv_state, tokens);
        let mut steps = [Discretization::default(); CHUNK_TOKENS];
        for (row, step) in rows.clone().zip(&mut steps) {
            let dt = softplus(projected.row(row)[dt_column] + self.dt_bias[head]);
            // `clamp` would panic on limits that are the wrong way round.
            let dt = dt.max(*self.dt_limit.start()).min(*self.dt_limit.end());
            *step = Discretization {
                dt,
                decay: (-self.decay_rate[head] * dt).exp(),
                skip: self.skip[head],
            };
        }

        let mut first = 0;
        while first < head_lines {
            let width = band_width(first, head_lines);
            let (band, rest) = std::mem::take(&mut ssm_state).split_at_mut(state_size * width);
            for (token, &step) in tokens.chunks_exact_mut(token_lines).zip(&steps) {
                let (b_and_c, x) = token.split_at_mut(2 * state_lines);
                let (b, c) = cast_slice::<_, f32>(b_and_c).split_at(state_lines * LANES);
                if width == BAND_LINES {
                    selective_state_update::<S, BAND_LINES>(s, band, b, c, step, &mut x[first..]);
                } else {
                    selective_state_update::<S, 1>(s, band, b, c, step, &mut x[first..]);
                }
            }
            first += width;
            ssm_state = rest;
        }

        for (row, token) in rows.zip(tokens.chunks_exact(token_lines)) {
            let y = &cast_slice(&token[2 * state_lines..])[..head_dim];
            let z = &projected.row(row)[head * head_dim..][..head_dim];
            // SAFETY: this head's columns of the chunk's rows belong to this task.
            let out = unsafe { out.slice(row, head * head_dim, head_dim) };
            if self.is_gated {
                gate(s, Activation::Silu, y, z, out);
            } else {
                out.copy_from_slice(y);
            }
        }
    }
}

/// Fills `tokens` with each row's `B`, `C` and `x`, and moves the convolution state on.
#[inline(always)]
fn prepare_bcx<S: Simd>(
    s: S,
    layer: &Mamba2<Cpu>,
    chunk: &TokenChunk,
    conv_state: &mut [Line],
    tokens: &mut [Line],
) {
    let head = chunk.head;
    let heads = layer.heads;
    let columns = heads.columns();
    let conv = CausalConv1d {
        weight: &layer.conv_weight,
        bias: layer.conv_bias.as_deref(),
        channels: columns.dt - columns.x,
        kernel_size: heads.conv_kernel_size,
        state_lines: layer.token_lines(),
    };
    // The convolution's channels count from `x`.
    let group = head / heads.grouping().queries_per_kv();
    let b = columns.b - columns.x + group * heads.state_size;
    let c = columns.c - columns.x + group * heads.state_size;
    let x = head * heads.head_dim;
    let parts = [
        b..b + heads.state_size,
        c..c + heads.state_size,
        x..x + heads.head_dim,
    ];
    conv.convolve_with_silu(s, chunk, columns.x, parts, conv_state, tokens);
}

/// One token over one band of `N` vectors. Its `x` is replaced by its output.
#[inline(always)]
fn selective_state_update<S: Simd, const N: usize>(
    s: S,
    band: &mut [Line],
    b: &[f32],
    c: &[f32],
    step: Discretization,
    x: &mut [Line],
) {
    let band = band.as_chunks_mut::<N>().0;
    let decay = s.splat(step.decay);
    let mut dt_x = [s.splat(0.0); N];
    let mut y = [s.splat(0.0); N];
    for n in 0..N {
        dt_x[n] = s.mul(s.load(&x[n].0), s.splat(step.dt));
        y[n] = s.mul(s.load(&x[n].0), s.splat(step.skip));
    }
    for ((row, &b), &c) in band.iter_mut().zip(b).zip(c) {
        for n in 0..N {
            prefetch(
                row[n].0.as_ptr().wrapping_byte_add(PREFETCH_BYTES).cast(),
                CacheLevel::L1,
            );
            let updated = s.fma(dt_x[n], s.splat(b), s.mul(s.load(&row[n].0), decay));
            row[n] = cast(updated);
            y[n] = s.fma(updated, s.splat(c), y[n]);
        }
    }
    for n in 0..N {
        x[n] = cast(y[n]);
    }
}
