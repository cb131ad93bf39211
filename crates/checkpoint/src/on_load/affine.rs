//! Integers of 2 to 6 bits in small groups, with searched scales.
//!
//! A search tries a few grids on a group, rounds the group to each, and fits a scale and offset to
//! those codes by least squares. Eight groups are searched at once, one to a lane, so the
//! loops vectorize and need no horizontal sum.

use std::array::from_fn;

use ops::{Float, Form, Superblock, Weight, WeightSpec, ZeroPoint};

use super::ROUNDER;

const LANES: usize = 8;
const GROUP_SIZE: usize = 32;
const MAX_F16: f32 = 65504.0;

type Lanes = [f32; LANES];

/// K superblocks, which have the fastest kernels, for rows that divide into them.
pub fn spec(bits: u8, outputs: usize, inputs: usize) -> WeightSpec {
    let (superblock, form) = match bits {
        2 => (Superblock::Q2K, Form::with_offsets(2)),
        3 => (Superblock::Q3K, Form::symmetric(3)),
        5 => (Superblock::Q5K, Form::symmetric(5)),
        6 => (Superblock::Q6K, Form::symmetric(6)),
        _ => unreachable!("no method has {bits}-bit groups"),
    };
    if inputs.is_multiple_of(Superblock::INPUTS) {
        WeightSpec::in_superblocks(outputs, inputs, superblock)
    } else {
        WeightSpec::quantized(outputs, inputs, form, GROUP_SIZE, Float::F16)
    }
}

pub fn append_row(row: &[f32], _absmax: f32, weight: &mut Weight) {
    match weight.spec.superblock {
        Some(superblock) => {
            for values in row.chunks(Superblock::INPUTS) {
                append_superblock(values, superblock, weight);
            }
        }
        None => {
            for values in row.chunks(LANES * weight.spec.group) {
                append_groups(values, weight);
            }
        }
    }
}

fn append_groups(values: &[f32], weight: &mut Weight) {
    let groups = Groups::new(values, &weight.spec);
    let found = groups.search();
    let grid = Grid {
        scale: found.scale.map(to_f16),
        offset: found.offset.map(to_f16),
    };
    groups.append(&grid, &grid, weight);
}

/// The largest scale and offset set the upper level. Each group then takes the best of the
/// multiples on either side of its own.
fn append_superblock(values: &[f32], superblock: Superblock, weight: &mut Weight) {
    let spec = weight.spec;
    let search = |values| {
        let groups = Groups::new(values, &spec);
        let grid = groups.search();
        (groups, grid)
    };
    let parts: Vec<_> = values.chunks(LANES * spec.group).map(search).collect();
    let lowest = f32::from(*superblock.scales().start());
    let highest = f32::from(*superblock.scales().end());
    let farthest = if lowest < 0.0 { lowest } else { highest };
    let unit = |lanes: fn(&Grid) -> Lanes| {
        let values = parts.iter().flat_map(|(_, grid)| lanes(grid));
        to_f16(values.fold(0.0, larger_magnitude) / farthest)
    };
    let scale_unit = unit(|grid| grid.scale);
    let offset_unit = unit(|grid| grid.offset);
    let neighbours = |values: Lanes, unit: f32| {
        [-0.5, 0.5].map(|side| {
            values.map(|value| round((value * reciprocal(unit) + side).clamp(lowest, highest)))
        })
    };
    let multiplied_out = |multiples: &Grid| Grid {
        scale: multiples.scale.map(|multiple| multiple * scale_unit),
        offset: multiples.offset.map(|multiple| multiple * offset_unit),
    };
    let num_offsets = if spec.form.has_offsets() { 2 } else { 1 };
    for (groups, found) in &parts {
        let mut best = Best::new();
        for scale in neighbours(found.scale, scale_unit) {
            for &offset in &neighbours(found.offset, offset_unit)[..num_offsets] {
                let multiples = Grid { scale, offset };
                best.consider(&multiples, groups.error(&multiplied_out(&multiples)));
            }
        }
        groups.append(&multiplied_out(&best.grid), &best.grid, weight);
    }
    weight.super_scales.push(scale_unit);
    if spec.form.has_offsets() {
        weight.super_offsets.push(offset_unit);
    }
}

/// For each lane, the values `level * scale + offset`. A level is a code minus the zero point.
#[derive(Clone, Copy, Default)]
struct Grid {
    scale: Lanes,
    offset: Lanes,
}

