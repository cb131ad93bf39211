//! Gated DeltaNet (Yang et al., arXiv:2412.06464) and Kimi delta attention (KDA; arXiv:2510.26692),
//! in their recurrent form.
//!
//! A value head's cell holds its `[key_dim, value_dim]` matrix in bands of columns, and then the
//! convolution state of its query, key and value.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{GatedDeltaNet, StateSpec};

use super::causal_conv1d::CausalConv1d;
use super::{BAND_LINES, CHUNK_TOKENS, PREFETCH_BYTES, Recurrent, TokenChunk, band_width, gate};
use crate::rowwise::{moment, normalize};
use crate::scalar::softplus;
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::workers::Line;
use crate::{Cpu, activation};

const L2_NORM_EPSILON: f32 = 1e-6;

/// One token's gates, for one head.
#[derive(Clone, Copy, Default)]
struct Gates {
    /// Not for KDA.
    decay: f32,
    beta: f32,
}

impl Recurrent for GatedDeltaNet<Cpu> {
    #[inline(always)]
    fn cache_layer(&self) -> usize {
        self.cache_layer
    }

    #[inline(always)]
    fn state_spec(&self) -> StateSpec {
        StateSpec::GatedDeltaNet(self.heads)
    }

    #[inline(always)]
    fn output_columns(&self, heads: Range<usize>) -> Range<usize> {
        heads.start * self.heads.value_dim..heads.end * self.heads.value_dim
    }

    /// Its query, key and value, its key times its decays, and for KDA those decays. An odd number
    /// spreads the tokens over the cache's sets.
    #[inline(always)]
    fn token_lines(&self) -> usize {
        let key_vectors = if self.heads.decays_by_channel { 4 } else { 3 };
        (key_vectors * self.heads.key_dim.div_ceil(LANES) + self.heads.value_dim.div_ceil(LANES))
            | 1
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
        let key_dim = self.heads.key_dim;
        let value_dim = self.heads.value_dim;
        let key_lines = key_dim.div_ceil(LANES);
        let value_lines = value_dim.div_ceil(LANES);
        let token_lines = self.token_lines();
        let columns = self.heads.columns();
        let (mut matrix, conv_state) = cell.split_at_mut(key_dim * value_lines);
        let tokens = &mut scratch[..rows.len() * token_lines];

        let has_shared = chunk.has_shared_inputs(self.heads.grouping());
        convolve_qkv(s, self, &chunk, has_shared, conv_state, tokens);
        let mut gates = [Gates::default(); CHUNK_TOKENS];
        for (index, token) in tokens.chunks_exact_mut(token_lines).enumerate() {
            let row = projected.row(rows.start + index);
            let (qkv, rest) = token.split_at_mut(2 * key_lines + value_lines);
            let (decayed_key, decays) = rest.split_at_mut(key_lines);
            if !has_shared {
                normalize_qk(s, key_dim, qkv);
            }
            let gates = &mut gates[index];
            gates.beta = self.gates.max_beta / (1.0 + (-row[columns.b + head]).exp());
            if self.heads.decays_by_channel {
                prepare_decays(s, self, head, &row[columns.a..], decays);
            } else {
                let dt = softplus(row[columns.a + head] + self.dt_bias[head]);
                gates.decay = (-self.decay_rate[head] * dt).exp();
            }
            for line in 0..key_lines {
                let decay = if self.heads.decays_by_channel {
                    cast(decays[line])
                } else {
                    s.splat(gates.decay)
                };
                decayed_key[line] = cast(s.mul(cast(qkv[key_lines + line]), decay));
            }
            // The output gate is read after the scan, and its rows lie far apart.
            for z in row[columns.z + head * value_dim..][..value_dim].chunks(LANES) {
                prefetch(z.as_ptr().cast(), CacheLevel::L2);
            }
        }

        let mut first = 0;
        while first < value_lines {
            let width = band_width::<S>(first, value_lines);
            let (band, rest) = std::mem::take(&mut matrix).split_at_mut(key_dim * width);
            let rule = DeltaRule {
                tokens,
                gates: &gates[..rows.len()],
                key_lines,
                value_line: 2 * key_lines + first,
                decayed_key_line: 2 * key_lines + value_lines,
            };
            match (width, self.heads.decays_by_channel) {
                (BAND_LINES, false) => rule.run::<S, BAND_LINES, false>(s, band),
                (BAND_LINES, true) => rule.run::<S, BAND_LINES, true>(s, band),
                (_, false) => rule.run::<S, 1, false>(s, band),
                (_, true) => rule.run::<S, 1, true>(s, band),
            }
            first += width;
            matrix = rest;
        }

        for (row, token) in rows.zip(tokens.chunks_exact_mut(token_lines)) {
            let output = &mut cast_slice_mut(&mut token[2 * key_lines..])[..value_dim];
            normalize(s, &self.norm, output);
            let z = &projected.row(row)[columns.z + head * value_dim..][..value_dim];
            // SAFETY: this head's columns of the chunk's rows belong to this task.
            let out = unsafe { out.slice(row, head * value_dim, value_dim) };
            gate(s, self.gates.output, output, z, out);
        }
    }
}

