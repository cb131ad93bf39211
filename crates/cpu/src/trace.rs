//! Records the parallel loops of a process, with each task's time and bytes, so that they can be
//! replayed for a machine with more cores.
//!
//! While it records, work is cut for the simulated number of threads, and all tasks run in order on
//! the calling thread. Otherwise it reads one flag, a few times a loop.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use ops::{Attention, BLOCK_TOKENS, Batch, Rank, Slice};

use crate::Cpu;
use crate::cache::CpuCache;
pub use crate::pool::Shares;
use crate::tensor::CpuTensor;

/// Zero unless it records.
static SIMULATED_THREADS: AtomicUsize = AtomicUsize::new(0);
static RECORDER: Mutex<Option<Recorder>> = Mutex::new(None);

#[derive(Clone, Debug, Default)]
pub struct Trace {
    pub loops: Vec<Loop>,
    /// The time before each loop, and after the last.
    pub serial_seconds: Vec<f64>,
}

#[derive(Clone, Debug)]
pub struct Loop {
    pub kind: LoopKind,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoopKind {
    Gemm,
    Attention,
    /// Norms, quantization, RoPE, routing, recurrent layers and sampling.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub seconds: f64,
    pub traffic: Traffic,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// What it streams from or to memory: weights, the KV cache and its output.
    pub memory_bytes: usize,
    /// The activations that it reads, which other cores have written.
    pub input_bytes: usize,
    /// Equal for the tasks of a loop that read the same activations.
    pub input_id: usize,
}

struct Recorder {
    trace: Trace,
    serial_since: Instant,
}

impl Recorder {
    fn lock() -> MutexGuard<'static, Option<Self>> {
        RECORDER.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn end_serial_stretch(&mut self) {
        let seconds = self.serial_since.elapsed().as_secs_f64();
        self.trace.serial_seconds.push(seconds);
    }
}

/// Records until it is finished or dropped. A process can have one at a time, and one rank.
pub struct Recording(());

impl Recording {
    pub fn start(threads: usize) -> Self {
        *Recorder::lock() = Some(Recorder {
            trace: Trace::default(),
            serial_since: Instant::now(),
        });
        SIMULATED_THREADS.store(threads, Relaxed);
        Self(())
    }

    pub fn finish(self) -> Trace {
        let Some(mut recorder) = Recorder::lock().take() else {
            return Trace::default();
        };
        recorder.end_serial_stretch();
        recorder.trace
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        SIMULATED_THREADS.store(0, Relaxed);
    }
}

#[inline]
pub(crate) fn simulated_threads() -> Option<usize> {
    Some(SIMULATED_THREADS.load(Relaxed)).filter(|&threads| threads > 0)
}

#[cold]
pub(crate) fn record_loop(num_tasks: usize, run: &dyn Fn(usize, usize)) {
    if let Some(recorder) = Recorder::lock().as_mut() {
        recorder.end_serial_stretch();
    }
    let time = |task| {
        let start = Instant::now();
        run(task, 0);
        Task {
            seconds: start.elapsed().as_secs_f64(),
            traffic: Traffic::default(),
        }
    };
    let tasks = (0..num_tasks).map(time).collect();
    if let Some(recorder) = Recorder::lock().as_mut() {
        let kind = LoopKind::Other;
        recorder.trace.loops.push(Loop { kind, tasks });
        recorder.serial_since = Instant::now();
    }
}

/// Describes the loop that has just run. `traffic` is given each task, and the number of tasks.
#[inline]
pub(crate) fn describe(kind: LoopKind, traffic: impl Fn(usize, usize) -> Traffic) {
    if simulated_threads().is_some() {
        describe_last_loop(kind, &traffic);
    }
}

/// The same for a loop whose tasks share out these totals evenly.
#[inline]
pub(crate) fn describe_evenly(kind: LoopKind, total: impl FnOnce() -> Traffic) {
    if simulated_threads().is_some() {
        let total = total();
        describe_last_loop(kind, &|task, num_tasks| Traffic {
            memory_bytes: total.memory_bytes / num_tasks,
            input_bytes: total.input_bytes / num_tasks,
            input_id: task,
        });
    }
}

/// The same for a loop that reads this many `f32` activations.
#[inline]
pub(crate) fn describe_rowwise(values: usize) {
    describe_evenly(LoopKind::Other, || Traffic {
        input_bytes: values * size_of::<f32>(),
        ..Traffic::default()
    });
}

/// The same for attention, which reads each sequence's visible pages once.
#[inline]
pub(crate) fn describe_attention(
    attention: &Attention<Cpu>,
    batch: &Batch,
    qkv: &CpuTensor,
    cache: &CpuCache,
) {
    describe_evenly(LoopKind::Attention, || {
        let pages = cache.spec.pages(attention.cache_layer);
        let window = pages.spec.window.unwrap_or(usize::MAX);
        let visible = |slice: &Slice| slice.start.min(window) + slice.len;
        let positions: usize = batch.slices.iter().map(visible).sum();
        let kv_heads = attention.heads.shard(Rank::ONLY).kv.len();
        Traffic {
            memory_bytes: positions * kv_heads * pages.page_bytes / BLOCK_TOKENS,
            input_bytes: qkv.rows * qkv.columns * size_of::<f32>(),
            input_id: 0,
        }
    });
}

#[cold]
fn describe_last_loop(kind: LoopKind, traffic: &dyn Fn(usize, usize) -> Traffic) {
    let start = Instant::now();
    if let Some(recorder) = Recorder::lock().as_mut()
        && let Some(last) = recorder.trace.loops.last_mut()
    {
        last.kind = kind;
        let num_tasks = last.tasks.len();
        for (index, task) in last.tasks.iter_mut().enumerate() {
            task.traffic = traffic(index, num_tasks);
        }
        recorder.serial_since += start.elapsed();
    }
}
