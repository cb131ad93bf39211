//! Admits a request: receives, parses and processes its body within its budget, away from the
//! threads that stream responses.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::Response;
use budget::{Budget, CancelOnDrop, Lease};
use checkpoint::{count_json_values, decode_text, parse_counted_json};
use serde_json::Value;

use crate::app::{AppState, random_id};
use crate::blocking::{DropInBackground, Workload, run_blocking};
use crate::error::{ApiError, Result, quote};
use crate::footprint::{
    MAX_JSON_VALUES, PROCESSING_COPIES, parsed_bytes, processing_bytes, value_bytes,
};
use crate::http::access::RequestId;
use crate::http::auth::Tenant;
use crate::http::receive::{BodyPermit, ReceivedBody, SMALL_BODY_BYTES, receive};
use crate::job::{Admission, Job};
use crate::protocols::{Endpoint, PendingJob};
use crate::request::body::{IgnoredFields, JsonObject, has_field};
use crate::request::context::RequestContext;
use crate::request::surrogates::replace_lone_surrogates;

pub const IGNORED_FIELDS_HEADER: &str = "x-tokenmill-ignored-fields";
const MAX_IGNORED_NAMES: usize = 16;
const MAX_IGNORED_NAME_CHARS: usize = 64;
/// Processing turns these fields into tokens. The others may be kept until the request ends, and
/// repeated in its response.
const TOKENIZED_FIELDS: [&str; 6] = ["prompt", "suffix", "messages", "input", "system", "tokens"];

struct ProcessedRequest {
    job: Job,
    ignored_header: Option<HeaderValue>,
}

/// A request that has been deserialized and translated.
struct ParsedRequest {
    app: Arc<AppState>,
    budget: Budget,
    tenant: Tenant,
    job: PendingJob,
    ignored: IgnoredFields,
    memory: Lease,
    /// For the copies that deserializing and processing make.
    copy_bytes: usize,
    /// Of the fields that may outlive processing.
    retained_bytes: usize,
    _body_permit: BodyPermit,
}

/// How far a request gets on the thread that parses it.
enum Progress {
    Processed(ProcessedRequest),
    Deferred(Workload, DropInBackground<ParsedRequest>),
}

/// The whole life of a request with a body. Dropping the future stops its work.
pub async fn handle<E: Endpoint>(app: Arc<AppState>, request: Request) -> Result<Response> {
    let request_id = request.extensions().get::<RequestId>();
    let request_id = request_id.map_or_else(random_id, |id| id.0.clone());
    let budget = Budget::new(&app.memory);
    let admitted = admit(&app, request, E::parse, CancelOnDrop(budget.clone())).await;
    if admitted.is_err() && budget.shortage().is_some() {
        app.metrics.requests.rejections.inc();
    }
    let (processed, admission) = admitted.map_err(|error| error.with_shortage(&budget))?;
    let mut response = processed.job.respond(app, admission, request_id).await?;
    if let Some(names) = processed.ignored_header {
        let text = names.to_str().unwrap_or_default();
        tracing::warn!("these fields of a request have no effect: {text}");
        response.headers_mut().insert(IGNORED_FIELDS_HEADER, names);
    }
    Ok(response)
}

async fn admit(
    app: &Arc<AppState>,
    request: Request,
    parse: fn(JsonObject) -> Result<(PendingJob, IgnoredFields)>,
    client: CancelOnDrop,
) -> Result<(ProcessedRequest, Admission)> {
    let data_parallel_rank = data_parallel_rank(request.headers());
    let adapter = sagemaker_adapter(request.headers());
    let tenant = request
        .extensions()
        .get::<Tenant>()
        .copied()
        .unwrap_or_default();
    let body = receive(app, request, &client.0).await?;
    let queue_slot = app.acquire_queue_slot()?;

    let (queue, memory_share) = if body.bytes.len() > SMALL_BODY_BYTES {
        // Bodies that would not fit side by side take turns. Otherwise each could wait for memory
        // that another holds, and one would be refused.
        let share = processing_bytes(body.bytes.len()) as f64 / (app.memory.capacity() / 2) as f64;
        (&app.work_queues.large_bodies, share)
    } else {
        (&app.work_queues.small_bodies, 0.0)
    };
    let is_costly = queue.is_costly;
    // A permit is held until the work ends, even if its client has gone.
    let permit = queue.acquire_share(memory_share).await?;
    let thread_app = app.clone();
    let budget = client.0.clone();
    let parse_body = move || {
        let _permit = permit;
        let ReceivedBody {
            bytes,
            memory,
            permit,
        } = body;
        let (mut object, parsed_memory) = parse_object(bytes, &budget)?;
        drop(memory);
        if let Some(rank) = data_parallel_rank {
            object.insert("data_parallel_rank".into(), rank);
        }
        if let Some(name) = adapter {
            object.insert("model".into(), name);
        }
        check_model(&thread_app, &object)?;
        let copy_bytes = num_copies(&object) * parsed_memory.bytes();
        let retained_bytes = retained_bytes(&object);
        let copy_memory = lease(&budget, copy_bytes)?;
        let (job, ignored) = parse(object)?;
        let parsed = ParsedRequest {
            app: thread_app,
            budget,
            tenant,
            job,
            ignored,
            memory: parsed_memory,
            copy_bytes,
            retained_bytes,
            _body_permit: permit,
        };
        match parsed.job.workload {
            // Each change of thread may cost a time slice on a busy machine.
            None => parsed.process(copy_memory).map(Progress::Processed),
            Some(workload) => Ok(Progress::Deferred(
                workload,
                DropInBackground::new(parsed, is_costly),
            )),
        }
    };
    let processed = match run_blocking(is_costly, parse_body).await? {
        Progress::Processed(processed) => processed,
        Progress::Deferred(workload, parsed) => {
            process_deferred(app, workload, parsed, is_costly).await?
        }
    };
    Ok((processed, Admission { queue_slot, client }))
}