/// Fills `tokens` with each row's query, key and value, and moves the convolution state on.
#[inline(always)]
fn convolve_qkv<S: Simd>(
    s: S,
    layer: &GatedDeltaNet<Cpu>,
    chunk: &TokenChunk,
    has_shared: bool,
    conv_state: &mut [Line],
    tokens: &mut [Line],
) {
    let head = chunk.head;
    let heads = layer.heads;
    let columns = heads.columns();
    let conv = CausalConv1d {
        weight: &layer.conv_weight,
        bias: None,
        channels: columns.z,
        kernel_size: heads.conv_kernel_size,
        state_lines: 2 * heads.key_dim.div_ceil(LANES) + heads.value_dim.div_ceil(LANES),
    };
    let query = head / heads.grouping().queries_per_kv() * heads.key_dim;
    let key = columns.k + query;
    let value = columns.v + head * heads.value_dim;
    let parts = [
        query..query + heads.key_dim,
        key..key + heads.key_dim,
        value..value + heads.value_dim,
    ];
    conv.convolve_with_silu(s, chunk, 0, parts, has_shared, conv_state, tokens);
}

/// The L2 norm of a token's query and key. It also scales the query.
#[inline(always)]
fn normalize_qk<S: Simd>(s: S, key_dim: usize, token: &mut [Line]) {
    let query_scale = (key_dim as f32).sqrt().recip();
    let vectors = token.chunks_exact_mut(key_dim.div_ceil(LANES));
    for (vector, scale) in vectors.zip([query_scale, 1.0]) {
        let vector: &mut [f32] = cast_slice_mut(vector);
        let factor = scale / (moment(s, vector, 0.0, true) + L2_NORM_EPSILON).sqrt();
        for value in vector {
            *value *= factor;
        }
    }
}

/// Fills `decays` with one for each of a head's key dimensions.
#[inline(always)]
fn prepare_decays<S: Simd>(
    s: S,
    layer: &GatedDeltaNet<Cpu>,
    head: usize,
    a: &[f32],
    decays: &mut [Line],
) {
    let channels = head * layer.heads.key_dim..(head + 1) * layer.heads.key_dim;
    let inputs = a[channels.clone()].chunks(LANES);
    let biases = layer.dt_bias[channels].chunks(LANES);
    let rate = layer.decay_rate[head];
    for ((decay, a), bias) in decays.iter_mut().zip(inputs).zip(biases) {
        let x = s.add(s.load_padded(a), s.load_padded(bias));
        let log_decay = match layer.gates.lower_bound {
            Some(bound) => s.mul_sigmoid(s.splat(bound), s.mul(x, s.splat(rate))),
            None => s.mul(activation::softplus(s, x), s.splat(-rate)),
        };
        *decay = cast(activation::exp(s, log_decay));
    }
}

/// A chunk's tokens over one band.
struct DeltaRule<'a> {
    tokens: &'a mut [Line],
    gates: &'a [Gates],
    key_lines: usize,
    /// Where the band's part of a token's value begins. It is replaced by the output.
    value_line: usize,
    decayed_key_line: usize,
}

impl DeltaRule<'_> {
    /// For a band of `C` vectors. The pass that updates it for one token also reads it with the next
    /// token's key.
    #[inline(always)]
    fn run<S: Simd, const C: usize, const IS_KDA: bool>(self, s: S, band: &mut [Line]) {
        let band = band.as_chunks_mut::<C>().0;
        let key_dim = band.len();
        let token_lines = self.tokens.len() / self.gates.len();
        let zeros = [s.splat(0.0); C];
        // What the band predicts for a token's value.
        let mut predicted = zeros;
        for (row, &key) in band
            .iter()
            .zip(cast_slice(&self.tokens[self.decayed_key_line..]))
        {
            for c in 0..C {
                prefetch(
                    row[c].0.as_ptr().wrapping_byte_add(PREFETCH_BYTES).cast(),
                    CacheLevel::L1,
                );
                predicted[c] = s.fma(cast(row[c]), s.splat(key), predicted[c]);
            }
        }
        for (index, gates) in self.gates.iter().enumerate() {
            let token = index * token_lines;
            let next_token = (index + 1).min(self.gates.len() - 1) * token_lines;
            let vector = |line: usize| &cast_slice::<_, f32>(&self.tokens[line..])[..key_dim];
            let query = vector(token);
            let key = vector(token + self.key_lines);
            let next_key = vector(next_token + self.decayed_key_line);
            let decays = if IS_KDA {
                vector(token + self.decayed_key_line + self.key_lines)
            } else {
                key
            };
            let mut delta = zeros;
            for c in 0..C {
                let value = cast(self.tokens[token + self.value_line + c]);
                delta[c] = s.mul(s.sub(value, predicted[c]), s.splat(gates.beta));
            }
            let mut output = zeros;
            predicted = zeros;
            for row in 0..key_dim {
                let decay = s.splat(if IS_KDA { decays[row] } else { gates.decay });
                for c in 0..C {
                    let decayed = s.mul(cast(band[row][c]), decay);
                    let updated = s.fma(delta[c], s.splat(key[row]), decayed);
                    band[row][c] = cast(updated);
                    output[c] = s.fma(updated, s.splat(query[row]), output[c]);
                    predicted[c] = s.fma(updated, s.splat(next_key[row]), predicted[c]);
                }
            }
            for c in 0..C {
                self.tokens[token + self.value_line + c] = cast(output[c]);
            }
        }
    }
}
