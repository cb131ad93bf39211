//! Matrix products: cuts a projection into tasks, and a task into tiles.

use std::ops::Range;

use bytemuck::Zeroable;
use ops::{Activation, Combine};

use crate::input::{self, ChunkScale, Input};
use crate::layout::Codec;
use crate::level::with_simd;
use crate::memory::{Disjoint, Tensor};
use crate::packed::Packed;
use crate::rowwise::activate;
use crate::simd::{LANES, LINE, Simd, prefetch};
use crate::tile::{self, STRIPS, Tiles, even_pieces, with_codec, with_shape};
use crate::workers::{Line, Workers};

/// Rows in one task. Their activations stay in the second-level cache while the weights stream past.
const TASK_ROWS: usize = 192;
/// Unpacked lines of a strip that all of a task's rows multiply before the next are touched.
const BLOCK_LINES: usize = 256;
/// The same for wide integer tiles, which have so few rows that they need their block in the first-level cache.
const RESIDENT_LINES: usize = 96;
/// Rows in a tile that unpacks its lines in registers. For many rows, they are unpacked once into the cache.
const NARROW_ROWS: usize = 4;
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
    out: Disjoint<'a, f32>,
    out_stride: usize,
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
    let product = Product { prepared, out_stride: out.stride(), out: out.disjoint(), wide };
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
        let (layout, codec) = (&weight.layout, weight.layout.codec);
        // Strips past the end repeat the first, and `write` leaves them out.
        let strips = strips.map(|strip| if strip < layout.strips { strip } else { strips[0] });
        let (codes, groups) = (strips.map(|strip| weight.codes(strip)), strips.map(|strip| weight.groups(strip)));
        let is_integer = codec.operand() == Codec::Int8;
        let most_rows = if is_integer { S::INTEGER_ROWS } else { S::FLOAT_ROWS };
        // While memory is the bound, the fewest passes over the codes are best. Unpacking takes registers from rows.
        let is_narrow = codec.operands_per_line() > 1;
        let tallest = if is_narrow { S::WIDE_ROWS.min(NARROW_ROWS) } else { S::WIDE_ROWS };
        let expanding =
            is_narrow && rows.len() > if is_integer { 2 * NARROW_ROWS } else { tile::ROWS } || layout.spec.runs_on;
        let is_few = rows.len() <= 2 * tallest && tallest > 1 && !expanding;
        let row_tiles = rows.len().div_ceil(if is_few { tallest } else { most_rows });
        let (short, longer) = (rows.len() / row_tiles, rows.len() % row_tiles);
        let is_resident = is_integer && row_tiles >= STRIPS;
        let (chunk_lines, input_stride) = (layout.lines_per_chunk(), input::row_bytes(layout));
        let chunk_operands = chunk_lines * codec.operands_per_line();
        let block_lines = if is_integer && self.wide { RESIDENT_LINES } else { BLOCK_LINES };
        let block_chunks = if row_tiles > 1 || expanding { block_lines / chunk_operands } else { layout.chunks.count };
        let far_shares = (row_tiles / self.width()).clamp(1, 4).ilog2();
        let inputs = self.prepared[rows.start * input_stride..rows.end * input_stride].as_ptr();
        totals.fill(Line::zeroed());
        strips.iter().for_each(|&strip| prefetch(weight.output_scales(strip).as_ptr().cast(), true));
        // Where groups run on between rows, each chunk meets two of a row's groups, and each side gets a pass.
        let blocks = |side| even_pieces(0..layout.chunks.count, block_chunks).map(move |chunks| (side, chunks));
        for (side, chunks) in (0..=usize::from(layout.spec.runs_on)).flat_map(blocks) {
            let block = codes.map(|codes| &codes[chunks.start * chunk_lines * LINE..chunks.end * chunk_lines * LINE]);
            let mut tile = Tiles {
                codes: block.map(<[u8]>::as_ptr),
                groups: groups.map(|groups| {
                    groups[(chunks.start / layout.chunks_per_group + side) * layout.group_bytes()..].as_ptr()
                }),
                inputs,
                input_scales: inputs,
                input_stride,
                indices: 0..0,
                count: row_tiles,
                far: if row_tiles > 1 { block.map(|block| block.as_ptr_range().end) } else { [inputs; STRIPS] },
                far_shares,
                far_bytes: block[0].len() >> far_shares,
                far_step: if row_tiles > 1 {
                    (LINE / if expanding { codec.operands_per_line() } else { 1 }) >> far_shares
                } else {
                    0
                },
                totals: totals.as_mut_ptr(),
                chunks: chunks.len(),
                lines_per_chunk: if expanding { chunk_operands } else { chunk_lines },
                chunks_per_group: layout.chunks_per_group,
                into_group: chunks.start % layout.chunks_per_group,
                group_bytes: layout.group_bytes(),
                scale: layout.scales_groups().then_some(layout.spec.scale),
                offsets_at: layout.spec.form.has_offsets().then_some(layout.offsets_at()),
                zeros_at: layout.zeros_at(),
                zero: weight.zero,
                table: weight.table,
            };
            if expanding {
                for (c, out) in unpacked.chunks_mut(BLOCK_LINES).enumerate().take(self.width()) {
                    with_codec!(S, codec, [F16AsF32 Int4], [Bf16AsF32 Fp8AsF32], |CODEC| {
                        s.enter(#[inline(always)] || tile::expand(s, CODEC, block[c], weight.table, out))
                    });
                    if layout.spec.runs_on {
                        let leads = std::array::from_fn(|lane| weight.lead(strips[c] * LANES + lane));
                        s.enter(
                            #[inline(always)]
                            || tile::keep_side(&mut out[..chunks.len() * chunk_operands], leads, side),
                        );
                    }
                    tile.codes[c] = out.as_ptr().cast();
                }
            }
            let codec = if expanding { codec.operand() } else { codec };
            for (indices, height, first) in
                [(0..longer, short + 1, 0), (longer..row_tiles, short, longer * (short + 1))]
            {
                if indices.is_empty() {
                    continue;
                }
                let row = inputs.wrapping_add(first * input_stride);
                tile.inputs = row.wrapping_add(chunks.start * chunk_operands * 4);
                tile.input_scales =
                    row.wrapping_add(input::codes_bytes(layout) + chunks.start * size_of::<ChunkScale>());
                tile.totals = totals[first * STRIPS..][..indices.len() * height * STRIPS].as_mut_ptr();
                tile.indices = indices;
                with_codec!(S, codec, [F32 F16AsF32 Int8 Int4], [Bf16AsF32 Fp8AsF32], |CODEC| {
                    with_shape!(S, height, self.wide, |R, C| {
                        // SAFETY: every pointer comes from a slice that covers these rows, strips and chunks.
                        s.enter(#[inline(always)] || unsafe {
                            if matches!(CODEC, Codec::Int8) && R <= S::INTEGER_ROWS && is_resident {
                                tile.multiply::<S, R, C>(s, CODEC, true)
                            } else {
                                tile.multiply::<S, R, C>(s, CODEC, false)
                            }
                        })
                    })
                });
            }
        }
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
                let out = unsafe { self.out.slice(row * self.out_stride + part.column + strip * LANES, lanes) };
                prefetch(out.as_ptr().wrapping_add(12 * self.out_stride).cast(), true);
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
