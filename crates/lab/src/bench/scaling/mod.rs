//! `bench scaling`: records a workload's tasks as they are cut for many cores, and replays them.

mod replay;

use std::fmt;
use std::time::Instant;

use config::Device;
use cpu::Probe;
use cpu::trace::{Recording, Trace};
use engine::{Engine, Error, Options, Params, Result};
use fastrand::Rng;
use ops::bail;
use replay::{Breakdown, Machine};

use super::workload::{BatchShape, random_tokens};

pub struct ScalingBench {
    pub workloads: Vec<BatchShape>,
    pub cores: Vec<usize>,
    /// In bytes a second. A machine has this much for each core, and its cores share it all.
    pub memory_bandwidth: f64,
    /// The bytes a second at which a core reads what others have written.
    pub cache_bandwidth: f64,
    pub barrier_seconds: f64,
    pub rounds: usize,
}

pub struct ScalingReport {
    bench: ScalingBench,
    /// This machine, with its measured bandwidth and barrier.
    host: Machine,
    results: Vec<WorkloadResult>,
}

struct WorkloadResult {
    workload: BatchShape,
    one_core_seconds: f64,
    /// On the host's threads.
    real_seconds: f64,
    host_trace: Trace,
    /// For each simulated machine.
    times: Vec<Breakdown>,
}

impl ScalingBench {
    pub fn run(self, mut options: Options) -> Result<ScalingReport> {
        let is_gpu = matches!(options.device, Device::Cuda { .. });
        let parallel = options.parallel_config();
        if is_gpu || parallel.world_size() * parallel.data_parallel_size > 1 {
            bail!(
                "bad-flag",
                "bench scaling simulates one rank on a CPU; drop --device, -tp, -pp and -dp"
            );
        }
        options.device = Device::Cpu;
        let engine = Engine::start(options)?;
        let config = &engine.plan().config;
        let mut probe = Probe::new(config.cpu_level, config.threads_per_rank)?;
        let mut host = Machine {
            memory_bandwidth: 0.0,
            barrier_seconds: f64::INFINITY,
            ..self.machine(config.threads_per_rank)
        };
        let mut results = Vec::new();
        for &workload in &self.workloads {
            results.push(self.measure(&engine, workload, &mut probe, &mut host)?);
        }
        Ok(ScalingReport {
            bench: self,
            host,
            results,
        })
    }

    fn machine(&self, cores: usize) -> Machine {
        Machine {
            cores,
            memory_bandwidth: self.memory_bandwidth * cores as f64,
            cache_bandwidth: self.cache_bandwidth,
            barrier_seconds: self.barrier_seconds,
        }
    }

    /// The runs take turns in each round, so that a drift in machine speed affects them equally.
    /// `host` keeps the best that any round has probed.
    fn measure(
        &self,
        engine: &Engine,
        workload: BatchShape,
        probe: &mut Probe,
        host: &mut Machine,
    ) -> Result<WorkloadResult> {
        // A warmup, which touches the buffers.
        run_workload(engine, workload, None)?;
        let thread_counts = [&[1, host.cores], &self.cores[..]].concat();
        let mut traces = vec![Vec::new(); thread_counts.len()];
        let mut real_seconds = Vec::new();
        for _ in 0..self.rounds {
            host.memory_bandwidth = host.memory_bandwidth.max(probe.read_bandwidth());
            host.barrier_seconds = host.barrier_seconds.min(probe.fork_join_seconds());
            real_seconds.push(run_workload(engine, workload, None)?.seconds);
            for (&threads, traces) in thread_counts.iter().zip(&mut traces) {
                traces.push(run_workload(engine, workload, Some(threads))?.trace);
            }
        }
        let traces: Vec<_> = traces.iter().map(|rounds| median_trace(rounds)).collect();
        let one_core = Machine {
            memory_bandwidth: f64::INFINITY,
            ..self.machine(1)
        };
        let simulated = self.cores.iter().zip(&traces[2..]);
        Ok(WorkloadResult {
            workload,
            one_core_seconds: one_core.replay(&traces[0]).total(),
            real_seconds: median(real_seconds),
            host_trace: traces[1].clone(),
            times: simulated
                .map(|(&cores, trace)| self.machine(cores).replay(trace))
                .collect(),
        })
    }
}

struct Run {
    seconds: f64,
    trace: Trace,
}

