//! The error of a request in any protocol, and its body in OpenAI's format.

use std::fmt::{self, Display};

use axum::http::header::RETRY_AFTER;
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use budget::{Budget, Shortage};
use config::Invalid;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

/// How much of a client's value an error message quotes.
const MAX_QUOTED_CHARS: usize = 80;

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The path of the field at fault, such as `messages[0].role`.
    pub field: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct ErrorResponse<'a> {
    error: ErrorInfo<'a>,
}

#[derive(Serialize, ToSchema)]
struct ErrorInfo<'a> {
    message: &'a str,
    r#type: &'static str,
    param: Option<&'a str>,
    code: u16,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            field: None,
        }
    }

    pub(crate) fn bad_field(field: &str, message: impl Into<String>) -> Self {
        Invalid::new(field, message).into()
    }

    /// "`field` must be `expected`, got `found`".
    pub(crate) fn bad_value(field: &str, expected: impl Display, found: impl Display) -> Self {
        Invalid::value(field, expected, found).into()
    }

    pub(crate) fn unsupported(field: &str, value: impl Serialize, advice: &str) -> Self {
        let message = format!("{field} is not supported, got {}; {advice}", quote(value));
        Self::bad_field(field, message)
    }

    /// For a body that its budget has no memory for.
    pub(crate) fn too_large(error: ops::Error) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, error.message)
    }

    /// Gives a status that invites a retry, if the request failed for lack of a worker process or
    /// of memory that other requests hold.
    pub(crate) fn with_shortage(self, budget: &Budget) -> Self {
        let status = match budget.shortage() {
            Some(Shortage::Busy) => StatusCode::TOO_MANY_REQUESTS,
            Some(Shortage::NoWorker) => StatusCode::SERVICE_UNAVAILABLE,
            _ => self.status,
        };
        Self { status, ..self }
    }

    pub(crate) fn body(&self) -> ErrorResponse<'_> {
        let r#type = match self.status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::TOO_MANY_REQUESTS => "RateLimitError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            status if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        let error = ErrorInfo {
            message: &self.message,
            r#type,
            param: self.field.as_deref(),
            code: self.status.as_u16(),
        };
        ErrorResponse { error }
    }
}

impl Display for ApiError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for ApiError {}

impl From<Invalid> for ApiError {
    fn from(invalid: Invalid) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message: invalid.message,
            field: Some(invalid.field),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        // The extension lets Anthropic's routes write the error in their own format.
        let extension = Extension(self.clone());
        let mut response = (self.status, extension, Json(self.body())).into_response();
        if let StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE = self.status {
            let seconds = HeaderValue::from_static("1");
            response.headers_mut().insert(RETRY_AFTER, seconds);
        }
        response
    }
}

/// A client's value as JSON, cut to a length that suits a message.
pub fn quote(value: impl Serialize) -> String {
    let text = serde_json::to_string(&value).unwrap_or_default();
    match text.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// For a field that only some variants of an object must have.
pub fn required<T>(value: Option<T>, parent: &str, key: &str, expected: &str) -> Result<T> {
    value.ok_or_else(|| ApiError::bad_value(&format!("{parent}.{key}"), expected, "nothing"))
}

/// Fails if a field is set that is not supported, and that would change the answer.
pub fn reject(field: &str, value: &Option<Value>, advice: &str) -> Result<()> {
    reject_unless(field, value, |_| false, advice)
}

/// As `reject`, but accepts a value that asks for nothing.
pub fn reject_unless(
    field: &str,
    value: &Option<Value>,
    is_no_op: impl FnOnce(&Value) -> bool,
    advice: &str,
) -> Result<()> {
    match value {
        Some(value) if !is_no_op(value) => Err(ApiError::unsupported(field, value, advice)),
        _ => Ok(()),
    }
}

pub fn is_empty_list(value: &Value) -> bool {
    value.as_array().is_some_and(Vec::is_empty)
}
