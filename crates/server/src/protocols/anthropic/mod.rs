//! Anthropic's Messages API.

mod content;
mod errors;
pub mod models;
mod request;
mod response;
mod tools;

pub use errors::{AnthropicErrorResponse, REQUEST_ID_HEADER, adapt_response, is_anthropic_path};
pub use request::{AnthropicCountTokensRequest, AnthropicMessagesRequest};
