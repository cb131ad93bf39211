//! Copies a request out of Python's objects, so that it can be submitted without the GIL.
//!
//! pythonize does not suit: it takes no NumPy arrays, reads NaN as absent, and overflows the stack
//! on a list that contains itself.

use engine::{Output, Ticket};
use models::Task;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use serde_json::{Map, Number, Value};
use server::OfflineEngine;

use crate::outputs::PromptInfo;

/// As for a request over HTTP.
const MAX_DEPTH: usize = 128;

#[derive(Clone, Copy)]
pub struct PoolingTask {
    task: Task,
    per_token: bool,
}

impl PoolingTask {
    pub fn parse(name: &str) -> PyResult<Self> {
        let (task, per_token) = match name {
            "embed" => (Task::Embed, false),
            "classify" => (Task::Classify, false),
            "token_embed" => (Task::Embed, true),
            "token_classify" => (Task::Classify, true),
            _ => {
                return Err(PyValueError::new_err(format!(
                    "the pooling task must be embed, classify, token_embed or token_classify, got \
                     {name:?}"
                )));
            }
        };
        Ok(Self { task, per_token })
    }
}

/// Without a `pooling` task, the request generates.
pub fn submit(
    local: &OfflineEngine,
    pooling: Option<PoolingTask>,
    fields: Map<String, Value>,
    sink: impl Fn(Output) + Send + Sync + 'static,
) -> Result<(PromptInfo, Ticket), String> {
    let submitted = match pooling {
        None => local.generate(fields, sink),
        Some(PoolingTask { task, per_token }) => local.pool(task, per_token, fields, sink),
    };
    let submitted = submitted.map_err(|error| error.message)?;
    let prompt = PromptInfo {
        prompt: submitted.prompt,
        prompt_token_ids: submitted.prompt_token_ids,
        num_sequences: submitted.num_sequences,
        ignored_fields: submitted.ignored_fields,
    };
    Ok((prompt, submitted.ticket))
}

pub fn request_fields(request: &Bound<PyDict>) -> PyResult<Map<String, Value>> {
    to_map(request, 1)
}

fn to_map(dict: &Bound<PyDict>, depth: usize) -> PyResult<Map<String, Value>> {
    let mut map = Map::new();
    // `items` is a copy, so it is safe from `tolist` methods and threads that change the dict.
    for item in dict.items() {
        let (key, value): (Bound<PyAny>, Bound<PyAny>) = item.extract()?;
        let key = match to_value(&key, depth)? {
            Value::String(key) => key,
            // Such as a token id in `logit_bias`.
            other => other.to_string(),
        };
        map.insert(key, to_value(&value, depth)?);
    }
    Ok(map)
}

fn to_value(object: &Bound<PyAny>, depth: usize) -> PyResult<Value> {
    if depth >= MAX_DEPTH {
        let message = format!("a request may nest at most {MAX_DEPTH} levels");
        return Err(PyValueError::new_err(message));
    }
    if object.is_none() {
        Ok(Value::Null)
    } else if object.is_instance_of::<PyBool>() {
        Ok(Value::Bool(object.extract()?))
    } else if object.is_instance_of::<PyInt>() || object.is_instance_of::<PyFloat>() {
        to_number(object).map(Value::Number)
    } else if object.is_instance_of::<PyString>() {
        Ok(Value::String(object.extract()?))
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        object
            .try_iter()?
            .map(|item| to_value(&item?, depth + 1))
            .collect()
    } else if let Ok(dict) = object.cast::<PyDict>() {
        to_map(dict, depth + 1).map(Value::Object)
    } else if object.hasattr("tolist")? {
        // The arrays and scalars of NumPy and torch.
        to_value(&object.call_method0("tolist")?, depth + 1)
    } else {
        let message = format!("a request cannot hold a {}", object.get_type().name()?);
        Err(PyTypeError::new_err(message))
    }
}

fn to_number(object: &Bound<PyAny>) -> PyResult<Number> {
    if object.is_instance_of::<PyInt>()
        && let Some(integer) = object.extract().ok().and_then(Number::from_i128)
    {
        return Ok(integer);
    }
    let number = object.extract().ok().and_then(Number::from_f64);
    number
        .ok_or_else(|| PyValueError::new_err(format!("a request cannot hold the number {object}")))
}
