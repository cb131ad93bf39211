//! OpenAI's Responses API, without its storage.

mod request;
mod response;

pub use request::ResponsesRequest;
