//! Tiles: `R` rows by `C` strips of accumulators, held in registers.

use std::ops::Range;

/// The most strips in a tile.
pub const STRIPS: usize = 4;
/// The most rows in a tile.
pub const ROWS: usize = 6;

/// Cuts a range into the fewest pieces of at most `max_len`, as even as can be.
pub fn split_evenly(
    range: Range<usize>,
    max_len: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = range.len().div_ceil(max_len);
    let min_len = range.len() / count.max(1);
    let num_longer = range.len() % count.max(1);
    (0..count).map(move |piece| {
        let start = range.start + piece * min_len + piece.min(num_longer);
        let len = if piece < num_longer {
            min_len + 1
        } else {
            min_len
        };
        start..start + len
    })
}

/// Some consecutive tiles of one height.
pub struct RowTiles {
    pub indices: Range<usize>,
    pub height: usize,
    pub first_row: usize,
}

impl RowTiles {
    /// The taller tiles, and then those that have one row less.
    #[inline]
    pub fn even(rows: usize, num_tiles: usize) -> [Self; 2] {
        let height = rows / num_tiles;
        let num_taller = rows % num_tiles;
        let taller = Self {
            indices: 0..num_taller,
            height: height + 1,
            first_row: 0,
        };
        let shorter = Self {
            indices: num_taller..num_tiles,
            height,
            first_row: num_taller * (height + 1),
        };
        [taller, shorter]
    }
}

/// Evaluates `$body` with the tile's shape as constants. Shapes that `$simd` has no registers for
/// are not compiled.
macro_rules! with_shape {
    ($simd:ty, $rows:expr, $wide:expr, |$r:ident, $c:ident| $body:expr) => {
        with_shape!(@rows $simd, $rows, $wide, $r, $c, $body, 1 2 3 4 5 6)
    };
    (@rows $simd:ty, $rows:expr, $wide:expr, $r:ident, $c:ident, $body:expr, $($n:literal)+) => {
        match ($rows, $wide) {
            $(
                ($n, true) => if const { $n <= <$simd>::WIDE_ROWS } {
                    const $r: usize = $n;
                    const $c: usize = $crate::gemm::tile::STRIPS;
                    $body
                } else { unreachable!() },
                ($n, false) => if const { $n <= <$simd>::FLOAT_ROWS } {
                    const $r: usize = $n;
                    const $c: usize = 1;
                    $body
                } else { unreachable!() },
            )+
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_shape;

/// Runs `$body` for every row and strip of a tile.
macro_rules! for_each_accumulator {
    ($rows:ident, $strips:ident, |$r:ident, $c:ident| $body:expr) => {
        for $r in 0..$rows {
            for $c in 0..$strips {
                $body;
            }
        }
    };
}
pub(crate) use for_each_accumulator;

/// Evaluates `$body` with `$codec` as a constant. It must be in the first list, or else in the
/// second at a level without bf16 products, or a bf16 codec at a level with them. That level
/// leaves integers to [`Simd::Integers`].
macro_rules! with_codec {
    ($simd:ty, $codec:expr, [$($any:ident),*], [$($plain:ident),*], |$name:ident| $body:expr) => {
        match $codec {
            $(Codec::$any => with_codec!(@if true, $any, $name, $body),)*
            $(Codec::$plain => with_codec!(@if !<$simd>::BF16, $plain, $name, $body),)*
            Codec::Bf16 => with_codec!(@if <$simd>::BF16, Bf16, $name, $body),
            Codec::Fp8AsBf16 => with_codec!(@if <$simd>::BF16, Fp8AsBf16, $name, $body),
            #[allow(unreachable_patterns)]
            _ => unreachable!(),
        }
    };
    (@if $is_compiled:expr, $codec:ident, $name:ident, $body:expr) => {
        if const { $is_compiled } {
            const $name: Codec = Codec::$codec;
            $body
        } else {
            unreachable!()
        }
    };
}
pub(crate) use with_codec;
