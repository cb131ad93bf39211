//! Gated DeltaNet (Yang et al., arXiv:2412.06464) and Kimi delta attention (KDA; arXiv:2510.26692),
//! in their recurrent form.
//!
//! A value head's cell holds its `[key_dim, value_dim]` matrix in bands of columns, and then the
//! convolution state of its query, key and value.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{GatedDeltaNet, StateSpec};

use super::causal_conv1d::CausalConv1d;
use super::{BAND_LINES, CHUNK_TOKENS, Recurrent, TokenChunk, band_width, gate};
use crate::rowwise::{moment, normalize};
use crate::scalar::softplus;
use crate::simd::{LANES, Simd};
use crate::workers::Line;
use crate::{Cpu, activation};

const L2_NORM_EPSILON: f32 = 1e-6;

/// One token's gates, for one head.
#[derive(Clone, Copy, Default)]
struct Gates {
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

    /// Its query, key and value, and for KDA its decays.
    #[inline(always)]
    fn token_lines(&self) -> usize {
        let key_vectors = if self.heads.decays_by_channel { 3 } else { 2 };
        key_vectors * self.heads.key_dim.div_ceil(LANES) + self.heads.value_dim.div_ceil(LANES)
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

        convolve_qkv(s, self, &chunk, conv_state, tokens);
        let mut gates = [Gates::default(); CHUNK_TOKENS];
        for (index, token) in tokens.chunks_exact_mut(token_lines).enumerate() {
            let row = projected.row(rows.start + index);
            let (qkv, decays) = token.split_at_mut(2 * key_lines + value_lines);
            normalize_qk(s, key_dim, qkv);
            gates[index].beta = self.gates.max_beta / (1.0 + (-row[columns.b + head]).exp());
            if self.heads.decays_by_channel {
                prepare_decays(s, self, head, &row[columns.a..], decays);
            } else {
                let dt = softplus(row[columns.a + head] + self.dt_bias[head]);
                gates[index].decay = (-self.decay_rate[head] * dt).exp();
            }
        }

        let mut first = 0;
        while first < value_lines {
            let width = band_width(first, value_lines);
            let (band, rest) = std::mem::take(&mut matrix).split_at_mut(key_dim * width);
            for (token, &gates) in tokens.chunks_exact_mut(token_lines).zip(&gates) {
                let (query_and_key, rest) = token.split_at_mut(2 * key_lines);
                let (value, decays) = rest.split_at_mut(value_lines);
                let (query, key) = cast_slice::<_, f32>(query_and_key).split_at(key_lines * LANES);
                let value = &mut value[first..];
                let decays = cast_slice(decays);
                match (width, self.heads.decays_by_channel) {
                    (BAND_LINES, false) => {
                        delta_rule::<S, BAND_LINES>(s, band, query, key, gates, value)
                    }
                    (_, false) => delta_rule::<S, 1>(s, band, query, key, gates, value),
                    (BAND_LINES, true) => {
                        kda_rule::<S, BAND_LINES>(s, band, query, key, decays, gates.beta, value)
                    }
                    (_, true) => kda_rule::<S, 1>(s, band, query, key, decays, gates.beta, value),
                }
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
    conv.convolve_with_silu(s, chunk, 0, parts, conv_state, tokens);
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

/// One token over one band of `C` vectors. Its value is replaced by its output.
#[inline(always)]
fn delta_rule<S: Simd, const C: usize>(
    s: S,
    band: &mut [Line],
    query: &[f32],
    key: &[f32],
    gates: Gates,
    value: &mut [Line],
) {
    let band = band.as_chunks_mut::<C>().0;
    let decay = s.splat(gates.decay);
    let zero = s.splat(0.0);
    let mut delta = [zero; C];
    let mut output = [zero; C];
    for (row, &key) in band.iter().zip(key) {
        for c in 0..C {
            delta[c] = s.fma(s.load(&row[c].0), s.splat(key), delta[c]);
        }
    }
    for c in 0..C {
        let error = s.sub(s.load(&value[c].0), s.mul(delta[c], decay));
        delta[c] = s.mul(error, s.splat(gates.beta));
    }
    for ((row, &key), &query) in band.iter_mut().zip(key).zip(query) {
        for c in 0..C {
            let updated = s.fma(delta[c], s.splat(key), s.mul(s.load(&row[c].0), decay));
            row[c] = cast(updated);
            output[c] = s.fma(updated, s.splat(query), output[c]);
        }
    }
    for c in 0..C {
        value[c] = cast(output[c]);
    }
}

/// The same, where each row of the band has its own decay.
#[inline(always)]
fn kda_rule<S: Simd, const C: usize>(
    s: S,
    band: &mut [Line],
    query: &[f32],
    key: &[f32],
    decays: &[f32],
    beta: f32,
    value: &mut [Line],
) {
    let band = band.as_chunks_mut::<C>().0;
    let mut delta = [s.splat(0.0); C];
    let mut output = [s.splat(0.0); C];
    for ((row, &key), &decay) in band.iter().zip(key).zip(decays) {
        for c in 0..C {
            delta[c] = s.fma(s.load(&row[c].0), s.splat(key * decay), delta[c]);
        }
    }
    for c in 0..C {
        delta[c] = s.mul(s.sub(s.load(&value[c].0), delta[c]), s.splat(beta));
    }
    for (((row, &key), &query), &decay) in band.iter_mut().zip(key).zip(query).zip(decays) {
        for c in 0..C {
            let decayed = s.mul(s.load(&row[c].0), s.splat(decay));
            let updated = s.fma(delta[c], s.splat(key), decayed);
            row[c] = cast(updated);
            output[c] = s.fma(updated, s.splat(query), output[c]);
        }
    }
    for c in 0..C {
        value[c] = cast(output[c]);
    }
}
