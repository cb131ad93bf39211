//! Anthropic's Messages API.

mod request;
mod response;

pub use request::{AnthropicCountTokensRequest, AnthropicMessagesRequest};
pub use response::{AnthropicErrorResponse, is_anthropic_path, rewrite_errors};
