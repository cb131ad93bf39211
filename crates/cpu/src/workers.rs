//! The pool's threads, each with scratch space of its own.

use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use ops::Result;

use crate::Level;
use crate::pool::{Padded, Pool};
use crate::simd::LANES;

/// One aligned vector.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Line(pub [f32; LANES]);

pub struct Workers {
    pub level: Level,
    pool: Arc<Mutex<Pool>>,
    spaces: Vec<Padded<Mutex<Vec<Line>>>>,
}

impl Workers {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        Ok(Self {
            level,
            pool: Arc::new(Pool::new(threads)?.into()),
            spaces: (0..threads).map(|_| Padded::default()).collect(),
        })
    }

    pub fn use_threads_of(&mut self, other: &Self) {
        self.pool = other.pool.clone();
        self.spaces.resize_with(other.threads(), Padded::default);
    }

    pub fn threads(&self) -> usize {
        self.spaces.len()
    }

    /// Calls `run` with each task and `lines` vectors of space, which hold whatever an earlier task
    /// left.
    pub fn for_each(
        &mut self,
        tasks: usize,
        lines: usize,
        run: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        let spaces = &self.spaces;
        self.pool
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .for_each(tasks, &|task, thread| {
                let mut space = spaces[thread]
                    .0
                    .lock()
                    .unwrap_or_else(PoisonError::into_inner);
                if space.len() < lines {
                    *space = vec![Line::zeroed(); lines];
                }
                run(task, &mut space[..lines]);
            });
    }

    /// Calls `run` with each row, in tasks long enough to be worth another core's time.
    pub fn for_each_row(
        &mut self,
        rows: usize,
        lines: usize,
        run: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        const ROWS: usize = 4;
        self.for_each(rows.div_ceil(ROWS), lines, |task, space| {
            (task * ROWS..rows.min((task + 1) * ROWS)).for_each(|row| run(row, space));
        });
    }
}
