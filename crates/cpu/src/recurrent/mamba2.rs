//! Mamba2's selective scan (Dao and Gu, arXiv:2405.21060), in its recurrent form.
//!
//! A head's cell holds its `[state_size, head_dim]` SSM state in bands of columns, and then the
//! convolution state of its `B`, `C` and `x`.

use std::ops::Range;

use bytemuck::{cast, cast_slice};
use ops::{Activation, Mamba2, StateSpec};

use super::causal_conv1d::CausalConv1d;
use super::{BAND_LINES, CHUNK_TOKENS, PREFETCH_BYTES, Recurrent, TokenChunk, band_width, gate};
use crate::Cpu;
use crate::scalar::softplus;
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::workers::Line;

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
            let width = band_width::<S>(first, head_lines);
            let (band, rest) = std::mem::take(&mut ssm_state).split_at_mut(state_size * width);
            let mut done = 0;
            while done < rows.len() {
                let pass = Pass {
                    tokens: &mut tokens[done * token_lines..],
                    token_lines,
                    state_lines,
                    x_line: 2 * state_lines + first,
                    steps: &steps[done..],
                };
                done += match (width, rows.len() - done) {
                    (BAND_LINES, 4..) => pass.run::<S, BAND_LINES, 4>(s, band),
                    (BAND_LINES, _) => pass.run::<S, BAND_LINES, 1>(s, band),
                    (_, 2..) => pass.run::<S, 1, 2>(s, band),
                    _ => pass.run::<S, 1, 1>(s, band),
                };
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
    let has_shared = chunk.has_shared_inputs(heads.grouping());
    conv.convolve_with_silu(s, chunk, columns.x, parts, has_shared, conv_state, tokens);
}

/// A few tokens over one band, so that each of its rows is loaded and stored once for them all.
struct Pass<'a> {
    tokens: &'a mut [Line],
    token_lines: usize,
    state_lines: usize,
    /// Where the band's part of `x` begins in a token. It is replaced by the output.
    x_line: usize,
    steps: &'a [Discretization],
}

impl Pass<'_> {
    /// For a band of `N` vectors. Returns `T`, the number of tokens, which changes no bit.
    #[inline(always)]
    fn run<S: Simd, const N: usize, const T: usize>(self, s: S, band: &mut [Line]) -> usize {
        let band = band.as_chunks_mut::<N>().0;
        let mut decays = [s.splat(0.0); T];
        let mut dt_x = [[s.splat(0.0); N]; T];
        let mut y = dt_x;
        let mut b: [&[f32]; T] = [&[]; T];
        let mut c = b;
        for t in 0..T {
            let token = &self.tokens[t * self.token_lines..];
            let step = self.steps[t];
            decays[t] = s.splat(step.decay);
            b[t] = &cast_slice(token)[..band.len()];
            c[t] = &cast_slice(&token[self.state_lines..])[..band.len()];
            for n in 0..N {
                let x = cast(token[self.x_line + n]);
                dt_x[t][n] = s.mul(x, s.splat(step.dt));
                y[t][n] = s.mul(x, s.splat(step.skip));
            }
        }
        for row in 0..band.len() {
            for n in 0..N {
                let line = &mut band[row][n];
                if T == 1 {
                    prefetch(
                        line.0.as_ptr().wrapping_byte_add(PREFETCH_BYTES).cast(),
                        CacheLevel::L1,
                    );
                }
                let mut state = cast(*line);
                for t in 0..T {
                    state = s.fma(dt_x[t][n], s.splat(b[t][row]), s.mul(state, decays[t]));
                    y[t][n] = s.fma(state, s.splat(c[t][row]), y[t][n]);
                }
                *line = cast(state);
            }
        }
        for t in 0..T {
            for n in 0..N {
                self.tokens[t * self.token_lines + self.x_line + n] = cast(y[t][n]);
            }
        }
        T
    }
}
