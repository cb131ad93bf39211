use axum::http::StatusCode;
use axum::http::header::RETRY_AFTER;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use budget::{Budget, Shortage};
use engine::Invalid;
use serde_json::{Value, json};

/// A failure, in OpenAI's shape.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub field: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self {
            status,
            message: message.into(),
            field: None,
        }
    }

    /// For a body that its budget has no memory for.
    pub fn too_large(error: engine::Error) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, error.message)
    }

    /// A request that failed for want of a process, or of memory that others hold, may be tried
    /// again.
    pub fn given(self, budget: &Budget) -> Self {
        match budget.shortage() {
            Some(Shortage::Busy) => Self {
                status: StatusCode::TOO_MANY_REQUESTS,
                ..self
            },
            Some(Shortage::NoWorker) => Self {
                status: StatusCode::SERVICE_UNAVAILABLE,
                ..self
            },
            _ => self,
        }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::NOT_FOUND => "NotFoundError",
            StatusCode::TOO_MANY_REQUESTS => "RateLimitError",
            StatusCode::SERVICE_UNAVAILABLE => "ServiceUnavailableError",
            status if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": self.status.as_u16()}})
    }
}

impl From<Invalid> for ApiError {
    fn from(Invalid { field, message }: Invalid) -> Self {
        Self {
            status: StatusCode::BAD_REQUEST,
            message,
            field: Some(field),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let may_retry = matches!(
            self.status,
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
        );
        // The extension lets another protocol's route rewrite it.
        (
            self.status,
            may_retry.then_some([(RETRY_AFTER, "1")]),
            Extension(self.clone()),
            Json(self.body()),
        )
            .into_response()
    }
}
