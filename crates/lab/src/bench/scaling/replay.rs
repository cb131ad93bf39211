//! A discrete-event simulation of a recorded trace, on a machine with any number of cores.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use cpu::trace::{Loop, LoopKind, Shares, Task, Trace};

/// Taking a task from another thread's share moves a cache line.
const STEAL_SECONDS: f64 = 0.2e-6;

/// Its cores are as fast as the one that recorded, and share no cache.
#[derive(Clone, Copy)]
pub struct Machine {
    pub cores: usize,
    /// The bytes a second that all cores share.
    pub memory_bandwidth: f64,
    /// The bytes a second at which a core reads what others have written.
    pub cache_bandwidth: f64,
    /// The cost of one fork-join.
    pub barrier_seconds: f64,
}

/// Where the time goes, in seconds.
#[derive(Clone, Copy, Debug, Default)]
pub struct Breakdown {
    /// The tasks' recorded times, spread evenly over the cores.
    pub gemm: f64,
    pub attention: f64,
    pub other: f64,
    /// Waiting for memory bandwidth.
    pub memory: f64,
    /// Reading activations from other cores.
    pub transfers: f64,
    /// Waiting for a loop's last task.
    pub idle: f64,
    pub barriers: f64,
    /// Between loops, and in loops of one task.
    pub serial: f64,
}

impl Breakdown {
    pub const NAMES: [&str; 8] = [
        "GEMM",
        "attention",
        "other",
        "memory",
        "transfers",
        "idle",
        "barriers",
        "serial",
    ];

    pub fn parts(&self) -> [f64; 8] {
        [
            self.gemm,
            self.attention,
            self.other,
            self.memory,
            self.transfers,
            self.idle,
            self.barriers,
            self.serial,
        ]
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().sum()
    }
}

struct Core<I: Iterator> {
    /// The shares that it has yet to find empty.
    owners: std::iter::Peekable<I>,
    input_id: Option<usize>,
    /// The bytes a second that its task would stream at full speed.
    demand: f64,
}

impl Machine {
    pub fn replay(&self, trace: &Trace) -> Breakdown {
        let mut time = Breakdown {
            serial: trace.serial_seconds.iter().sum(),
            ..Breakdown::default()
        };
        for parallel_loop in &trace.loops {
            match &parallel_loop.tasks[..] {
                [] => {}
                [task] => time.serial += task.seconds + self.transfer_seconds(task),
                _ => self.replay_loop(parallel_loop, &mut time),
            }
        }
        time
    }

    /// Of a task's input, the part that other cores have written.
    fn transfer_seconds(&self, task: &Task) -> f64 {
        let remote_share = 1.0 - 1.0 / self.cores as f64;
        task.traffic.input_bytes as f64 * remote_share / self.cache_bandwidth
    }

    /// Cores take tasks as the thread pool's do. While they ask for more than the bandwidth, all
    /// slow down alike, so the order of events is the same as with no limit.
    fn replay_loop(&self, parallel_loop: &Loop, time: &mut Breakdown) {
        let tasks = &parallel_loop.tasks;
        let shares = Shares::new(tasks.len(), self.cores);
        let mut queues: Vec<_> = (0..shares.threads).map(|owner| shares.of(owner)).collect();
        let new_core = |index| Core {
            owners: shares.steal_order(index).peekable(),
            input_id: None,
            demand: 0.0,
        };
        let mut cores: Vec<_> = (0..shares.threads).map(new_core).collect();
        // When each core is next free. Positive floats order as their bits do.
        let mut events: BinaryHeap<_> = (0..cores.len()).map(|core| Reverse((0, core))).collect();
        let mut num_waiting = tasks.len();
        let mut now = 0.0;
        let mut demand = 0.0;
        let mut transfers = 0.0;
        while let Some(Reverse((bits, index))) = events.pop() {
            let elapsed = f64::from_bits(bits) - now;
            time.memory += elapsed * f64::max(0.0, demand / self.memory_bandwidth - 1.0);
            now = f64::from_bits(bits);
            let core = &mut cores[index];
            demand -= std::mem::take(&mut core.demand);
            while num_waiting > 0
                && let Some(&owner) = core.owners.peek()
            {
                let Some(task) = queues[owner].next().map(|task| &tasks[task]) else {
                    core.owners.next();
                    continue;
                };
                num_waiting -= 1;
                let mut delay = if owner == index { 0.0 } else { STEAL_SECONDS };
                if core.input_id.replace(task.traffic.input_id) != Some(task.traffic.input_id) {
                    delay += self.transfer_seconds(task);
                }
                transfers += delay;
                let seconds = task.seconds + delay;
                core.demand = task.traffic.memory_bytes as f64 / seconds.max(1e-9);
                demand += core.demand;
                events.push(Reverse(((now + seconds).to_bits(), index)));
                break;
            }
        }
        let work = tasks.iter().map(|task| task.seconds).sum::<f64>() / self.cores as f64;
        let transfers = transfers / self.cores as f64;
        match parallel_loop.kind {
            LoopKind::Gemm => time.gemm += work,
            LoopKind::Attention => time.attention += work,
            LoopKind::Other => time.other += work,
        }
        time.transfers += transfers;
        time.idle += f64::max(0.0, now - work - transfers);
        if self.cores > 1 {
            time.barriers += self.barrier_seconds;
        }
    }
}

