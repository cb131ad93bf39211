//! A GEMM's epilogue: scales, biases, LoRA, activations and the residual, applied as a tile is
//! written.

use std::ops::Range;

use ops::{Activation, Addend, Epilogue};

use super::linear::PackedPart;
use super::schedule::ColumnTile;
use super::tile::STRIPS;
use crate::activation::{activate, activate_up};
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::tensor::{CpuTensor, SharedRows};
use crate::workers::Line;

/// An [`Epilogue`], as one pass over the input applies it.
#[derive(Clone, Copy)]
pub enum TileEpilogue {
    Store,
    Add,
    Activate(Activation),
    /// `gate` and `up` at once.
    Gate(Activation),
    /// `up` alone, where an earlier pass has written the activated `gate`.
    MultiplyUp(Activation),
    Scale(Activation),
    SoftCap(f32),
}

impl TileEpilogue {
    /// For the pass with this index, which takes `num_parts` of the layer's parts.
    pub fn new(epilogue: Epilogue, pass: usize, num_parts: usize) -> Self {
        match epilogue {
            Epilogue::Plain => Self::Store,
            Epilogue::Add => Self::Add,
            Epilogue::Gate(activation) if num_parts == 2 => Self::Gate(activation),
            Epilogue::Gate(activation) if pass == 1 => Self::MultiplyUp(activation),
            Epilogue::Activate(activation) | Epilogue::Gate(activation) => {
                Self::Activate(activation)
            }
            Epilogue::Scale(activation) => Self::Scale(activation),
            Epilogue::SoftCap(cap) => Self::SoftCap(cap),
        }
    }
}

/// Where and how one group's pass writes.
pub struct Output<'a> {
    pub epilogue: TileEpilogue,
    pub parts: &'a [PackedPart],
    pub addend: Option<&'a Addend<'a, CpuTensor>>,
    pub out: &'a SharedRows<'a>,
}

/// A tile's sums, with [`STRIPS`] vectors a row.
#[derive(Clone, Copy)]
pub struct Totals<'a> {
    pub main: &'a [Line],
    /// Only for [`TileEpilogue::Gate`], where `main` is `gate`.
    pub up: &'a [Line],
}

impl Totals<'_> {
    #[inline(always)]
    fn skip_strips(self, count: usize) -> Self {
        Self {
            main: &self.main[count..],
            up: &self.up[count..],
        }
    }
}

/// What turns the totals of `C` strips into outputs.
struct ScaleAndBias<S: Simd, const C: usize> {
    scale: [S::V; C],
    bias: [S::V; C],
}

impl<S: Simd, const C: usize> ScaleAndBias<S, C> {
    #[inline(always)]
    fn load(s: S, part: &PackedPart, first_strip: usize) -> Self {
        let mut scale = [s.splat(0.0); C];
        let mut bias = [s.splat(0.0); C];
        let biases = part.bias.as_chunks().0;
        for c in 0..C {
            let output_scales = s.load(part.weight.output_scales(first_strip + c));
            scale[c] = s.mul(output_scales, s.splat(part.weight.global_scale));
            bias[c] = s.load(biases.get(first_strip + c).unwrap_or(&[0.0; LANES]));
        }
        Self { scale, bias }
    }
}