/// Every run has the same tokens, and so the same tasks. It is recorded if there are
/// `simulated_threads`.
fn run_workload(
    engine: &Engine,
    shape: BatchShape,
    simulated_threads: Option<usize>,
) -> Result<Run> {
    let needed = shape.input_len + shape.output_len;
    if needed > engine.max_model_len() {
        bail!(
            "bad-flag",
            "{shape} has {needed} tokens a request, but the context is {}; shorten --workloads, \
             or raise --max-model-len",
            engine.max_model_len()
        );
    }
    let mut rng = Rng::with_seed(0);
    let mut requests = Vec::new();
    for seed in 0..shape.num_requests {
        let prompt = random_tokens(shape.input_len, engine.vocabulary() as u32, &mut rng);
        let params = Params {
            max_tokens: Some(shape.output_len as i64),
            temperature: Some(1.0),
            seed: Some(seed as _),
            ignore_eos: true,
            ..Params::default()
        };
        let sequences = engine
            .requests(vec![prompt], &params)
            .map_err(|invalid| Error::new("bad-flag", invalid.message))?;
        requests.extend(sequences);
    }
    engine.reset_prefix_cache(false, false);
    let recording = simulated_threads.map(Recording::start);
    let start = Instant::now();
    engine.run(requests, drop)?;
    Ok(Run {
        seconds: start.elapsed().as_secs_f64(),
        trace: recording.map(Recording::finish).unwrap_or_default(),
    })
}

/// Gives each task and serial stretch its median time, since a single interrupt would otherwise
/// hold up all the simulated cores. A round whose loops differ from the first's is left out.
fn median_trace(rounds: &[Trace]) -> Trace {
    let sizes = |trace: &Trace| Vec::from_iter(trace.loops.iter().map(|each| each.tasks.len()));
    let mut trace = rounds[0].clone();
    let alike: Vec<_> = rounds
        .iter()
        .filter(|round| sizes(round) == sizes(&trace))
        .collect();
    let median_of =
        |time: &dyn Fn(&Trace) -> f64| median(alike.iter().map(|&round| time(round)).collect());
    for (index, seconds) in trace.serial_seconds.iter_mut().enumerate() {
        *seconds = median_of(&|round| round.serial_seconds[index]);
    }
    for (loop_index, parallel_loop) in trace.loops.iter_mut().enumerate() {
        for (index, task) in parallel_loop.tasks.iter_mut().enumerate() {
            task.seconds = median_of(&|round| round.loops[loop_index].tasks[index].seconds);
        }
    }
    trace
}

/// The lower of the middle two, since noise only adds time.
fn median(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds[(seconds.len() - 1) / 2]
}

impl fmt::Display for ScalingReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            bench,
            host,
            results,
        } = self;
        writeln!(
            f,
            "Simulated, with {} GB/s of memory bandwidth per core, {} GB/s between cores, and {:.1} \
             µs per barrier.\nEfficiency is the speedup over one core, divided by the cores. The \
             last columns are shares of the time.\n",
            bench.memory_bandwidth / 1e9,
            bench.cache_bandwidth / 1e9,
            bench.barrier_seconds * 1e6
        )?;
        write!(
            f,
            "{:12}{:>6}{:>10}{:>12}",
            "workload", "cores", "ms", "efficiency"
        )?;
        for name in Breakdown::NAMES {
            write!(f, "{name:>10}")?;
        }
        for result in results {
            for (&cores, time) in bench.cores.iter().zip(&result.times) {
                let total = time.total();
                let ms = 1e3 * total;
                let efficiency = 100.0 * result.one_core_seconds / (total * cores as f64);
                write!(
                    f,
                    "\n{:12}{cores:>6}{ms:>10.2}{efficiency:>11.0}%",
                    result.workload
                )?;
                for seconds in time.parts() {
                    write!(f, "{:>9.1}%", 100.0 * seconds / total)?;
                }
            }
        }
        writeln!(
            f,
            "\n\nThe replay against a real run on this machine ({} threads, {:.1} GB/s, {:.1} µs per \
             barrier):\n",
            host.cores,
            host.memory_bandwidth / 1e9,
            host.barrier_seconds * 1e6
        )?;
        writeln!(
            f,
            "{:12}{:>10}{:>13}{:>8}",
            "workload", "real ms", "replayed ms", "error"
        )?;
        for result in results {
            let real = 1e3 * result.real_seconds;
            let replayed = 1e3 * host.replay(&result.host_trace).total();
            let error = 100.0 * (replayed / real - 1.0);
            writeln!(
                f,
                "{:12}{real:>10.2}{replayed:>13.2} {error:>+6.1}%",
                result.workload
            )?;
        }
        Ok(())
    }
}
