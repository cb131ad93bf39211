//! One line of a batch file: its request, and its result.

use std::collections::HashSet;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{Request, StatusCode};
use checkpoint::count_json_values;
use http_body_util::BodyExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tower::ServiceExt;

use super::input::RawLine;
use super::resume::Fingerprinter;
use crate::app::random_id;
use crate::error::quote;
use crate::footprint::MAX_JSON_VALUES;
use crate::http::access::REQUEST_ID_HEADER;
use crate::request::body::{IgnoredFields, take_struct};
use crate::request::surrogates::replace_lone_surrogates;
use crate::response::json::to_json;

const URLS: [&str; 9] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/embeddings",
    "/score",
    "/rerank",
    "/classify",
    "/pooling",
];
/// The shortest wait of a line that finds the memory taken by others.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Its fields may have any type, so that the result of a bad line still has its `custom_id`.
#[derive(Default, Deserialize)]
struct BatchRequestInput {
    custom_id: Value,
    method: Value,
    url: Value,
    /// The route deserializes this, within the request's budget.
    body: Value,
}

/// `resume` recognizes results by the order of these keys.
#[derive(Serialize)]
struct BatchRequestOutput<'a> {
    id: String,
    custom_id: Value,
    response: BatchResponseData<'a>,
    error: Option<BatchError<'a>>,
}

#[derive(Serialize)]
struct BatchResponseData<'a> {
    status_code: u16,
    request_id: &'a str,
    body: Option<&'a RawValue>,
}

#[derive(Serialize)]
struct BatchError<'a> {
    code: &'a str,
    message: &'a str,
}

/// What the error bodies of all protocols have in common.
#[derive(Default, Deserialize, Serialize)]
struct ErrorBody {
    error: ErrorSummary,
}

#[derive(Default, Deserialize, Serialize)]
struct ErrorSummary {
    message: String,
    r#type: String,
    code: Option<u16>,
}

pub struct BatchLine {
    number: usize,
    fingerprint: String,
    custom_id: Value,
    /// Or else what is wrong with the line.
    request: Result<LineRequest, String>,
}

struct LineRequest {
    url: &'static str,
    body: Bytes,
    num_sequences: usize,
}

pub struct LineResult {
    pub json: String,
    /// The message of its error.
    pub error: Option<String>,
}

impl BatchRequestInput {
    fn parse(text: &str) -> Result<Self, String> {
        if count_json_values(text.as_bytes()) > MAX_JSON_VALUES {
            return Err(format!(
                "it has over {MAX_JSON_VALUES} JSON values; send fewer prompts in a line"
            ));
        }
        match checkpoint::parse_counted_json(&replace_lone_surrogates(text.into())) {
            Ok(Value::Object(mut object)) => {
                take_struct(&mut object, &mut IgnoredFields::default())
                    .map_err(|error| error.message)
            }
            Ok(other) => Err(format!("it must be a JSON object, got {}", quote(other))),
            Err(cause) => Err(format!("it is not valid JSON: {cause}")),
        }
    }

    fn validate(&self, custom_ids: &mut HashSet<String>) -> Result<LineRequest, String> {
        let is_unique = self
            .custom_id
            .as_str()
            .is_some_and(|id| custom_ids.insert(id.into()));
        if !is_unique {
            let found = quote(&self.custom_id);
            return Err(format!(
                "custom_id must be a string that no other line has, got {found}"
            ));
        }
        if !self.method.is_null() && self.method != "POST" {
            return Err(format!("method must be POST, got {}", quote(&self.method)));
        }
        let given_url = self.url.as_str().unwrap_or_default();
        let Some(url) = URLS.into_iter().find(|url| given_url.ends_with(url)) else {
            return Err(format!(
                "url must be one of {}, got {}",
                URLS.join(", "),
                quote(&self.url)
            ));
        };
        if self.body["stream"] == true {
            return Err("a batch cannot be streamed; leave out stream".into());
        }
        let keys = ["input", "prompt", "documents", "text_2"];
        let lists = keys.into_iter().filter_map(|key| self.body[key].as_array());
        Ok(LineRequest {
            url,
            body: to_json(&self.body).into(),
            num_sequences: lists.flatten().filter(|item| !item.is_number()).count(),
        })
    }
}

impl BatchLine {
    pub fn parse(
        line: RawLine,
        fingerprinter: Fingerprinter,
        custom_ids: &mut HashSet<String>,
    ) -> Self {
        let fingerprint = fingerprinter.fingerprint(&line);
        let (request, custom_id) = match line.text.and_then(|text| BatchRequestInput::parse(&text))
        {
            Ok(input) => (input.validate(custom_ids), input.custom_id),
            Err(message) => (Err(message), Value::Null),
        };
        Self {
            number: line.number,
            fingerprint,
            custom_id,
            request,
        }
    }

    /// The bytes that it counts as while it is in flight.
    pub fn cost(&self, bytes_per_sequence: usize) -> usize {
        match &self.request {
            Ok(request) => request.body.len() + request.num_sequences * bytes_per_sequence,
            Err(_) => 0,
        }
    }

    pub async fn run(self, router: Router) -> LineResult {
        let request_id = random_id();
        let (status, body) = match self.request {
            Ok(request) => request.send(router, &request_id).await,
            Err(message) => bad_line(self.number, &message),
        };
        let mut error = None;
        if status != StatusCode::OK {
            error = Some(
                serde_json::from_slice::<ErrorBody>(&body)
                    .unwrap_or_default()
                    .error,
            );
        }
        let json = to_json(&BatchRequestOutput {
            id: format!("batch_req_{request_id}_{}", self.fingerprint),
            custom_id: self.custom_id,
            response: BatchResponseData {
                status_code: status.as_u16(),
                request_id: &request_id,
                body: serde_json::from_slice(&body).ok(),
            },
            error: error.as_ref().map(|error| BatchError {
                code: &error.r#type,
                message: &error.message,
            }),
        });
        LineResult {
            json,
            error: error.map(|error| error.message),
        }
    }
}

fn bad_line(number: usize, message: &str) -> (StatusCode, Bytes) {
    let status = StatusCode::BAD_REQUEST;
    let error = ErrorSummary {
        message: format!("line {number}: {message}"),
        r#type: "BadRequestError".into(),
        code: Some(status.as_u16()),
    };
    (status, to_json(&ErrorBody { error }).into())
}

impl LineRequest {
    async fn send(self, router: Router, request_id: &str) -> (StatusCode, Bytes) {
        loop {
            let request = Request::post(self.url)
                .header(REQUEST_ID_HEADER, request_id)
                .body(Body::from(self.body.clone()));
            let Ok(response) = router.clone().oneshot(request.unwrap_or_default()).await;
            let status = response.status();
            if status != StatusCode::TOO_MANY_REQUESTS {
                let body = response.into_body().collect().await.unwrap_or_default();
                return (status, body.to_bytes());
            }
            // With jitter, lines that failed together do not all retry together.
            tokio::time::sleep(RETRY_INTERVAL.mul_f64(1.0 + 9.0 * fastrand::f64())).await;
        }
    }
}