impl Output<'_> {
    /// `is_adjacent` says that the tile's strips are neighbours.
    #[inline(always)]
    pub fn write_tile<S: Simd>(
        &self,
        s: S,
        tile: ColumnTile,
        is_adjacent: bool,
        rows: Range<usize>,
        totals: Totals,
    ) {
        if self.addend.is_some() {
            return s.enter(
                #[inline(always)]
                || self.write_each_strip::<S, true>(s, self.epilogue, &tile, rows, totals),
            );
        }
        let ColumnTile { part, strips } = tile;
        let is_full = is_adjacent
            && strips[STRIPS - 1] != strips[0]
            && (strips[0] + STRIPS) * LANES <= part.columns().len();
        macro_rules! write_with {
            ($epilogue:expr) => {
                s.enter(
                    #[inline(always)]
                    || {
                        if is_full {
                            self.write::<S, STRIPS, false>(
                                s, $epilogue, part, strips[0], rows, totals,
                            )
                        } else {
                            self.write_each_strip::<S, false>(s, $epilogue, &tile, rows, totals)
                        }
                    },
                )
            };
        }
        // The common epilogues are compiled as constants, which takes the choice out of the loop.
        use {
            Activation::{GeluTanh, Silu},
            TileEpilogue::{Activate, Add, Gate, Store},
        };
        match self.epilogue {
            Store => write_with!(Store),
            Add => write_with!(Add),
            Gate(Silu) => write_with!(Gate(Silu)),
            Activate(GeluTanh) => write_with!(Activate(GeluTanh)),
            other => write_with!(other),
        }
    }

    #[inline(always)]
    fn write_each_strip<S: Simd, const HAS_ADDEND: bool>(
        &self,
        s: S,
        epilogue: TileEpilogue,
        tile: &ColumnTile,
        rows: Range<usize>,
        totals: Totals,
    ) {
        let ColumnTile { part, strips } = tile;
        for c in (0..STRIPS).filter(|&c| c == 0 || strips[c] != strips[0]) {
            let totals = totals.skip_strips(c);
            self.write::<S, 1, HAS_ADDEND>(s, epilogue, part, strips[c], rows.clone(), totals);
        }
    }

    /// What LoRA adds to a row, or to its `up` half.
    #[inline(always)]
    fn addend(&self, row: usize, is_up: bool) -> Option<&[f32]> {
        let Addend { values, rows } = self.addend?;
        let first_column = if is_up { values.columns / 2 } else { 0 };
        Some(&values.row(rows[row]? as usize)[first_column..])
    }

    /// Writes `C` neighbouring strips. Only a single one may be cut short by the part's end.
    #[inline(always)]
    fn write<S: Simd, const C: usize, const HAS_ADDEND: bool>(
        &self,
        s: S,
        epilogue: TileEpilogue,
        part: &PackedPart,
        strip: usize,
        rows: Range<usize>,
        totals: Totals,
    ) {
        let up_part = match epilogue {
            TileEpilogue::Gate(_) => &self.parts[1],
            _ => part,
        };
        let main = ScaleAndBias::<S, C>::load(s, part, strip);
        let up = ScaleAndBias::<S, C>::load(s, up_part, strip);
        let is_up = matches!(epilogue, TileEpilogue::MultiplyUp(_));
        let lanes = if C > 1 {
            LANES
        } else {
            LANES.min(part.columns().len() - strip * LANES)
        };
        for (index, row) in rows.enumerate() {
            // SAFETY: these rows of these strips belong to this task alone.
            let out = unsafe { self.out.slice(row, part.column + strip * LANES, C * lanes) };
            let main_totals = &totals.main[index * STRIPS..][..C];
            let up_totals = &totals.up[index * STRIPS..][..C];
            for c in 0..C {
                let out = &mut out[c * lanes..][..lanes];
                let later_row = out.as_ptr().wrapping_add((16 / C + 4) * self.out.stride);
                prefetch(later_row.cast(), CacheLevel::L1);
                let mut value = s.fma(s.load(&main_totals[c].0), main.scale[c], main.bias[c]);
                let column = part.column + (strip + c) * LANES;
                if HAS_ADDEND && let Some(addend) = self.addend(row, is_up) {
                    value = s.add(value, s.load_padded(&addend[column..][..lanes]));
                }
                let value = match epilogue {
                    TileEpilogue::Store => value,
                    TileEpilogue::Add => s.add(s.load_padded(out), value),
                    TileEpilogue::Activate(activation) => activate(s, activation, value),
                    TileEpilogue::Gate(activation) => {
                        let mut up_value = s.fma(s.load(&up_totals[c].0), up.scale[c], up.bias[c]);
                        if HAS_ADDEND && let Some(addend) = self.addend(row, true) {
                            up_value = s.add(up_value, s.load_padded(&addend[column..][..lanes]));
                        }
                        s.mul(
                            activate_up(s, activation, up_value),
                            activate(s, activation, value),
                        )
                    }
                    TileEpilogue::MultiplyUp(activation) => {
                        s.mul(activate_up(s, activation, value), s.load_padded(out))
                    }
                    TileEpilogue::Scale(activation) => {
                        s.mul(activate(s, activation, value), s.load_padded(out))
                    }
                    TileEpilogue::SoftCap(cap) => s.soft_cap(value, 1.0, cap),
                };
                s.store_partial(value, out);
            }
        }
    }
}
