//! `tokenmill._native`, the extension module behind `LLM` and `AsyncLLM`. Every wait releases the
//! GIL, and those of the main thread check for signals.

mod at_exit;
mod flags;
mod outputs;
mod request;
mod stream;

use std::ffi::OsString;
use std::fmt::Display;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use engine::{Output, Ticket};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use server::OfflineEngine;

use outputs::{ModelInfo, PromptInfo, SequenceOutput};
use request::{PoolingTask, request_fields, submit};

const SIGNAL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// Enough for the most deeply nested requests and templates that are allowed.
const STACK_BYTES: usize = 8 << 20;
const ENGINE_STOPPED: &str = "the engine stopped; please report the message above";

#[pyclass(frozen)]
struct LLMEngine(Arc<OfflineEngine>);

/// Requests that are running. Closing it aborts those that are left.
#[pyclass(frozen)]
struct RunningRequests {
    local: Arc<OfflineEngine>,
    tickets: Mutex<Vec<Ticket>>,
    /// Each with the index of its request.
    outputs: Mutex<Receiver<(usize, Output)>>,
}

/// Gives `None` once all senders are gone.
fn receive<T: Send>(python: Python, receiver: &Mutex<Receiver<T>>) -> PyResult<Option<T>> {
    loop {
        python.check_signals()?;
        let received = python.detach(|| {
            let receiver = receiver.lock().unwrap_or_else(PoisonError::into_inner);
            receiver.recv_timeout(SIGNAL_CHECK_INTERVAL)
        });
        if !matches!(received, Err(RecvTimeoutError::Timeout)) {
            return Ok(received.ok());
        }
    }
}

/// Runs `work` on a new thread. After Ctrl-C, it runs on and its result is dropped.
fn run_interruptibly<T: Send + 'static>(
    python: Python,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> PyResult<T> {
    let (sender, receiver) = channel();
    let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
    thread.spawn(move || drop(sender.send(work())))?;
    let result = receive(python, &receiver.into())?.ok_or_else(engine_stopped)?;
    result.map_err(value_error)
}

fn engine_stopped() -> PyErr {
    PyRuntimeError::new_err(ENGINE_STOPPED)
}

fn value_error(error: impl Display) -> PyErr {
    PyValueError::new_err(error.to_string())
}

#[pymethods]
impl LLMEngine {
    /// It takes flags, since their parser is the one definition of the engine's arguments: their
    /// names, defaults and checks, and which of vLLM's are ignored or rejected.
    #[new]
    fn new(python: Python, flags: Vec<String>) -> PyResult<Self> {
        let local = run_interruptibly(python, || tokenmill::embed(flags))?;
        Ok(Self(at_exit::track(local)))
    }

    /// Without a `pooling_task`, the requests generate. If one is rejected, none runs.
    fn submit(
        &self,
        python: Python,
        requests: Vec<Bound<PyDict>>,
        pooling_task: Option<&str>,
    ) -> PyResult<(Vec<PromptInfo>, RunningRequests)> {
        let task = pooling_task.map(PoolingTask::parse).transpose()?;
        let requests = requests
            .iter()
            .map(request_fields)
            .collect::<PyResult<Vec<_>>>()?;
        let local = self.0.clone();
        let (sender, outputs) = channel();
        let submit_all = move || {
            let mut all = Vec::new();
            for (index, fields) in requests.into_iter().enumerate() {
                let sender = sender.clone();
                let sink = move |output| drop(sender.send((index, output)));
                let submitted = submit(&local, task, fields, sink);
                all.push(submitted.map_err(|error| format!("prompt {index}: {error}"))?);
            }
            Ok(all)
        };
        let (prompts, tickets): (_, Vec<_>) =
            run_interruptibly(python, submit_all)?.into_iter().unzip();
        let running = RunningRequests {
            local: self.0.clone(),
            tickets: tickets.into(),
            outputs: outputs.into(),
        };
        Ok((prompts, running))
    }

