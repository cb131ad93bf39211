//! Parses and checks a request's JSON within its budget, away from the threads that stream replies.

use std::convert::Infallible;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, IntoResponseParts, Response, ResponseParts};
use budget::{Budget, CancelOnDrop, Lease};
use engine::Invalid;
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;

use crate::auth::Tenant;
use crate::context::RequestContext;
use crate::error::ApiError;
use crate::fields::{Fields, shown};
use crate::footprint::{CHECK_COPIES, parsed_bytes, value_bytes};
use crate::lanes::{DropAside, Special, run_blocking};
use crate::receive::{Received, SMALL_BODY_BYTES, Share, receive};
use crate::{App, json};

/// A parsed value takes many times the bytes that spell it.
pub const MAX_VALUES: usize = 2_000_000;
/// Checking turns these fields into tokens. The others may be kept until the request ends, and
/// repeated in its reply.
const CONSUMED_FIELDS: [&str; 5] = ["prompt", "messages", "input", "system", "tokens"];
/// Of the fields that had no effect.
const MAX_IGNORED_NAMES: usize = 16;

/// The fields that a request set and that had no effect. They are named in a header and in the log.
pub struct Ignored(Vec<String>);

impl Ignored {
    fn new(names: &[String]) -> Self {
        let printable = |name: &String| {
            name.chars()
                .take(64)
                .flat_map(char::escape_default)
                .collect()
        };
        Self(
            names
                .iter()
                .take(MAX_IGNORED_NAMES)
                .map(printable)
                .collect(),
        )
    }
}

impl IntoResponseParts for Ignored {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        let names = self.0.join(", ");
        if let Some(value) = HeaderValue::from_str(&names)
            .ok()
            .filter(|_| !self.0.is_empty())
        {
            tracing::warn!("these fields of a request have no effect: {names}");
            parts
                .headers_mut()
                .insert("x-tokenmill-ignored-fields", value);
        }
        Ok(parts)
    }
}

/// A request that has been checked.
pub struct Admitted<T> {
    pub checked: T,
    pub ignored: Ignored,
    /// Its place in the queue.
    pub place: OwnedSemaphorePermit,
    pub client: CancelOnDrop,
}

pub type Check<T> = fn(&RequestContext, &mut Fields) -> Result<T, Invalid>;

/// Answers a request that generates nothing, with the JSON that `check` writes.
pub async fn answer(
    app: &Arc<App>,
    request: Request,
    check: Check<String>,
) -> Result<Response, ApiError> {
    let admitted = read(app, request, check).await?;
    Ok((
        admitted.ignored,
        json::response(admitted.checked, admitted.client.0.clone()),
    )
        .into_response())
}

/// Parses the body, checks its `model`, and gives the fields to `check`. Dropping the future stops
/// that work.
pub async fn read<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    check: Check<T>,
) -> Result<Admitted<T>, ApiError> {
    let budget = Budget::new(&app.memory);
    let admitted = admit(app, request, check, CancelOnDrop(budget.clone())).await;
    admitted
        .map_err(|error| error.given(&budget))
        .inspect_err(|_| {
            app.metrics
                .counts
                .rejections
                .inc_by(u64::from(budget.shortage().is_some()));
        })
}