#[cfg(test)]
mod tests {
    use cpu::trace::Traffic;

    use super::*;

    const MACHINE: Machine = Machine {
        cores: 4,
        memory_bandwidth: 100.0,
        cache_bandwidth: 30.0,
        barrier_seconds: 0.5,
    };

    /// Replays one loop, with no serial time.
    fn replay(machine: Machine, seconds: &[f64], traffic: impl Fn(usize) -> Traffic) -> Breakdown {
        let task = |(index, &seconds)| Task {
            seconds,
            traffic: traffic(index),
        };
        let parallel_loop = Loop {
            kind: LoopKind::Gemm,
            tasks: seconds.iter().enumerate().map(task).collect(),
        };
        machine.replay(&Trace {
            loops: vec![parallel_loop],
            serial_seconds: Vec::new(),
        })
    }

    #[track_caller]
    fn assert_near(got: f64, expected: f64) {
        assert!((got - expected).abs() < 1e-5, "{got}, expected {expected}");
    }

    #[test]
    fn a_loop_waits_for_its_last_task_and_idle_cores_steal() {
        let total =
            |machine, seconds: &[f64]| replay(machine, seconds, |_| Traffic::default()).total();
        assert_near(total(MACHINE, &[1.0; 9]), 3.5);
        assert_near(
            total(MACHINE, &[3.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0]),
            3.5,
        );
        // One task needs no barrier, and neither does one core.
        assert_near(total(MACHINE, &[2.0]), 2.0);
        assert_near(
            total(
                Machine {
                    cores: 1,
                    ..MACHINE
                },
                &[1.0; 9],
            ),
            9.0,
        );
        // Thieves reach other teams.
        let mut seconds = [0.0; 40];
        seconds[..2].fill(1.0);
        seconds[2..16].fill(0.5);
        assert_near(
            total(
                Machine {
                    cores: 20,
                    ..MACHINE
                },
                &seconds,
            ),
            1.5,
        );
    }

    #[test]
    fn cores_share_the_bandwidth() {
        let streaming = |memory_bytes| {
            move |_| Traffic {
                memory_bytes,
                ..Traffic::default()
            }
        };
        assert_near(replay(MACHINE, &[1.0; 8], streaming(25)).memory, 0.0);
        assert_near(replay(MACHINE, &[1.0; 8], streaming(100)).total(), 8.5);
        // The fifth task runs alone, at its own speed.
        assert_near(replay(MACHINE, &[1.0; 5], streaming(50)).total(), 3.5);
    }

    #[test]
    fn a_core_fetches_an_input_once() {
        let reading = |input_id| Traffic {
            input_bytes: 40,
            input_id,
            ..Traffic::default()
        };
        assert_near(replay(MACHINE, &[1.0; 8], |_| reading(0)).transfers, 1.0);
        assert_near(replay(MACHINE, &[1.0; 8], reading).transfers, 2.0);
    }
}