/// For each lane, the grid with the least error so far.
struct Best {
    grid: Grid,
    error: Lanes,
}

impl Best {
    fn new() -> Self {
        Self {
            grid: Grid::default(),
            error: [f32::INFINITY; LANES],
        }
    }

    fn consider(&mut self, grid: &Grid, error: Lanes) {
        let choose = |new: Lanes, old: Lanes| {
            from_fn(|i| {
                if error[i] < self.error[i] {
                    new[i]
                } else {
                    old[i]
                }
            })
        };
        *self = Self {
            grid: Grid {
                scale: choose(grid.scale, self.grid.scale),
                offset: choose(grid.offset, self.grid.offset),
            },
            error: choose(error, self.error),
        };
    }
}

/// Up to eight consecutive groups, transposed.
struct Groups {
    values: [Lanes; GROUP_SIZE],
    /// One for a value, and zero for padding.
    mask: [Lanes; GROUP_SIZE],
    group_size: usize,
    num_values: usize,
    min_level: f32,
    max_level: f32,
    has_offsets: bool,
}

impl Groups {
    fn new(row: &[f32], spec: &WeightSpec) -> Self {
        let zero = match spec.form {
            Form::Affine {
                zero: ZeroPoint::Fixed(zero),
                ..
            } => f32::from(zero),
            _ => 0.0,
        };
        let mut values = [[0.0; LANES]; GROUP_SIZE];
        let mut mask = values;
        for (lane, group) in row.chunks(spec.group).enumerate() {
            for (index, &value) in group.iter().enumerate() {
                values[index][lane] = value;
                mask[index][lane] = 1.0;
            }
        }
        Self {
            values,
            mask,
            group_size: spec.group,
            num_values: row.len(),
            min_level: -zero,
            max_level: ((1 << spec.form.bits()) - 1) as f32 - zero,
            has_offsets: spec.form.has_offsets(),
        }
    }

    #[inline(always)]
    fn fold(&self, combine: impl Fn(f32, f32) -> f32) -> Lanes {
        let mut result = [0.0; LANES];
        for values in &self.values[..self.group_size] {
            result = from_fn(|i| combine(result[i], values[i]));
        }
        result
    }

    /// Calls `visit` with each position's mask, values and nearest levels.
    #[inline(always)]
    fn for_each_rounded(&self, grid: &Grid, mut visit: impl FnMut(&Lanes, &Lanes, Lanes)) {
        let factor = grid.scale.map(reciprocal);
        let rows = self.mask.iter().zip(&self.values);
        for (mask, values) in rows.take(self.group_size) {
            let levels = from_fn(|i| {
                let level = (values[i] - grid.offset[i]) * factor[i];
                round(smaller(larger(level, self.min_level), self.max_level))
            });
            visit(mask, values, levels);
        }
    }

    fn error(&self, grid: &Grid) -> Lanes {
        let mut sum = [0.0; LANES];
        self.for_each_rounded(grid, |mask, values, levels| {
            sum = from_fn(|i| {
                let difference = levels[i] * grid.scale[i] + grid.offset[i] - values[i];
                sum[i] + mask[i] * difference * difference
            });
        });
        sum
    }

    fn search(&self) -> Grid {
        if self.has_offsets {
            self.search_with_offsets()
        } else {
            self.search_symmetric()
        }
    }

    /// The lowest level reaches farthest, so the largest value is tried at places around it.
    fn search_symmetric(&self) -> Grid {
        let peak = self.fold(larger_magnitude);
        let step = 0.2 - 0.01 * self.min_level;
        let mut best = Best::new();
        for steps in [-2.0, -1.0, 0.0, 1.0, 2.0, 3.0, 4.0, 5.0] {
            let mut grid = Grid {
                scale: peak.map(|peak| peak / (self.min_level + steps * step)),
                offset: [0.0; LANES],
            };
            let mut level_squares = [0.0; LANES];
            let mut products = [0.0; LANES];
            self.for_each_rounded(&grid, |mask, values, levels| {
                let kept: Lanes = from_fn(|i| mask[i] * levels[i]);
                level_squares = from_fn(|i| level_squares[i] + kept[i] * levels[i]);
                products = from_fn(|i| products[i] + kept[i] * values[i]);
            });
            grid.scale = from_fn(|i| products[i] * reciprocal(level_squares[i]));
            // This leaves out the values' own squares, which are the same for every grid.
            best.consider(&grid, from_fn(|i| -grid.scale[i] * products[i]));
        }
        best.grid
    }

