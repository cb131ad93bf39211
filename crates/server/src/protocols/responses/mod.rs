//! OpenAI's Responses API.

mod calls;
mod history;
mod input;
mod request;
mod response;
mod store;
pub mod stored;
mod tools;
mod writer;

pub use request::ResponsesRequest;
pub use response::ResponsesResponse;
pub use store::ResponseStore;
