//! The machine's roofline: its peak memory bandwidth and arithmetic, to compare the kernels with.

mod arithmetic;

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use arithmetic::Product;
use bytemuck::cast_slice;
use ops::Result;

use crate::Level;
use crate::level::with_simd;
use crate::mapping::Mapping;
use crate::pool::Backoff;
use crate::simd::{CacheLevel, Simd, prefetch};
use crate::workers::{Line, Workers};

/// Several times the caches that the threads can use.
const MIN_BYTES: usize = 512 << 20;
const BYTES_PER_THREAD: usize = 16 << 20;
const TASKS_PER_THREAD: usize = 16;
/// How far ahead a stream is prefetched.
const PREFETCH_LINES: usize = 16;

/// Bytes a second, and operations a second with a multiply and an add counted as two.
#[derive(Clone, Copy, Debug, Default)]
pub struct Roofline {
    pub read: f64,
    pub f32: f64,
    /// The same as `f32` at a level without bf16 products.
    pub bf16: f64,
    pub int16: f64,
    pub int8: f64,
    /// The same as `int8` with VNNI. Without, products of 4-bit codes can be added in 16 bits.
    pub int4: f64,
}

pub struct Probe {
    workers: Workers,
    memory: Mapping,
}

impl Probe {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        let mut memory = Mapping::new(MIN_BYTES.max(threads * BYTES_PER_THREAD))?;
        memory.bytes_mut().fill(1);
        Ok(Self {
            workers: Workers::new(level, threads)?,
            memory,
        })
    }

    /// Measures once, and raises each of `best` that this beats. It leaves nothing else in the
    /// caches.
    pub fn measure(&mut self, best: &mut Roofline) {
        best.read = best.read.max(self.read_bandwidth());
        for (product, best) in [
            (Product::F32, &mut best.f32),
            (Product::Bf16, &mut best.bf16),
            (Product::Int16, &mut best.int16),
            (Product::Int8, &mut best.int8),
            (Product::Int4, &mut best.int4),
        ] {
            *best = best.max(self.operations_per_second(product));
        }
    }

    /// CPUs differ in the streams that suit their prefetchers, so this takes the best of several.
    pub fn read_bandwidth(&mut self) -> f64 {
        let bandwidths = [
            self.read_in_streams::<1>(CacheLevel::L2),
            self.read_in_streams::<2>(CacheLevel::L2),
            self.read_in_streams::<4>(CacheLevel::L1),
            self.read_in_streams::<8>(CacheLevel::L2),
        ];
        bandwidths.into_iter().fold(0.0, f64::max)
    }

    /// The median time of a loop that every thread takes part in, and that does nothing.
    pub fn fork_join_seconds(&mut self) -> f64 {
        let threads = self.workers.threads();
        let mut seconds = [0.0; 101].map(|_| {
            let arrivals = AtomicUsize::new(0);
            let start = Instant::now();
            self.workers.for_each(threads, 0, |_, _| {
                arrivals.fetch_add(1, SeqCst);
                let mut backoff = Backoff::default();
                while arrivals.load(SeqCst) < threads {
                    backoff.wait();
                }
            });
            start.elapsed().as_secs_f64()
        });
        seconds.sort_by(f64::total_cmp);
        seconds[seconds.len() / 2]
    }

    fn read_in_streams<const STREAMS: usize>(&mut self, cache: CacheLevel) -> f64 {
        let level = self.workers.level;
        let tasks = TASKS_PER_THREAD * self.workers.threads();
        let lines = cast_slice::<_, Line>(self.memory.bytes());
        // An odd length keeps the streams in different cache sets and memory banks.
        let stream_len = (lines.len() / (tasks * STREAMS) - 64) | 1;
        let task_len = stream_len * STREAMS;
        let start = Instant::now();
        self.workers.for_each(tasks, 0, |task, _| {
            let share = &lines[task * task_len..][..task_len];
            with_simd!(level, |s| read::<_, STREAMS>(s, share, cache));
        });
        (tasks * task_len * size_of::<Line>()) as f64 / start.elapsed().as_secs_f64()
    }

    fn operations_per_second(&mut self, product: Product) -> f64 {
        let level = self.workers.level;
        let products = AtomicUsize::new(0);
        let tasks = TASKS_PER_THREAD * self.workers.threads();
        let start = Instant::now();
        self.workers.for_each(tasks, 0, |_, _| {
            products.fetch_add(arithmetic::multiply(level, product), SeqCst);
        });
        2.0 * products.into_inner() as f64 / start.elapsed().as_secs_f64()
    }
}

#[inline(always)]
fn read<S: Simd, const STREAMS: usize>(s: S, lines: &[Line], cache: CacheLevel) {
    let mut sum = s.splat(0.0);
    let stream_len = lines.len() / STREAMS;
    for index in 0..stream_len {
        for stream in 0..STREAMS {
            let line = &lines[stream * stream_len + index];
            let ahead = std::ptr::from_ref(line).wrapping_add(PREFETCH_LINES);
            prefetch(ahead.cast(), cache);
            sum = s.add_integers(sum, s.load(&line.0));
        }
    }
    black_box(sum);
}