    /// Each end of a group's range is tried on, within and beyond the last level.
    fn search_with_offsets(&self) -> Grid {
        const MARGINS: [f32; 3] = [-0.3, 0.0, 0.3];
        let lowest = self.fold(smaller);
        let highest = self.fold(larger);
        let mut best = Best::new();
        for below in MARGINS {
            for above in MARGINS {
                let steps = self.max_level + below + above;
                let scale: Lanes = from_fn(|i| (highest[i] - lowest[i]) / steps);
                let offset = from_fn(|i| lowest[i] + below * scale[i]);
                let (grid, error) = self.refit(&Grid { scale, offset });
                best.consider(&grid, error);
            }
        }
        self.refit(&best.grid).0
    }

    /// The best grid for the levels that this one gives, and its error less the values' squares.
    /// Offsets stay at or below zero, since a superblock's all have one sign.
    fn refit(&self, grid: &Grid) -> (Grid, Lanes) {
        let mut total = [0.0; LANES];
        let mut value_sum = [0.0; LANES];
        let mut level_sum = [0.0; LANES];
        let mut level_squares = [0.0; LANES];
        let mut products = [0.0; LANES];
        self.for_each_rounded(grid, |mask, values, levels| {
            let kept: Lanes = from_fn(|i| mask[i] * levels[i]);
            total = from_fn(|i| total[i] + mask[i]);
            value_sum = from_fn(|i| value_sum[i] + mask[i] * values[i]);
            level_sum = from_fn(|i| level_sum[i] + kept[i]);
            level_squares = from_fn(|i| level_squares[i] + kept[i] * levels[i]);
            products = from_fn(|i| products[i] + kept[i] * values[i]);
        });
        let offset: Lanes = from_fn(|i| {
            let determinant = total[i] * level_squares[i] - level_sum[i] * level_sum[i];
            let numerator = value_sum[i] * level_squares[i] - products[i] * level_sum[i];
            // Where all levels are equal, they say nothing of the offset.
            let is_determined = determinant > 1e-5 * total[i] * level_squares[i];
            let fitted = numerator / determinant;
            smaller(
                if is_determined {
                    fitted
                } else {
                    grid.offset[i]
                },
                0.0,
            )
        });
        let remainder: Lanes = from_fn(|i| products[i] - offset[i] * level_sum[i]);
        let scale: Lanes = from_fn(|i| larger(remainder[i], 0.0) * reciprocal(level_squares[i]));
        let error = from_fn(|i| {
            offset[i] * (offset[i] * total[i] - 2.0 * value_sum[i]) - scale[i] * remainder[i]
        });
        (Grid { scale, offset }, error)
    }

    /// Appends the codes on `grid`, and the scales and offsets as they are `stored`.
    fn append(&self, grid: &Grid, stored: &Grid, weight: &mut Weight) {
        let mut codes = [0; LANES * GROUP_SIZE];
        let mut index = 0;
        self.for_each_rounded(grid, |_, _, levels| {
            for (lane, level) in levels.into_iter().enumerate() {
                let code = (level - self.min_level + ROUNDER).to_bits() as u8;
                codes[lane * self.group_size + index] = code;
            }
            index += 1;
        });
        let num_groups = self.num_values.div_ceil(self.group_size);
        weight.codes.extend(&codes[..self.num_values]);
        weight.scales.extend(&stored.scale[..num_groups]);
        if self.has_offsets {
            weight.offsets.extend(&stored.offset[..num_groups]);
        }
    }
}

fn round(value: f32) -> f32 {
    (value + ROUNDER) - ROUNDER
}

fn to_f16(value: f32) -> f32 {
    Float::F16.round(value.clamp(-MAX_F16, MAX_F16))
}

/// Zero where it would overflow.
fn reciprocal(value: f32) -> f32 {
    if value.abs() > 1e-30 {
        1.0 / value
    } else {
        0.0
    }
}

/// One instruction, unlike `f32::max`.
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn larger_magnitude(a: f32, b: f32) -> f32 {
    if a.abs() > b.abs() { a } else { b }
}
