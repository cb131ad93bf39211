//! `tokenmill._native`. Requests and results cross as JSON, and every wait releases the GIL and
//! answers signals.

use std::ffi::OsString;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use engine::{Finish, Invalid, Logprob, Logprobs, Output, Ticket};
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use serde_json::{Value, json};
use server::{Local, Submitted};

const SIGNAL_CHECKS: Duration = Duration::from_millis(50);

/// Gives nothing once all senders have gone.
fn wait<T: Send>(python: Python, inbox: &Mutex<Receiver<T>>) -> PyResult<Option<T>> {
    loop {
        python.check_signals()?;
        match python.detach(|| {
            inbox
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .recv_timeout(SIGNAL_CHECKS)
        }) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return Ok(received.ok()),
        }
    }
}

/// Runs `work` on a thread of its own. After Ctrl-C it ends unwatched.
fn aside<T: Send + 'static>(
    python: Python,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> PyResult<T> {
    let (sender, inbox) = channel();
    std::thread::Builder::new()
        .stack_size(8 << 20)
        .spawn(move || drop(sender.send(work())))?;
    wait(python, &inbox.into())?
        .ok_or_else(stopped)?
        .map_err(PyValueError::new_err)
}

fn stopped() -> PyErr {
    PyRuntimeError::new_err("the engine stopped; please report the message above")
}

fn refused(invalid: Invalid) -> PyErr {
    PyValueError::new_err(invalid.message)
}

#[pyclass(frozen)]
struct Engine(Arc<Local>);

/// Requests that are running. Closing it aborts those that are left.
#[pyclass(frozen)]
struct Batch {
    local: Arc<Local>,
    /// For each request, JSON of its prompt and of what it will give.
    #[pyo3(get)]
    prompts: Vec<String>,
    tickets: Mutex<Vec<Ticket>>,
    outputs: Mutex<Receiver<(usize, Output)>>,
}

fn submit(
    local: &Local,
    bodies: &[String],
    sender: &Sender<(usize, Output)>,
) -> Result<(Vec<String>, Vec<Ticket>), String> {
    let one = |(index, body): (usize, &String)| {
        let body =
            serde_json::from_str(body).map_err(|cause| format!("prompt {index}: {cause}"))?;
        let sender = sender.clone();
        let submitted = local.submit(body, move |output| drop(sender.send((index, output))));
        let Submitted {
            ticket,
            sequences,
            prompt,
            prompt_tokens,
            ignored,
        } = submitted.map_err(|invalid| format!("prompt {index}: {invalid}"))?;
        Ok((
            json!({"text": prompt, "tokens": prompt_tokens, "sequences": sequences, "ignored": ignored}).to_string(),
            ticket,
        ))
    };
    bodies.iter().enumerate().map(one).collect()
}

#[pymethods]
impl Engine {
    #[new]
    fn new(python: Python, flags: Vec<String>) -> PyResult<Self> {
        aside(python, || tokenmill::embed(flags)).map(|local| Self(local.into()))
    }

    /// If one request is refused, none runs.
    fn submit(&self, python: Python, bodies: Vec<String>) -> PyResult<Batch> {
        let local = self.0.clone();
        let (sender, outputs) = channel();
        let (prompts, tickets) = aside(python, move || submit(&local, &bodies, &sender))?;
        Ok(Batch {
            local: self.0.clone(),
            prompts,
            tickets: tickets.into(),
            outputs: outputs.into(),
        })
    }

    fn encode(&self, python: Python, text: &str, add_special_tokens: bool) -> PyResult<Vec<u32>> {
        let tokenizer = self.0.engine().tokenizer("encode").map_err(refused)?;
        python
            .detach(|| tokenizer.encode(text, add_special_tokens))
            .map_err(|error| PyValueError::new_err(error.message))
    }

    fn decode(&self, mut tokens: Vec<u32>, skip_special_tokens: bool) -> PyResult<String> {
        let tokenizer = self.0.engine().tokenizer("decode").map_err(refused)?;
        tokens.retain(|&token| !skip_special_tokens || !tokenizer.is_special(token));
        Ok(tokenizer.decode(&tokens))
    }

