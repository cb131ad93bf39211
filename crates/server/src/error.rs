use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use engine::Invalid;
use serde_json::{Value, json};

/// A failure, in OpenAI's shape.
#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    pub field: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), field: None }
    }

    pub fn body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "AuthenticationError",
            StatusCode::NOT_FOUND => "NotFoundError",
            status if status.is_client_error() => "BadRequestError",
            _ => "InternalServerError",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.field, "code": self.status.as_u16()}})
    }
}

impl From<Invalid> for ApiError {
    fn from(Invalid { field, message }: Invalid) -> Self {
        Self { status: StatusCode::BAD_REQUEST, message, field: Some(field) }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(self.body())).into_response()
    }
}
