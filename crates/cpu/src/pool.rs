//! A fork-join thread pool with work stealing, which runs one parallel loop at a time.
//!
//! Threads form *teams*, each with cache lines of its own. So no line is written by all threads,
//! a thief skips a finished team with one read, and a small loop wakes only the threads it needs.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, fence};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ops::{Result, error};

/// How long idle workers spin. Long enough to bridge the gap between two steps, and short enough
/// that an idle server takes no CPU.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// A set of a team's members fits a byte.
const TEAM_SIZE: usize = u8::BITS as usize;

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

/// How a loop's tasks are dealt out. Each thread starts on a run of neighbouring tasks, which lets
/// it prefetch, and then steals from the front of the others' runs.
#[derive(Clone, Copy)]
pub struct Shares {
    tasks: usize,
    /// The threads that take part.
    pub threads: usize,
}

impl Shares {
    pub fn new(tasks: usize, threads: usize) -> Self {
        Self {
            tasks,
            threads: threads.min(tasks),
        }
    }

    pub fn of(self, owner: usize) -> Range<usize> {
        self.tasks * owner / self.threads..self.tasks * (owner + 1) / self.threads
    }

    /// The owners of the shares that `thread` takes from, in order.
    pub fn steal_order(self, thread: usize) -> impl Iterator<Item = usize> {
        self.teams_from(thread)
            .flat_map(move |team| self.members_from(team, thread))
    }

    fn num_teams(self) -> usize {
        self.threads.div_ceil(TEAM_SIZE)
    }

    fn members(self, team: usize) -> Range<usize> {
        team * TEAM_SIZE..self.threads.min((team + 1) * TEAM_SIZE)
    }

    fn teams_from(self, thread: usize) -> impl Iterator<Item = usize> {
        rotated(0..self.num_teams(), thread / TEAM_SIZE)
    }

    /// Thieves start at different members, so that they do not all meet at one.
    fn members_from(self, team: usize, thread: usize) -> impl Iterator<Item = usize> {
        rotated(self.members(team), thread % TEAM_SIZE)
    }
}

fn rotated(range: Range<usize>, offset: usize) -> impl Iterator<Item = usize> {
    let first = range.end.min(range.start + offset);
    (first..range.end).chain(range.start..first)
}

struct ParallelLoop<'a> {
    shares: Shares,
    /// Tasks are numbered across loops, so that no cursor has to be reset.
    first_ticket: u64,
    run: &'a (dyn Fn(usize, usize) + Sync),
}

/// What a team's idle members spin on.
#[derive(Default)]
struct Invitation {
    /// The number of the team's latest loop, over a byte with a bit for each member that it needs.
    signal: AtomicU64,
    /// Null unless a loop is open.
    job: AtomicPtr<()>,
    /// A bit for each member that may be parked.
    sleepers: AtomicU8,
}

#[derive(Default)]
struct Team {
    invitation: CachePadded<Invitation>,
    /// Members that may be looking at the loop.
    active: CachePadded<AtomicUsize>,
    /// The first ticket of the last loop in which all of the members' tasks were taken.
    drained: CachePadded<AtomicU64>,
}

struct PoolState {
    teams: Vec<Team>,
    /// For each thread's share, the ticket after the last that was taken.
    cursors: Vec<CachePadded<AtomicU64>>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

pub struct ThreadPool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    num_loops: u64,
    next_ticket: u64,
}

impl PoolState {
    /// Runs this thread's share, and then steals. Every task has been taken when it returns.
    fn work(&self, job: &ParallelLoop, thread: usize) {
        let shares = job.shares;
        let drain = || {
            for team in shares.teams_from(thread) {
                let drained = &self.teams[team].drained.0;
                let has_other_teams = shares.num_teams() > 1;
                if has_other_teams && drained.load(SeqCst) == job.first_ticket {
                    continue;
                }
                for owner in shares.members_from(team, thread) {
                    self.drain_share(job, owner, thread);
                }
                if has_other_teams && drained.load(Relaxed) != job.first_ticket {
                    drained.store(job.first_ticket, Release);
                }
            }
        };
        if catch_unwind(AssertUnwindSafe(drain)).is_err() {
            self.panicked.store(true, SeqCst);
        }
    }

    fn drain_share(&self, job: &ParallelLoop, owner: usize, thread: usize) {
        let share = job.shares.of(owner);
        let start = job.first_ticket + share.start as u64;
        let end = job.first_ticket + share.end as u64;
        let advance = |cursor: u64| (cursor < end).then_some(cursor.max(start) + 1);
        while let Ok(cursor) = self.cursors[owner].0.fetch_update(SeqCst, SeqCst, advance) {
            (job.run)((cursor.max(start) - job.first_ticket) as usize, thread);
        }
    }