    fn render(&self, python: Python, body: &str) -> PyResult<String> {
        let body =
            serde_json::from_str(body).map_err(|cause| PyValueError::new_err(cause.to_string()))?;
        python.detach(|| self.0.render(body)).map_err(refused)
    }

    /// JSON of the model's sampling defaults, its number of labels if it classifies, and its
    /// special tokens.
    fn describe(&self) -> String {
        let engine = self.0.engine();
        let own = self.0.engine().default_params();
        let sampling = json!({
            "temperature": own.temperature, "top_p": own.top_p, "top_k": own.top_k, "min_p": own.min_p,
            "repetition_penalty": own.repetition_penalty, "max_tokens": own.default_max_tokens,
        });
        let scores = engine
            .pooler()
            .ok()
            .filter(|pooler| pooler.task == engine::Task::Classify)
            .map(|pooler| pooler.width);
        json!({"sampling": sampling, "labels": scores, "special_tokens": engine.tokenizer("").ok().map(|tokenizer| tokenizer.special_tokens())}).to_string()
    }
}

#[pymethods]
impl Batch {
    /// Waits for a sequence to end, and returns the index of its request and JSON of its output.
    fn next(&self, python: Python) -> PyResult<(usize, String)> {
        let (request, output) = wait(python, &self.outputs)?.ok_or_else(stopped)?;
        output
            .finish
            .iter()
            .try_for_each(Finish::check)
            .map_err(|error| PyRuntimeError::new_err(error.message))?;
        Ok((request, python.detach(|| self.json(&output).to_string())))
    }

    fn close(&self) {
        self.tickets
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clear();
    }
}

impl Batch {
    fn json(&self, output: &Output) -> Value {
        let tokenizer = self.local.engine().tokenizer("").ok();
        let entry = |&Logprob {
                         token,
                         logprob,
                         rank,
                     }: &Logprob| {
            json!([
                token,
                logprob.max(-9999.0),
                rank,
                tokenizer.map(|tokenizer| tokenizer.text(token))
            ])
        };
        let entries = |all: &[Logprobs]| {
            all.iter()
                .map(|one| {
                    [&one.chosen]
                        .into_iter()
                        .chain(&one.top)
                        .map(entry)
                        .collect::<Value>()
                })
                .collect::<Value>()
        };
        json!({
            "index": output.index,
            "text": output.text,
            "tokens": output.tokens,
            "logprobs": entries(&output.logprobs),
            "prompt_logprobs": entries(&output.prompt_logprobs),
            "vector": output.vector,
            "cached_tokens": output.cached_tokens,
            "finish_reason": output.finish.as_ref().map(Finish::reason),
            "stop_reason": output.finish.as_ref().map(Finish::stop_reason),
        })
    }
}

/// Runs the `tokenmill` command, and returns its exit status.
#[pyfunction]
fn run(python: Python, words: Vec<OsString>) -> u8 {
    python.detach(|| tokenmill::run(words.into_iter()))
}

/// This interpreter, running the package's command. It is given this process's module paths, which
/// may differ from its own.
fn worker_program(module: &Bound<PyModule>) -> PyResult<Vec<OsString>> {
    let sys = module.py().import("sys")?;
    let mut paths = Vec::new();
    for path in sys.getattr("path")?.try_iter()? {
        paths.push(path?.str()?.repr()?.to_string());
    }
    let paths = paths.join(", ");
    let script =
        format!("import sys; sys.path[:] = [{paths}]; from tokenmill.__main__ import main; main()");
    Ok(vec![
        sys.getattr("executable")?.extract().unwrap_or_default(),
        "-c".into(),
        script.into(),
    ])
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    engine::set_worker_program(worker_program(module)?);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Engine>()?;
    module.add_class::<Batch>()?;
    module.add_function(wrap_pyfunction!(run, module)?)
}
