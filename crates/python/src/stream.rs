//! What `AsyncLLM` needs: one queue for the outputs of requests that come and go.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};

use engine::Output;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use server::OfflineEngine;

use crate::outputs::{PromptInfo, SequenceOutput};
use crate::request::{PoolingTask, request_fields, submit};
use crate::{ENGINE_STOPPED, LLMEngine, SIGNAL_CHECK_INTERVAL, run_interruptibly};

/// A request's key, and one of its outputs. `None` comes last.
type Message = (u64, Option<Output>);

#[pyclass(frozen)]
pub struct OutputQueue {
    local: Arc<OfflineEngine>,
    sender: Sender<Message>,
    receiver: Mutex<Receiver<Message>>,
}

/// Closing or dropping it aborts its request.
#[pyclass(frozen)]
pub struct Ticket(Mutex<Option<engine::Ticket>>);

/// The engine drops it when the request has ended, or when the engine has.
struct Sink {
    key: u64,
    sender: Sender<Message>,
}

impl Sink {
    fn send(&self, output: Option<Output>) {
        _ = self.sender.send((self.key, output));
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.send(None);
    }
}

#[derive(IntoPyObject)]
enum Item {
    Output(SequenceOutput),
    /// Why the request cannot go on. One follows even a request that has finished.
    Failure(String),
}

#[pymethods]
impl OutputQueue {
    #[new]
    fn new(engine: &LLMEngine) -> Self {
        let (sender, receiver) = channel();
        Self {
            local: engine.0.clone(),
            sender,
            receiver: receiver.into(),
        }
    }

    /// Starts a request, whose outputs will come with `key`.
    fn submit(
        &self,
        python: Python,
        key: u64,
        request: Bound<PyDict>,
        pooling_task: Option<&str>,
    ) -> PyResult<(PromptInfo, Ticket)> {
        let task = pooling_task.map(PoolingTask::parse).transpose()?;
        let fields = request_fields(&request)?;
        let local = self.local.clone();
        let sink = Sink {
            key,
            sender: self.sender.clone(),
        };
        let (prompt, ticket) = run_interruptibly(python, move || {
            submit(&local, task, fields, move |output| sink.send(Some(output)))
        })?;
        Ok((prompt, Ticket(Some(ticket).into())))
    }

    /// Waits a moment for an output, and then returns all that there are.
    fn get(&self, python: Python) -> Vec<(u64, Item)> {
        python.detach(|| {
            let receiver = self.receiver.lock().unwrap_or_else(PoisonError::into_inner);
            let first = receiver.recv_timeout(SIGNAL_CHECK_INTERVAL).ok();
            let messages: Vec<_> = first.into_iter().chain(receiver.try_iter()).collect();
            let item = |(key, output)| (key, self.item(output));
            messages.into_iter().map(item).collect()
        })
    }
}

impl OutputQueue {
    fn item(&self, output: Option<Output>) -> Item {
        let Some(output) = output else {
            return Item::Failure(ENGINE_STOPPED.into());
        };
        if let Some(finish) = &output.finish
            && let Err(error) = finish.check()
        {
            return Item::Failure(error.message);
        }
        let tokenizer = self.local.engine().tokenizer("").ok();
        Item::Output(SequenceOutput::new(output, tokenizer))
    }
}

#[pymethods]
impl Ticket {
    fn close(&self) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