    fn worker_loop(&self, thread: usize) {
        let team = &self.teams[thread / TEAM_SIZE];
        let invitation = &team.invitation.0;
        let mut signal = 0;
        while !self.stop.load(SeqCst) {
            signal = invitation.wait(thread % TEAM_SIZE, signal);
            team.active.0.fetch_add(1, SeqCst);
            let job = invitation.job.load(SeqCst).cast::<ParallelLoop>();
            // SAFETY: `for_each` clears the team's pointer and then waits until no member is
            // active, so the loop outlives this.
            if let Some(job) = unsafe { job.as_ref() } {
                self.work(job, thread);
            }
            team.active.0.fetch_sub(1, SeqCst);
        }
    }
}

impl Invitation {
    /// Returns the first signal after `last_signal` that names this member.
    fn wait(&self, member: usize, last_signal: u64) -> u64 {
        let bit = 1u8 << member;
        let poll = || {
            let signal = self.signal.load(SeqCst);
            (signal != last_signal && signal as u8 & bit != 0).then_some(signal)
        };
        let mut backoff = Backoff::default();
        let mut idle_since = None;
        loop {
            if let Some(signal) = poll() {
                return signal;
            }
            if backoff.wait() && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN_TIME {
                self.sleepers.fetch_or(bit, SeqCst);
                if poll().is_none() {
                    std::thread::park();
                }
                self.sleepers.fetch_and(!bit, SeqCst);
                // The loop that woke it may be over, but more are likely to follow.
                idle_since = None;
            }
        }
    }
}

impl ThreadPool {
    /// The calling thread counts as one of `threads`.
    pub fn new(threads: usize) -> Result<Self> {
        let teams = (0..threads.div_ceil(TEAM_SIZE)).map(|_| Team::default());
        let mut pool = Self {
            shared: Arc::new(PoolState {
                teams: teams.collect(),
                cursors: (0..threads).map(|_| CachePadded::default()).collect(),
                panicked: AtomicBool::new(false),
                stop: AtomicBool::new(false),
            }),
            workers: Vec::new(),
            num_loops: 0,
            next_ticket: 1,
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
        let job = ParallelLoop {
            shares: Shares::new(tasks, self.workers.len() + 1),
            first_ticket: self.next_ticket,
            run,
        };
        self.next_ticket += tasks as u64;
        self.invite(job.shares, (&raw const job).cast_mut().cast());
        self.shared.work(&job, 0);
        let teams = &self.shared.teams[..job.shares.num_teams()];
        for team in teams {
            team.invitation.0.job.store(std::ptr::null_mut(), Release);
        }
        fence(SeqCst);
        let mut backoff = Backoff::default();
        for team in teams {
            while team.active.0.load(SeqCst) > 0 {
                backoff.wait();
            }
        }
        assert!(!self.shared.panicked.load(SeqCst), "a kernel panicked");
    }

    fn invite(&mut self, shares: Shares, job: *mut ()) {
        self.num_loops += 1;
        let teams = &self.shared.teams[..shares.num_teams()];
        for (index, team) in teams.iter().enumerate() {
            let members = (1 << shares.members(index).len()) - 1;
            let invitation = &team.invitation.0;
            invitation.job.store(job, Release);
            invitation
                .signal
                .store(self.num_loops << TEAM_SIZE | members, Release);
        }
        // One fence for all teams, so that their stores overlap.
        fence(SeqCst);
        for (index, team) in teams.iter().enumerate() {
            let sleepers = team.invitation.0.sleepers.load(SeqCst);
            for thread in shares.members(index) {
                if sleepers & (1 << (thread % TEAM_SIZE)) != 0 {
                    self.workers[thread - 1].thread().unpark();
                }
            }
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.stop.store(true, SeqCst);
        let threads = self.workers.len() + 1;
        self.invite(Shares::new(threads, threads), std::ptr::null_mut());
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
        for threads in [4, 2 * TEAM_SIZE + 3] {
            let mut pool = ThreadPool::new(threads).unwrap();
            for round in 0..300 {
                if round % 50 == 0 {
                    std::thread::sleep(SPIN_TIME * 3);
                }
                // Small loops follow large ones, so that late workers meet loops of fewer teams.
                let tasks = round * 37 % 61;
                let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                pool.for_each(tasks, &|task, _| _ = runs[task].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|count| count.load(Relaxed) == 1));
            }
        }
    }

    #[test]
    fn a_loop_wakes_a_thread_for_each_task_and_no_other() {
        let mut pool = ThreadPool::new(2 * TEAM_SIZE + 3).unwrap();
        for tasks in [2, TEAM_SIZE + 1, 2 * TEAM_SIZE + 3] {
            std::thread::sleep(SPIN_TIME * 3);
            let barrier = std::sync::Barrier::new(tasks);
            pool.for_each(tasks, &|_, thread| {
                barrier.wait();
                assert!(thread < tasks);
            });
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
