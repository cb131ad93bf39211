//! The machine's roofline: its peak memory bandwidth and arithmetic, to compare the kernels with.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::cast_slice;
use ops::{Float, Result};

use crate::Level;
use crate::level::{match_level, with_simd};
use crate::mapping::Mapping;
use crate::simd::{CacheLevel, LANES, Simd, prefetch};
use crate::weights::Codec;
use crate::workers::{Line, Workers};

/// Several times the largest caches that a few cores can use.
const BYTES: usize = 512 << 20;
const TASKS: usize = 256;
const STREAMS: usize = 4;
const STEPS: usize = 30_000;

/// Bytes a second, and operations a second with a multiply and an add counted as two.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roofline {
    pub read: f64,
    pub f32: f64,
    /// The same as `f32` at a level without bf16 products.
    pub bf16: f64,
    pub int8: f64,
    /// The same as `int8`, except on AVX2.
    pub int7: f64,
}

pub struct Probe {
    workers: Workers,
    memory: Mapping,
}

impl Probe {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        let mut memory = Mapping::new(BYTES)?;
        memory.bytes_mut().fill(1);
        Ok(Self {
            workers: Workers::new(level, threads)?,
            memory,
        })
    }

    /// Measures once, and raises each of `best` that this beats.
    pub fn measure(&mut self, best: &mut Roofline) {
        let bf16 = Codec::for_float(Float::Bf16, self.workers.level).operand();
        best.read = best.read.max(self.read_bandwidth());
        best.f32 = best.f32.max(self.operations_per_second(Codec::F32));
        best.bf16 = best.bf16.max(self.operations_per_second(bf16));
        best.int8 = best.int8.max(self.operations_per_second(Codec::Int8));
        best.int7 = best.int7.max(self.operations_per_second(Codec::Int4));
    }

    fn read_bandwidth(&mut self) -> f64 {
        let level = self.workers.level;
        let lines = cast_slice::<_, Line>(self.memory.bytes());
        let start = Instant::now();
        self.workers.for_each(TASKS, 0, |task, _| {
            let share = &lines[task * lines.len() / TASKS..][..lines.len() / TASKS];
            with_simd!(level, |s| read(s, share));
        });
        BYTES as f64 / start.elapsed().as_secs_f64()
    }

    fn operations_per_second(&mut self, codec: Codec) -> f64 {
        let level = self.workers.level;
        let tasks = TASKS / 8;
        let start = Instant::now();
        self.workers
            .for_each(tasks, 0, |_, _| match_level!(level, |s| multiply(s, codec)));
        let instructions = tasks * STEPS * match_level!(level, |s| accumulators(s, codec));
        let products = instructions * LANES * codec.operand().inputs_per_line();
        2.0 * products as f64 / start.elapsed().as_secs_f64()
    }
}

#[inline(always)]
fn read<S: Simd>(s: S, lines: &[Line]) {
    let mut sum = s.splat(0.0);
    let stream_len = lines.len() / STREAMS;
    for index in 0..stream_len {
        for stream in 0..STREAMS {
            prefetch(
                lines
                    .as_ptr()
                    .wrapping_add(stream * stream_len + index + 16)
                    .cast(),
                CacheLevel::L1,
            );
            sum = s.add_integers(sum, s.load(&lines[stream * stream_len + index].0));
        }
    }
    black_box(sum);
}

/// As many as a GEMM tile has.
fn accumulators<S: Simd>(_: S, codec: Codec) -> usize {
    let rows = if codec.operand() == Codec::Int8 {
        S::INTEGER_ROWS
    } else {
        S::FLOAT_ROWS
    };
    if S::WIDE_ROWS >= rows {
        4 * S::WIDE_ROWS
    } else {
        rows
    }
}

fn multiply<S: Simd>(s: S, codec: Codec) {
    #[inline(always)]
    fn run<S: Simd>(s: S, codec: Codec) {
        let count = accumulators(s, codec);
        let operands = black_box([1.0f32; 64]);
        let mut sums: [S::V; 24] = black_box([s.splat(0.0); 24]);
        let weight = black_box(s.splat(1.0));
        for step in 0..STEPS {
            for index in 0..24 {
                if index < count {
                    let input = s.splat(operands[step % 32 + index / (count / 6).max(1)]);
                    sums[index] = match codec {
                        Codec::F32 => s.fma(weight, input, sums[index]),
                        Codec::Bf16 => s.dot_bf16(sums[index], weight, input),
                        Codec::Int4 => s.dot_small_bytes(sums[index], weight, input),
                        _ => s.dot_bytes(sums[index], weight, input),
                    };
                }
            }
        }
        black_box(sums);
    }
    match codec {
        Codec::F32 => s.enter(
            #[inline(always)]
            || run(s, Codec::F32),
        ),
        Codec::Bf16 if S::BF16 => s.enter(
            #[inline(always)]
            || run(s, Codec::Bf16),
        ),
        Codec::Int4 if S::CODE_BIAS != 0 => s.enter(
            #[inline(always)]
            || run(s, Codec::Int4),
        ),
        _ => s.enter(
            #[inline(always)]
            || run(s, Codec::Int8),
        ),
    }
}
