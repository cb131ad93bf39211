//! Matrix products: cuts a projection into tasks, and writes their results.

use std::ops::Range;
use std::sync::Arc;

use ops::{Activation, Addend, Epilogue};

use crate::blocks::{BLOCK_LINES, Task};
use crate::input::{self, Input};
use crate::level::with_simd;
use crate::memory::{SharedRows, Tensor};
use crate::packed::Packed;
use crate::panel;
use crate::rowwise::{activate, gated};
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{self, STRIPS, even_pieces};
use crate::workers::{Line, Workers};

/// Rows in one task. Their activations stay in the second-level cache while the weights stream
/// past.
const TASK_ROWS: usize = 192;
/// Rows that are worth a thread's own pass over the weights, so that their activations need not
/// change cores.
const OWN_ROWS: usize = 64;
/// From this many rows on, writing the results costs more than starting new streams of weights.
const MANY_ROWS: usize = 24;
pub const SPACE_LINES: usize = (2 * TASK_ROWS + BLOCK_LINES) * STRIPS;
const _: () = assert!(panel::SPACE_LINES <= BLOCK_LINES * STRIPS);

pub struct Linear {
    /// That of its first part.
    pub(crate) name: Arc<str>,
    pub(crate) parts: Vec<Part>,
    pub(crate) combine: Epilogue,
    pub(crate) join: bool,
    pub(crate) max_rows: usize,
}

impl Linear {
    /// Whether the two can be groups of one product.
    pub(crate) fn is_like(&self, other: &Self) -> bool {
        let shape = |part: &Part| {
            (
                part.columns(),
                part.reuses_input,
                input::row_bytes(&part.weight.layout),
                part.weight.layout.chunks,
            )
        };
        self.parts
            .iter()
            .map(shape)
            .eq(other.parts.iter().map(shape))
    }
}

/// Rows that share their weights. The groups of a product follow each other from row 0.
pub struct Group<'a> {
    pub linear: &'a Linear,
    pub rows: Range<usize>,
}

pub struct Part {
    pub weight: Packed,
    /// Padded to whole strips, or empty.
    pub bias: Vec<f32>,
    pub column: usize,
    pub first_input: usize,
    /// Whether the part before has left this one's activations ready.
    pub reuses_input: bool,
}

impl Part {
    pub fn columns(&self) -> Range<usize> {
        self.column..self.column + self.weight.layout.spec.outputs
    }
}

/// What happens to a finished product on its way out.
#[derive(Clone, Copy)]
enum Finish {
    Store,
    Add,
    Activate(Activation),
    /// Both parts of a gate at once.
    Gate(Activation),
    /// The second part of a gate, where the first has been written.
    Multiply(Activation),
    Scale(Activation),
    SoftCap(f32),
}

/// A group's tasks over parts that share their activations. A task is some rows of a *run* of
/// *tiles* of strips.
struct Product<'a> {
    parts: &'a [Part],
    finish: Finish,
    addend: Option<&'a Addend<'a, Tensor>>,
    prepared: &'a [u8],
    out: &'a SharedRows<'a>,
    rows: Range<usize>,
    /// The most rows in a task.
    task_rows: usize,
    /// Strips in a tile.
    width: usize,
    /// Whether a tile's strips are neighbours. If not, each continues a stream of its own from the
    /// tile before.
    is_adjacent: bool,
    tile_count: usize,
    /// Tiles in a task.
    run: usize,
}

/// All groups share each parallel loop.
pub fn project(
    workers: &mut Workers,
    prepared: &mut [u8],
    input: Input,
    groups: &[Group],
    addend: Option<&Addend<Tensor>>,
    out: &mut Tensor,
) {
    if input.rows() == 0 {
        return;
    }
    let linear = groups[0].linear;
    let out = out.shared_rows();
    let mut first = 0;
    for (index, parts) in linear
        .parts
        .chunk_by(|_, next| next.reuses_input)
        .enumerate()
    {
        let finish = match linear.combine {
            Epilogue::Plain => Finish::Store,
            Epilogue::Add => Finish::Add,
            Epilogue::Gate(activation) if parts.len() == 2 => Finish::Gate(activation),
            Epilogue::Gate(activation) if index == 1 => Finish::Multiply(activation),
            Epilogue::Scale(activation) => Finish::Scale(activation),
            Epilogue::Activate(activation) | Epilogue::Gate(activation) => {
                Finish::Activate(activation)
            }
            Epilogue::SoftCap(cap) => Finish::SoftCap(cap),
        };
        let weight = |row| {
            &groups[groups.partition_point(|group| group.rows.end <= row)]
                .linear
                .parts[first]
                .weight
        };
        input::prepare(workers, input, parts[0].first_input, weight, prepared);
        let products = groups.iter().map(|Group { linear, rows }| Product {
            parts: &linear.parts[first..][..parts.len()],
            finish,
            addend,
            prepared,
            out: &out,
            rows: rows.clone(),
            task_rows: TASK_ROWS,
            width: 1,
            is_adjacent: rows.len() >= MANY_ROWS,
            tile_count: 0,
            run: 1,
        });
        with_simd!(workers.level, s => multiply(s, workers, products.collect()));
        first += parts.len();
    }
}

