//! The pool's threads, each with scratch memory of its own.

use std::sync::{Arc, Mutex, PoisonError};

use bytemuck::{Pod, Zeroable};
use ops::Result;

use crate::Level;
use crate::pool::{CachePadded, ThreadPool};
use crate::simd::LANES;
use crate::trace;

/// One aligned vector, which fills a cache line.
#[repr(C, align(64))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Line(pub [f32; LANES]);

pub struct Workers {
    pub level: Level,
    pool: Arc<Mutex<ThreadPool>>,
    scratch: Vec<CachePadded<Mutex<Vec<Line>>>>,
}

impl Workers {
    pub fn new(level: Level, threads: usize) -> Result<Self> {
        Ok(Self {
            level,
            pool: Arc::new(ThreadPool::new(threads)?.into()),
            scratch: (0..threads).map(|_| CachePadded::default()).collect(),
        })
    }

    pub fn use_threads_of(&mut self, other: &Self) {
        self.pool = other.pool.clone();
        self.scratch
            .resize_with(other.scratch.len(), CachePadded::default);
    }

    /// The threads to cut work for.
    pub fn threads(&self) -> usize {
        trace::simulated_threads().unwrap_or(self.scratch.len())
    }

    /// Calls `run` with each task and `scratch_lines` vectors of scratch, which hold whatever an
    /// earlier task left.
    pub fn for_each(
        &mut self,
        tasks: usize,
        scratch_lines: usize,
        run: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        let scratch = &self.scratch;
        let run = |task: usize, thread: usize| {
            let mut scratch = scratch[thread]
                .0
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            if scratch.len() < scratch_lines {
                *scratch = vec![Line::zeroed(); scratch_lines];
            }
            run(task, &mut scratch[..scratch_lines]);
        };
        if trace::simulated_threads().is_some() {
            return trace::record_loop(tasks, &run);
        }
        let mut pool = self.pool.lock().unwrap_or_else(PoisonError::into_inner);
        pool.for_each(tasks, &run);
    }

    /// Calls `run` with each row, in tasks long enough to be worth another core's time.
    pub fn for_each_row(
        &mut self,
        rows: usize,
        scratch_lines: usize,
        run: impl Fn(usize, &mut [Line]) + Sync,
    ) {
        const MAX_TASK_ROWS: usize = 4;
        const TASKS_PER_THREAD: usize = 4;
        let task_rows = if rows <= MAX_TASK_ROWS {
            MAX_TASK_ROWS
        } else {
            (rows / (TASKS_PER_THREAD * self.threads())).clamp(1, MAX_TASK_ROWS)
        };
        self.for_each(rows.div_ceil(task_rows), scratch_lines, |task, scratch| {
            for row in task * task_rows..rows.min((task + 1) * task_rows) {
                run(row, scratch);
            }
        });
    }
}