async fn admit<T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    check: Check<T>,
    client: CancelOnDrop,
) -> Result<Admitted<T>, ApiError> {
    // A router that knows the replicas names one.
    let replica = request
        .headers()
        .get("x-data-parallel-rank")
        .and_then(|value| value.to_str().ok())
        .map(|text| text.parse::<i64>().map_or(text.into(), Value::from));
    let tenant = request
        .extensions()
        .get::<Tenant>()
        .map_or(0, |tenant| tenant.0);
    let Received {
        bytes,
        memory,
        room,
    } = receive(app, request, &client.0).await?;
    let place = app.admit()?;

    let lane = if bytes.len() > SMALL_BODY_BYTES {
        &app.lanes.large
    } else {
        &app.lanes.small
    };
    let is_costly = lane.is_costly;
    // A turn is held until the work ends, even if its client has gone.
    let turn = lane.turn().await?;
    let own_app = app.clone();
    let budget = client.0.clone();
    let parse_body = move || {
        let _turn = turn;
        let (mut fields, parsed_memory) = parse(&bytes, &budget)?;
        drop((bytes, memory));
        fields.set("data_parallel_rank", replica);
        let special = Special::of(&fields);
        let parsed = Parsed {
            app: own_app,
            budget,
            tenant,
            fields,
            memory: parsed_memory,
            _room: room,
        };
        match special {
            // Each change of thread may cost a time slice on a busy machine.
            None => parsed
                .check(check)
                .map(|(checked, ignored)| Progress::Checked(checked, ignored)),
            Some(special) => Ok(Progress::Needs(special, DropAside::new(parsed, is_costly))),
        }
    };
    let (checked, ignored) = match run_blocking(is_costly, parse_body).await? {
        Progress::Checked(checked, ignored) => (checked, ignored),
        Progress::Needs(special, parsed) => {
            let lane = app.lanes.special(special);
            let turn = lane.turn().await?;
            let check_fields = move || {
                let _turn = turn;
                parsed.into_inner().check(check)
            };
            run_blocking(is_costly || lane.is_costly, check_fields).await?
        }
    };
    Ok(Admitted {
        checked,
        ignored,
        place,
        client,
    })
}

/// How far a request gets in its first lane.
enum Progress<T> {
    Checked(T, Ignored),
    Needs(Special, DropAside<Parsed>),
}

struct Parsed {
    app: Arc<App>,
    budget: Budget,
    tenant: usize,
    fields: Fields,
    memory: Lease,
    _room: Share,
}

impl Parsed {
    fn check<T>(mut self, check: Check<T>) -> Result<(T, Ignored), ApiError> {
        let fields = &mut self.fields;
        check_model(&self.app, fields)?;
        // Only a conversation passes through a template.
        let is_text = fields.peek("prompt").is_some() && fields.peek("messages").is_none();
        let copies = if is_text { 1 } else { CHECK_COPIES - 1 };
        let copies_memory = self
            .budget
            .lease(copies * self.memory.bytes())
            .map_err(ApiError::too_large)?;
        let kept = fields
            .entries()
            .filter(|(key, _)| !CONSUMED_FIELDS.contains(&key.as_str()));
        let kept_bytes = kept.map(|(_, value)| value_bytes(value)).sum::<usize>();
        let context = self.app.context(self.budget, self.tenant);
        let checked = check(&context, fields)?;
        fields.get::<String>("model")?;
        let ignored = Ignored::new(&self.fields.into_unread());
        drop((copies_memory, self.memory));
        context
            .budget
            .lease(2 * kept_bytes)
            .map_err(ApiError::too_large)?
            .keep();
        Ok((checked, ignored))
    }
}

fn check_model(app: &App, fields: &Fields) -> Result<(), ApiError> {
    match fields.peek("model") {
        Some(model @ Value::String(name))
            if !name.is_empty() && !app.model_names().any(|known| known == name) =>
        {
            let known: Vec<&str> = app.model_names().map(String::as_str).collect();
            let message = format!(
                "The model {} does not exist. This server has: {}",
                shown(model),
                known.join(", ")
            );
            Err(ApiError {
                status: StatusCode::NOT_FOUND,
                message,
                field: Some("model".into()),
            })
        }
        _ => Ok(()),
    }
}

/// Also gives what the fields are charged.
fn parse(bytes: &[u8], budget: &Budget) -> Result<(Fields, Lease), ApiError> {
    let values = engine::count_json_values(bytes);
    if values > MAX_VALUES {
        let message = format!(
            "the body must hold at most {MAX_VALUES} JSON values, got {values}; send fewer \
             prompts at once"
        );
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let memory = budget
        .lease(parsed_bytes(bytes))
        .map_err(ApiError::too_large)?;
    let malformed = |message| Err(ApiError::new(StatusCode::BAD_REQUEST, message));
    match serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)) {
        Ok(Value::Object(map)) => Ok((Fields::new(String::new(), map), memory)),
        Ok(other) => malformed(format!(
            "the body must be a JSON object, got {}",
            shown(&other)
        )),
        Err(cause) => malformed(format!("the body is not valid JSON: {cause}")),
    }
}
