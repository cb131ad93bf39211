//! The gated delta rule, a token at a time, so that chunks change no bit.
//!
//! A task is one value head of one slice. Its cell holds the matrix, in bands of columns that fit
//! the first-level cache and do not depend on each other, and then the rows that the convolution
//! still sees.

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use ops::{Batch, GatedDeltaHeads, GatedDeltaNet, Rank, Slice, State};

use crate::Cpu;
use crate::cache::Cache;
use crate::level::with_simd;
use crate::memory::{SharedRows, Tensor};
use crate::rowwise::{moment, normalize};
use crate::simd::{LANES, LINE, Simd};
use crate::workers::{Line, Workers};

/// Tokens that pass over a band while it is in the cache.
const RUN: usize = 32;
/// Vectors in a band.
const BAND: usize = 4;
const LENGTH_EPSILON: f32 = 1e-6;

struct Head<'a> {
    delta: &'a GatedDeltaNet<Cpu>,
    projected: &'a Tensor,
    index: usize,
    /// Vectors in a key and in a value.
    key_lines: usize,
    value_lines: usize,
}

/// Fills this rank's columns of `out`, and returns them.
pub fn recur(
    workers: &mut Workers,
    delta: &GatedDeltaNet<Cpu>,
    rank: Rank,
    batch: &Batch,
    projected: &Tensor,
    cache: &mut Cache,
    out: &mut Tensor,
) -> Range<usize> {
    let GatedDeltaHeads {
        value,
        key_dim,
        value_dim,
        ..
    } = delta.heads;
    let level = workers.level;
    let own = rank.shard(value);
    let out = out.shared_rows();
    let cache = &*cache;
    let key_lines = key_dim.div_ceil(LANES);
    let value_lines = value_dim.div_ceil(LANES);
    let starts = batch.slices.iter().scan(0, |row, slice| {
        Some(std::mem::replace(row, *row + slice.len))
    });
    let slices: Vec<_> = batch.slices.iter().zip(starts).collect();
    workers.for_each(slices.len() * own.len(), RUN * (2 * key_lines + value_lines), |task, space| {
        let (slice, first_row) = slices[task / own.len()];
        let head = task % own.len();
        let cell = |state: &State| cache.cell(state, delta, head).cast::<Line>();
        let head = Head { delta, projected, index: own.start + head, key_lines, value_lines };
        with_simd!(level, s => s.enter(#[inline(always)] || head.run(s, slice, first_row, cell, &out, space)));
    });
    own.start * value_dim..own.end * value_dim
}

impl Head<'_> {
    /// Vectors in a token's query, key and value.
    #[inline(always)]
    fn width(&self) -> usize {
        2 * self.key_lines + self.value_lines
    }

    #[inline(always)]
    fn run<S: Simd>(
        &self,
        s: S,
        slice: &Slice,
        first_row: usize,
        cell: impl Fn(&State) -> *mut Line,
        out: &SharedRows,
        space: &mut [Line],
    ) {
        let lines = self.delta.heads.cell_bytes() / LINE;
        let after = &slice.states.after;
        let work = cell(&after[after.len() - 1].1);
        // SAFETY: cells are in bounds. Only this task writes its head's cells of the slice's
        // states, and nothing in this step writes a state that another slice reads.
        unsafe {
            match slice.states.before.as_ref().map(&cell) {
                None => work.write_bytes(0, lines),
                Some(before) if before != work => work.copy_from_nonoverlapping(before, lines),
                Some(_) => {}
            }
        }
        let mut done = 0;
        for (count, state) in after {
            // SAFETY: as above.
            let own = unsafe { std::slice::from_raw_parts_mut(work, lines) };
            for first in (done..*count).step_by(RUN) {
                self.advance(
                    s,
                    first_row + first..first_row + (*count).min(first + RUN),
                    own,
                    out,
                    space,
                );
            }
            done = *count;
            if cell(state) != work {
                // SAFETY: as above, and two cells do not overlap.
                unsafe { cell(state).copy_from_nonoverlapping(own.as_ptr(), lines) };
            }
        }
    }

    #[inline(always)]
    fn advance<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        cell: &mut [Line],
        out: &SharedRows,
        space: &mut [Line],
    ) {
        let Self {
            delta,
            index,
            key_lines,
            value_lines,
            ..
        } = *self;
        let GatedDeltaHeads {
            key_dim, value_dim, ..
        } = delta.heads;
        let columns = delta.heads.columns();
        let (mut matrix, history) = cell.split_at_mut(key_dim * value_lines);
        let tokens = &mut space[..rows.len() * self.width()];
        let mut steps = [[0.0; 2]; RUN];
        for ((row, token), step) in rows
            .clone()
            .zip(tokens.chunks_exact_mut(self.width()))
            .zip(&mut steps)
        {
            let row = self.projected.row(row);
            self.convolve(s, row, history, token);
            let decay = row[columns[5] + index] + delta.biases[index];
            let softplus = if decay > 20.0 {
                decay
            } else {
                decay.exp().ln_1p()
            };
            *step = [
                (-delta.rates[index] * softplus).exp(),
                1.0 / (1.0 + (-row[columns[4] + index]).exp()),
            ];
        }
        let mut first = 0;
        while first < value_lines {
            let width = if first + BAND <= value_lines { BAND } else { 1 };
            let band = std::mem::take(&mut matrix);
            let (band, rest) = band.split_at_mut(key_dim * width);
            for (token, &step) in tokens.chunks_exact_mut(self.width()).zip(&steps) {
                let (query_and_key, value) = token.split_at_mut(2 * key_lines);
                let (query, key) = cast_slice::<_, f32>(query_and_key).split_at(key_lines * LANES);
                if width == BAND {
                    update::<S, BAND>(s, band, [query, key], step, &mut value[first..]);
                } else {
                    update::<S, 1>(s, band, [query, key], step, &mut value[first..]);
                }
            }
            first = first + width;
            matrix = rest;
        }
        for (row, token) in rows.zip(tokens.chunks_exact_mut(self.width())) {
            let read = &mut cast_slice_mut(&mut token[2 * key_lines..])[..value_dim];
            normalize(s, &delta.norm, read);
            let gates = &self.projected.row(row)[columns[3] + index * value_dim..][..value_dim];
            // SAFETY: this head's columns of the slice's rows belong to this task.
            let out = unsafe { out.slice(row, index * value_dim, value_dim) };
            for ((out, read), gate) in out
                .chunks_mut(LANES)
                .zip(read.chunks(LANES))
                .zip(gates.chunks(LANES))
            {
                let gate = s.load_padded(gate);
                s.store_cut(s.mul(s.load_padded(read), s.logistic(gate, gate)), out);
            }
        }
    }

    /// Makes a token's query, key and value, and adds its row to the history.
    #[inline(always)]
    fn convolve<S: Simd>(&self, s: S, row: &[f32], history: &mut [Line], token: &mut [Line]) {
        let heads @ GatedDeltaHeads {
            key_dim,
            value_dim,
            conv_kernel_size: taps,
            ..
        } = self.delta.heads;
        let columns = self.delta.heads.columns();
        let key = self.index / heads.grouping().queries_per_kv() * key_dim;
        let width = self.width();
        let parts = [
            (key, key_dim),
            (columns[1] + key, key_dim),
            (columns[2] + self.index * value_dim, value_dim),
        ];
        for (part, (first, len)) in parts.into_iter().enumerate() {
            for (line, at) in (part * self.key_lines..).zip((0..len).step_by(LANES)) {
                let lanes = first + at..first + len.min(at + LANES);
                let mut newer = s.load_padded(&row[lanes.clone()]);
                let mut sum = s.splat(0.0);
                for tap in (0..taps).rev() {
                    sum = s.fma(
                        newer,
                        s.load_padded(&self.delta.convolution[tap * columns[3]..][lanes.clone()]),
                        sum,
                    );
                    if tap > 0 {
                        newer = cast(std::mem::replace(
                            &mut history[(tap - 1) * width + line],
                            cast(newer),
                        ));
                    }
                }
                token[line] = cast(s.logistic(sum, sum));
            }
        }
        for (vector, gain) in token
            .chunks_exact_mut(self.key_lines)
            .zip([(key_dim as f32).sqrt().recip(), 1.0])
        {
            let vector: &mut [f32] = cast_slice_mut(vector);
            let factor = gain / (moment(s, vector, 0.0, true) + LENGTH_EPSILON).sqrt();
            vector.iter_mut().for_each(|value| *value *= factor);
        }
    }
}

/// One token over one band. Its value is replaced by what its query reads.
#[inline(always)]
fn update<S: Simd, const C: usize>(
    s: S,
    band: &mut [Line],
    [query, key]: [&[f32]; 2],
    [fade, strength]: [f32; 2],
    value: &mut [Line],
) {
    let band = band.as_chunks_mut::<C>().0;
    let fade = s.splat(fade);
    let zero = s.splat(0.0);
    let mut change = [zero; C];
    let mut read = [zero; C];
    for (row, &key) in band.iter().zip(key) {
        for c in 0..C {
            change[c] = s.fma(s.load(&row[c].0), s.splat(key), change[c]);
        }
    }
    for c in 0..C {
        change[c] = s.mul(
            s.sub(s.load(&value[c].0), s.mul(change[c], fade)),
            s.splat(strength),
        );
    }
    for ((row, &key), &query) in band.iter_mut().zip(key).zip(query) {
        for c in 0..C {
            let updated = s.fma(change[c], s.splat(key), s.mul(s.load(&row[c].0), fade));
            row[c] = cast(updated);
            read[c] = s.fma(updated, s.splat(query), read[c]);
        }
    }
    for c in 0..C {
        value[c] = cast(read[c]);
    }
}
