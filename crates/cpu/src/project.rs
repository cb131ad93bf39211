//! Matrix products: cuts a projection into tasks, and writes their results.

use std::ops::Range;

use ops::{Activation, Combine};

use crate::blocks::{BLOCK_LINES, Task};
use crate::input::{self, Input};
use crate::level::with_simd;
use crate::memory::{SharedRows, Tensor};
use crate::packed::Packed;
use crate::rowwise::activate;
use crate::simd::{LANES, Simd, prefetch};
use crate::tile::{self, STRIPS, even_pieces};
use crate::workers::{Line, Workers};

/// Rows in one task. Their activations stay in the second-level cache while the weights stream past.
const TASK_ROWS: usize = 192;
pub const SPACE_LINES: usize = (TASK_ROWS + BLOCK_LINES) * STRIPS;

pub struct Linear {
    pub(crate) parts: Vec<Part>,
    pub(crate) combine: Combine,
    pub(crate) join: bool,
}

pub struct Part {
    pub weight: Packed,
    /// Padded to whole strips, or empty.
    pub bias: Vec<f32>,
    pub column: usize,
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
    Activate(Activation),
    Multiply,
    SoftCap(f32),
}

/// One parallel loop over parts that share their activations.
struct Product<'a> {
    prepared: &'a [u8],
    out: SharedRows<'a>,
    wide: bool,
}

pub fn project(workers: &mut Workers, prepared: &mut [u8], input: Input, linear: &Linear, out: &mut Tensor) {
    let mut first = 0;
    for parts in linear.parts.chunk_by(|_, next| next.reuses_input) {
        let indices = first..first + parts.len();
        first = indices.end;
        input::prepare(workers, input, &parts[0].weight, prepared);
        with_simd!(workers.level, s => multiply(s, workers, prepared, linear, indices, out));
    }
}

fn multiply<S: Simd>(
    s: S,
    workers: &mut Workers,
    prepared: &[u8],
    linear: &Linear,
    parts: Range<usize>,
    out: &mut Tensor,
) {
    let finish = |part: usize| match linear.combine {
        Combine::Plain => Finish::Store,
        Combine::Gate(_) if part == 1 => Finish::Multiply,
        Combine::Activate(activation) | Combine::Gate(activation) => Finish::Activate(activation),
        Combine::SoftCap(cap) => Finish::SoftCap(cap),
    };
    // A gate's two parts write the same columns, so one task does both, in order.
    let together = if matches!(linear.combine, Combine::Gate(_)) { parts.len() } else { 1 };
    let leaders = || parts.clone().step_by(together);
    let strips = |part: usize| linear.parts[part].weight.layout.strips;
    let row_blocks = even_pieces(0..out.rows, TASK_ROWS);
    let plenty = leaders().map(strips).sum::<usize>() * row_blocks.len() >= 2 * STRIPS * workers.threads();
    let wide = plenty && (out.rows <= S::WIDE_ROWS || S::WIDE_ROWS == tile::ROWS);
    let tiles = |part: usize| strips(part).div_ceil(if wide { STRIPS } else { 1 });
    let all_tiles: usize = leaders().map(tiles).sum();
    let product = Product { prepared, out: out.shared_rows(), wide };
    workers.for_each(row_blocks.len() * all_tiles, SPACE_LINES, |task, space| {
        let rows = row_blocks.clone().nth(task / all_tiles).unwrap_or_default();
        let (mut leader, mut tile) = (parts.start, task % all_tiles);
        while tile >= tiles(leader) {
            (leader, tile) = (leader + together, tile - tiles(leader));
        }
        // A tile's strips lie far apart, so that each continues a stream of its own from the tile before.
        let strips: [usize; STRIPS] = std::array::from_fn(|c| tile + c * tiles(leader));
        for index in leader..leader + together {
            let (part, (totals, unpacked)) = (&linear.parts[index], space.split_at_mut(TASK_ROWS * STRIPS));
            let totals = &mut totals[..rows.len() * STRIPS];
            product.sum(s, &part.weight, strips, rows.clone(), totals, unpacked);
            // Naming each finish takes the choice out of the loop.
            macro_rules! write {
                ($finish:expr) => {
                    s.enter(
                        #[inline(always)]
                        || product.write(s, part, $finish, strips, rows.clone(), totals),
                    )
                };
            }
            match finish(index) {
                Finish::Store => write!(Finish::Store),
                Finish::Multiply => write!(Finish::Multiply),
                Finish::Activate(Activation::Silu) => write!(Finish::Activate(Activation::Silu)),
                other => write!(other),
            }
        }
    });
}

impl Product<'_> {
    fn width(&self) -> usize {
        if self.wide { STRIPS } else { 1 }
    }

    fn sum<S: Simd>(
        &self,
        s: S,
        weight: &Packed,
        strips: [usize; STRIPS],
        rows: Range<usize>,
        totals: &mut [Line],
        unpacked: &mut [Line],
    ) {
        // Strips past the end repeat the first, and `write` leaves them out.
        let strips = strips.map(|strip| if strip < weight.layout.strips { strip } else { strips[0] });
        strips.iter().for_each(|&strip| prefetch(weight.output_scales(strip).as_ptr().cast(), true));
        let stride = input::row_bytes(&weight.layout);
        let inputs = &self.prepared[rows.start * stride..rows.end * stride];
        Task { weight, strips: &strips[..self.width()], inputs, rows: rows.len() }.sum(s, totals, unpacked);
    }

    #[inline(always)]
    fn write<S: Simd>(
        &self,
        s: S,
        part: &Part,
        finish: Finish,
        strips: [usize; STRIPS],
        rows: Range<usize>,
        totals: &[Line],
    ) {
        let layout = &part.weight.layout;
        for (c, strip) in strips.into_iter().enumerate().take(self.width()).filter(|&(_, strip)| strip < layout.strips)
        {
            let scale = s.mul(s.load(part.weight.output_scales(strip)), s.splat(part.weight.gain));
            let bias = s.load(part.bias.as_chunks().0.get(strip).unwrap_or(&[0.0; LANES]));
            let lanes = LANES.min(layout.spec.outputs - strip * LANES);
            for (row, totals) in rows.clone().zip(totals.as_chunks::<STRIPS>().0) {
                // SAFETY: these rows of this strip belong to this task alone.
                let out = unsafe { self.out.slice(row, part.column + strip * LANES, lanes) };
                prefetch(out.as_ptr().wrapping_add(12 * self.out.stride).cast(), true);
                let value = s.fma(s.load(&totals[c].0), scale, bias);
                let value = match finish {
                    Finish::Store => value,
                    Finish::Activate(activation) => activate(s, activation, value),
                    Finish::SoftCap(cap) => s.soft_cap(value, 1.0, cap),
                    Finish::Multiply => s.mul(value, s.load_padded(out)),
                };
                s.store_cut(value, out);
            }
        }
    }
}