    fn encode(&self, python: Python, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let tokenizer = self.0.engine().tokenizer("encode").map_err(value_error)?;
        let tokens = python.detach(|| tokenizer.encode(text, add_special_tokens));
        tokens.map_err(|error| value_error(error.message))
    }

    fn decode(&self, mut tokens: Vec<u32>, skip_special_tokens: bool) -> PyResult<String> {
        let tokenizer = self.0.engine().tokenizer("decode").map_err(value_error)?;
        if skip_special_tokens {
            tokens.retain(|&token| !tokenizer.is_special(token));
        }
        Ok(tokenizer.decode(&tokens))
    }

    fn apply_chat_template(&self, python: Python, request: Bound<PyDict>) -> PyResult<String> {
        let fields = request_fields(&request)?;
        python
            .detach(|| self.0.apply_chat_template(fields))
            .map_err(value_error)
    }

    fn model_info(&self) -> ModelInfo {
        ModelInfo::new(self.0.engine())
    }

    fn is_running(&self) -> bool {
        self.0.engine().is_running()
    }

    fn reset_prefix_cache(
        &self,
        python: Python,
        running_requests: bool,
        external: bool,
    ) -> PyResult<bool> {
        let local = self.0.clone();
        run_interruptibly(python, move || {
            Ok(local
                .engine()
                .reset_prefix_cache(running_requests, external))
        })
    }

    fn lora_rank(&self, python: Python, name: String, path: String) -> PyResult<usize> {
        let local = self.0.clone();
        run_interruptibly(python, move || {
            let rank = local.engine().adapters().rank_of(&name, &path);
            rank.map_err(|error| error.message)
        })
    }

    /// It replaces any adapter of that name.
    fn load_lora(&self, python: Python, name: String, path: String) -> PyResult<()> {
        let local = self.0.clone();
        run_interruptibly(python, move || {
            let loaded = local.engine().adapters().load(&name, &path, true);
            loaded.map_err(|error| error.message)
        })
    }

    fn unload_lora(&self, name: &str) {
        self.0.engine().adapters().unload(name);
    }
}

#[pymethods]
impl RunningRequests {
    /// Waits for a sequence to finish. Returns the index of its request, and its output.
    fn next(&self, python: Python) -> PyResult<(usize, SequenceOutput)> {
        let (index, output) = receive(python, &self.outputs)?.ok_or_else(engine_stopped)?;
        if let Some(finish) = &output.finish {
            finish
                .check()
                .map_err(|error| PyRuntimeError::new_err(error.message))?;
        }
        let tokenizer = self.local.engine().tokenizer("").ok();
        Ok((
            index,
            python.detach(|| SequenceOutput::new(output, tokenizer)),
        ))
    }

    fn close(&self) {
        let mut tickets = self.tickets.lock().unwrap_or_else(PoisonError::into_inner);
        tickets.clear();
    }
}

/// Runs the `tokenmill` command, and returns its exit status.
#[pyfunction]
fn run(python: Python, argv: Vec<OsString>) -> u8 {
    python.detach(|| tokenmill::run(argv.into_iter()))
}

/// The command that starts a worker process: this interpreter, with this process's `sys.path`.
fn worker_program(python: Python) -> PyResult<Vec<OsString>> {
    let sys = python.import("sys")?;
    let mut paths = Vec::new();
    for path in sys.getattr("path")?.try_iter()? {
        paths.push(path?.str()?.repr()?.to_string());
    }
    let paths = paths.join(", ");
    let script =
        format!("import sys; sys.path[:] = [{paths}]; from tokenmill.__main__ import main; main()");
    let executable = sys.getattr("executable")?.extract().unwrap_or_default();
    Ok(vec![executable, "-c".into(), script.into()])
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    text::set_worker_program(worker_program(module.py())?);
    at_exit::register(module)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<LLMEngine>()?;
    module.add_class::<RunningRequests>()?;
    module.add_class::<stream::OutputQueue>()?;
    module.add_class::<stream::Ticket>()?;
    module.add_function(wrap_pyfunction!(flags::engine_flags, module)?)?;
    module.add_function(wrap_pyfunction!(run, module)?)
}