fn multiply<S: Simd>(s: S, workers: &mut Workers, mut products: Vec<Product>) {
    let threads = workers.threads().div_ceil(products.len());
    let mut starts = vec![0];
    for product in &mut products {
        starts.push(starts[starts.len() - 1] + product.cut::<S>(threads));
    }
    workers.for_each(starts[products.len()], SPACE_LINES, |task, space| {
        let group = starts.partition_point(|&start| start <= task) - 1;
        let product = &products[group];
        let task = task - starts[group];
        let tiles = product.tile_count;
        let run = product.run;
        let mut row_blocks = even_pieces(product.rows.clone(), product.task_rows);
        let runs = tiles.div_ceil(run);
        let rows = row_blocks.nth(task / runs).unwrap_or_default();
        let first = task % runs * run;
        let mut tile = product.tile(first);
        for next in first + 1..=tiles.min(first + run) {
            let next = if next < tiles {
                product.tile(next)
            } else {
                products.get(group + 1).unwrap_or(product).tile(0)
            };
            product.run(
                s,
                rows.clone(),
                std::mem::replace(&mut tile, next),
                next,
                space,
            );
        }
    });
}

impl Product<'_> {
    /// Chooses the shape of the tasks, and returns their number.
    fn cut<S: Simd>(&mut self, threads: usize) -> usize {
        let rows = self.rows.len();
        let shared_out = rows.div_ceil(TASK_ROWS).next_multiple_of(threads);
        if rows >= OWN_ROWS * shared_out.max(1) {
            self.task_rows = rows.div_ceil(shared_out);
        }
        // A gate's second part writes the same columns as its first, so it has no tasks of its own.
        let leaders = if matches!(self.finish, Finish::Gate(_)) {
            &self.parts[..1]
        } else {
            self.parts
        };
        let strips: usize = leaders.iter().map(|part| part.weight.layout.strips).sum();
        let row_blocks = rows.div_ceil(self.task_rows);
        if strips * row_blocks >= 2 * STRIPS * threads
            && (rows <= S::WIDE_ROWS || S::WIDE_ROWS == tile::ROWS)
        {
            self.width = STRIPS;
        }
        self.tile_count = leaders.iter().map(|part| self.tiles(part)).sum();
        // A tile of few rows is over so soon that handing it out would be a tenth of its time.
        if rows < MANY_ROWS {
            self.run = (self.tile_count / (4 * threads)).clamp(1, 4);
        }
        row_blocks * self.tile_count.div_ceil(self.run)
    }

    fn tiles(&self, part: &Part) -> usize {
        if self.width == 1 {
            part.weight.layout.strips
        } else {
            part.weight.layout.strips.div_ceil(STRIPS)
        }
    }

    /// A tile's part and strips. Strips past the part's end repeat the first.
    fn tile(&self, mut tile: usize) -> (&Part, [usize; STRIPS]) {
        let mut parts = self.parts;
        while tile >= self.tiles(&parts[0]) {
            tile = tile - self.tiles(&parts[0]);
            parts = &parts[1..];
        }
        let (first, step) = if self.is_adjacent {
            (tile * self.width, 1)
        } else {
            (tile, self.tiles(&parts[0]))
        };
        let mut strips = [first; STRIPS];
        for c in 1..self.width {
            strips[c] = if first + c * step < parts[0].weight.layout.strips {
                first + c * step
            } else {
                first
            };
        }
        (&parts[0], strips)
    }

    fn run<S: Simd>(
        &self,
        s: S,
        rows: Range<usize>,
        (part, strips): (&Part, [usize; STRIPS]),
        next: (&Part, [usize; STRIPS]),
        space: &mut [Line],
    ) {
        let (totals, unpacked) = space.split_at_mut(2 * TASK_ROWS * STRIPS);
        let (first, second) = totals[..2 * rows.len() * STRIPS].split_at_mut(rows.len() * STRIPS);
        let stride = input::row_bytes(&part.weight.layout);
        let inputs = &self.prepared[rows.start * stride..rows.end * stride];
        let mut sum =
            |part: &Part, (next, next_strips): (&Part, [usize; STRIPS]), totals: &mut [Line]| {
                let weight = &part.weight;
                let strips = &strips[..self.width];
                strips
                    .iter()
                    .for_each(|&strip| prefetch(weight.output_scales(strip).as_ptr().cast(), true));
                let task = Task {
                    weight,
                    strips,
                    inputs,
                    rows: rows.len(),
                    next: &next.weight,
                    next_strips,
                };
                if panel::suits(weight, task.rows) {
                    panel::sum(s, &task, totals, unpacked)
                } else {
                    task.sum(s, totals, unpacked)
                }
            };
        if let Finish::Gate(_) = self.finish {
            sum(part, (&self.parts[1], strips), first);
            sum(&self.parts[1], next, second);
        } else {
            sum(part, next, first);
        }
        if self.addend.is_some() {
            return s.enter(
                #[inline(always)]
                || {
                    for c in (0..STRIPS).filter(|&c| c == 0 || strips[c] != strips[0]) {
                        self.write::<S, 1, true>(
                            s,
                            part,
                            self.finish,
                            strips[c],
                            rows.clone(),
                            [&first[c..], &second[c..]],
                        );
                    }
                },
            );
        }
        // Naming each finish, and the usual width, takes the choice out of the loop.
        macro_rules! write {
            ($($finish:pat => $named:expr),+) => {
                match self.finish {
                    $($finish => s.enter(#[inline(always)] || {
                        if self.is_adjacent && strips[STRIPS - 1] != strips[0] && (strips[0] + STRIPS) * LANES <= part.columns().len() {
                            return self.write::<S, STRIPS, false>(s, part, $named, strips[0], rows.clone(), [first, second]);
                        }
                        for c in (0..STRIPS).filter(|&c| c == 0 || strips[c] != strips[0]) {
                            self.write::<S, 1, false>(s, part, $named, strips[c], rows.clone(), [&first[c..], &second[c..]]);
                        }
                    })),+
                }
            };
        }
        write!(
            Finish::Store => Finish::Store,
            Finish::Add => Finish::Add,
            Finish::Gate(Activation::Silu) => Finish::Gate(Activation::Silu),
            Finish::Activate(Activation::GeluTanh) => Finish::Activate(Activation::GeluTanh),
            _ => self.finish
        );
    }

    /// What is added to a row, or to the second part of its gate.
    #[inline(always)]
    fn addend(&self, row: usize, is_second: bool) -> Option<&[f32]> {
        let Addend { values, rows } = self.addend?;
        Some(&values.row(rows[row]? as usize)[if is_second { values.columns / 2 } else { 0 }..])
    }

    /// Writes `C` neighbouring strips. Only a single one may be cut short by the part's end.
    #[inline(always)]
    fn write<S: Simd, const C: usize, const ADDS: bool>(
        &self,
        s: S,
        part: &Part,
        finish: Finish,
        strip: usize,
        rows: Range<usize>,
        totals: [&[Line]; 2],
    ) {
        let mut scales = [[s.splat(0.0); C]; 2];
        let mut biases = [[s.splat(0.0); C]; 2];
        for (index, part) in [
            part,
            if let Finish::Gate(_) = finish {
                &self.parts[1]
            } else {
                part
            },
        ]
        .into_iter()
        .enumerate()
        {
            for c in 0..C {
                scales[index][c] = s.mul(
                    s.load(part.weight.output_scales(strip + c)),
                    s.splat(part.weight.gain),
                );
                biases[index][c] = s.load(
                    part.bias
                        .as_chunks()
                        .0
                        .get(strip + c)
                        .unwrap_or(&[0.0; LANES]),
                );
            }
        }
        let lanes = if C > 1 {
            LANES
        } else {
            LANES.min(part.columns().len() - strip * LANES)
        };
        for (at, row) in rows.enumerate() {
            // SAFETY: these rows of these strips belong to this task alone.
            let out = unsafe { self.out.slice(row, part.column + strip * LANES, C * lanes) };
            let totals = [
                &totals[0][at * STRIPS..][..C],
                &totals[1][at * STRIPS..][..C],
            ];
            for c in 0..C {
                let out = &mut out[c * lanes..][..lanes];
                prefetch(
                    out.as_ptr()
                        .wrapping_add((16 / C + 4) * self.out.stride)
                        .cast(),
                    true,
                );
                let mut value = s.fma(s.load(&totals[0][c].0), scales[0][c], biases[0][c]);
                let column = part.column + (strip + c) * LANES;
                if ADDS
                    && let Some(addend) = self.addend(row, matches!(finish, Finish::Multiply(_)))
                {
                    value = s.add(value, s.load_padded(&addend[column..][..lanes]));
                }
                let value = match finish {
                    Finish::Store => value,
                    Finish::Add => s.add(s.load_padded(out), value),
                    Finish::Activate(activation) => activate(s, activation, value),
                    Finish::Gate(activation) => {
                        let mut second = s.fma(s.load(&totals[1][c].0), scales[1][c], biases[1][c]);
                        if ADDS && let Some(addend) = self.addend(row, true) {
                            second = s.add(second, s.load_padded(&addend[column..][..lanes]));
                        }
                        s.mul(gated(s, activation, second), activate(s, activation, value))
                    }
                    Finish::Multiply(activation) => {
                        s.mul(gated(s, activation, value), s.load_padded(out))
                    }
                    Finish::Scale(activation) => {
                        s.mul(activate(s, activation, value), s.load_padded(out))
                    }
                    Finish::SoftCap(cap) => s.soft_cap(value, 1.0, cap),
                };
                s.store_cut(value, out);
            }
        }
    }
}
