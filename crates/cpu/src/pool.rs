//! A fork-join thread pool with work stealing, which runs one parallel loop at a time.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ops::{Result, error};

/// How long idle workers spin. Long enough to bridge the gap between two steps, and short enough
/// that an idle server takes no CPU.
const SPIN_TIME: Duration = Duration::from_millis(2);

/// Keeps a value on cache lines of its own.
#[repr(align(128))]
#[derive(Default)]
pub struct CachePadded<T>(pub T);

/// Spins at first, then yields to other threads, so that waiting stays cheap when cores are
/// oversubscribed.
#[derive(Default)]
pub struct Backoff(u32);

impl Backoff {
    /// Returns whether it has begun to yield.
    pub fn wait(&mut self) -> bool {
        self.0 = self.0.saturating_add(1);
        let yielding = self.0 > 1000;
        if yielding {
            std::thread::yield_now()
        } else {
            std::hint::spin_loop()
        }
        yielding
    }
}

struct ParallelLoop<'a> {
    tasks: usize,
    run: &'a (dyn Fn(usize, usize) + Sync),
}

#[derive(Default)]
struct PoolControl {
    /// Rises with each job.
    generation: AtomicUsize,
    /// Null unless a job is open.
    job: AtomicPtr<()>,
    /// Workers that may be looking at the job.
    active_workers: AtomicUsize,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    stop: AtomicBool,
}

struct PoolState {
    control: CachePadded<PoolControl>,
    /// The next task in each thread's share. Neighbouring tasks stay on one thread, which lets it
    /// prefetch.
    cursors: Vec<CachePadded<AtomicUsize>>,
}

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
}

impl PoolState {
    /// Runs this thread's share, and then steals what is left of the others'.
    fn work(&self, job: &ParallelLoop, thread: usize) {
        let threads = self.cursors.len();
        let drain = || {
            for owner in (thread..threads).chain(0..thread) {
                let cursor = &self.cursors[owner].0;
                let end = job.tasks * (owner + 1) / threads;
                while cursor.load(Relaxed) < end {
                    let task = cursor.fetch_add(1, Relaxed);
                    if task < end {
                        (job.run)(task, thread);
                    }
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(drain)).is_err() {
            self.control.0.panicked.store(true, SeqCst);
        }
    }

    fn worker_loop(&self, thread: usize) {
        let control = &self.control.0;
        let mut last_generation = 0;
        while !control.stop.load(SeqCst) {
            let mut backoff = Backoff::default();
            let mut idle_since = None;
            while control.generation.load(SeqCst) == last_generation {
                if backoff.wait()
                    && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME
                {
                    control.sleepers.fetch_add(1, SeqCst);
                    if control.generation.load(SeqCst) == last_generation {
                        std::thread::park();
                    }
                    control.sleepers.fetch_sub(1, SeqCst);
                }
            }
            last_generation = control.generation.load(SeqCst);
            control.active_workers.fetch_add(1, SeqCst);
            // SAFETY: `for_each` clears the pointer and then waits until no worker is active, so
            // the job outlives this.
            if let Some(job) = unsafe { control.job.load(SeqCst).cast::<ParallelLoop>().as_ref() } {
                self.work(job, thread);
            }
            control.active_workers.fetch_sub(1, SeqCst);
        }
    }
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let cursors = (0..threads).map(|_| CachePadded::default()).collect();
        let mut pool = Self {
            shared: Arc::new(PoolState {
                control: CachePadded::default(),
                cursors,
            }),
            workers: Vec::new(),
        };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let spawned = std::thread::Builder::new()
                .name(format!("kernel-{thread}"))
                .spawn(move || shared.worker_loop(thread));
            pool.workers.push(spawned.map_err(|cause| {
                error!(
                    "out-of-threads",
                    "cannot start {threads} threads ({cause}); lower TOKENMILL_THREADS"
                )
            })?);
        }
        Ok(pool)
    }

    /// Calls `run(task, thread)` for every task. A worker that is slow to wake is not waited for.
    pub fn for_each(&mut self, tasks: usize, run: &(dyn Fn(usize, usize) + Sync)) {
        if tasks <= 1 || self.workers.is_empty() {
            for task in 0..tasks {
                run(task, 0);
            }
            return;
        }
        let control = &self.shared.control.0;
        let cursors = &self.shared.cursors;
        for (thread, cursor) in cursors.iter().enumerate() {
            cursor.0.store(tasks * thread / cursors.len(), Relaxed);
        }
        let job = ParallelLoop { tasks, run };
        control
            .job
            .store((&raw const job).cast_mut().cast(), SeqCst);
        self.wake();
        self.shared.work(&job, 0);
        control.job.store(std::ptr::null_mut(), SeqCst);
        let mut backoff = Backoff::default();
        while control.active_workers.load(SeqCst) > 0 {
            backoff.wait();
        }
        assert!(!control.panicked.load(SeqCst), "a kernel panicked");
    }

    fn wake(&self) {
        let control = &self.shared.control.0;
        control.generation.fetch_add(1, SeqCst);
        if control.sleepers.load(SeqCst) > 0 {
            for worker in &self.workers {
                worker.thread().unpark();
            }
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.control.0.stop.store(true, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            worker.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_whether_workers_spin_or_sleep() {
        let mut pool = ThreadPool::new(4).unwrap();
        for tasks in 0..300 {
            if tasks % 50 == 0 {
                std::thread::sleep(SPIN_TIME * 3);
            }
            let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
            pool.for_each(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
        }
    }

    #[test]
    #[should_panic(expected = "a kernel panicked")]
    fn a_panic_reaches_the_caller() {
        ThreadPool::new(3)
            .unwrap()
            .for_each(9, &|task, _| assert_ne!(task, 7));
    }
}