async fn process_deferred(
    app: &AppState,
    workload: Workload,
    parsed: DropInBackground<ParsedRequest>,
    is_large: bool,
) -> Result<ProcessedRequest> {
    let queue = app.work_queues.for_workload(workload);
    let permit = queue.acquire().await?;
    let process = move || {
        let _permit = permit;
        let parsed = parsed.into_inner();
        let copy_memory = lease(&parsed.budget, parsed.copy_bytes)?;
        parsed.process(copy_memory)
    };
    run_blocking(is_large || queue.is_costly, process).await
}

impl ParsedRequest {
    fn process(self, copy_memory: Lease) -> Result<ProcessedRequest> {
        let mut context = RequestContext::new(&self.app, self.budget, self.tenant, self.ignored);
        let job = self.job.process(&mut context)?;
        let ignored_header = ignored_header(context.ignored);
        drop((copy_memory, self.memory));
        lease(&context.budget, 2 * self.retained_bytes)?.keep();
        Ok(ProcessedRequest {
            job,
            ignored_header,
        })
    }
}

fn lease(budget: &Budget, bytes: usize) -> Result<Lease> {
    budget.lease(bytes).map_err(ApiError::too_large)
}

/// A router that knows the replicas names one in a header.
fn data_parallel_rank(headers: &HeaderMap) -> Option<Value> {
    let text = headers.get("x-data-parallel-rank")?.to_str().ok()?;
    Some(text.parse::<i64>().map_or(text.into(), Value::from))
}

/// SageMaker names a LoRA adapter in a header.
fn sagemaker_adapter(headers: &HeaderMap) -> Option<Value> {
    let name = headers.get("x-amzn-sagemaker-adapter-identifier")?;
    Some(String::from_utf8_lossy(name.as_bytes()).into())
}

/// Also gives the memory that the object is charged.
fn parse_object(bytes: Vec<u8>, budget: &Budget) -> Result<(JsonObject, Lease)> {
    let malformed = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
    // As UTF-8, UTF-16 grows by at most half.
    let decoding_memory = lease(budget, bytes.len() * 3 / 2)?;
    let text = decode_text("the body", bytes).map_err(|error| malformed(error.message))?;
    drop(decoding_memory);
    let text = replace_lone_surrogates(text);

    let num_values = count_json_values(text.as_bytes());
    if num_values > MAX_JSON_VALUES {
        let message = format!(
            "the body must hold at most {MAX_JSON_VALUES} JSON values, got {num_values}; send \
             fewer prompts at once"
        );
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let memory = lease(budget, parsed_bytes(text.as_bytes()))?;
    match parse_counted_json(&text) {
        Ok(Value::Object(object)) => Ok((object, memory)),
        Ok(other) => Err(malformed(format!(
            "the body must be a JSON object, got {}",
            quote(other)
        ))),
        Err(cause) => Err(malformed(format!("the body is not valid JSON: {cause}"))),
    }
}

fn check_model(app: &AppState, object: &JsonObject) -> Result<()> {
    let name = object
        .get("model")
        .and_then(Value::as_str)
        .unwrap_or_default();
    let known = app.model_names();
    if name.is_empty() || known.iter().any(|known| known == name) {
        return Ok(());
    }
    let known = known.join(", ");
    let message = format!(
        "The model {} does not exist. This server has: {known}",
        quote(name)
    );
    Err(ApiError {
        status: StatusCode::NOT_FOUND,
        ..ApiError::bad_field("model", message)
    })
}

/// Beside the original. A plain prompt passes through no template, and so needs fewer.
fn num_copies(object: &JsonObject) -> usize {
    if has_field(object, "prompt") && !has_field(object, "messages") {
        1
    } else {
        PROCESSING_COPIES - 1
    }
}

fn retained_bytes(object: &JsonObject) -> usize {
    let retained = object
        .iter()
        .filter(|(key, _)| !TOKENIZED_FIELDS.contains(&key.as_str()));
    retained.map(|(_, value)| value_bytes(value)).sum()
}

fn ignored_header(IgnoredFields(names): IgnoredFields) -> Option<HeaderValue> {
    if names.is_empty() {
        return None;
    }
    let escape = |name: &String| -> String {
        let chars = name.chars().take(MAX_IGNORED_NAME_CHARS);
        chars.flat_map(char::escape_default).collect()
    };
    let names: Vec<String> = names.iter().take(MAX_IGNORED_NAMES).map(escape).collect();
    HeaderValue::from_str(&names.join(", ")).ok()
}
