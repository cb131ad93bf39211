//! The API server: OpenAI's and Anthropic's protocols with vLLM's extensions, over HTTP, from batch
//! files and in-process.
//!
//! A request passes through `http` and `routes` to `admission`, which parses it into a type of
//! `protocols`. That is translated into a protocol-neutral type of `request`, which is validated
//! and tokenized. `job` submits it to the engine, and has the protocol write the response.

mod admission;
mod app;
mod batch;
mod blocking;
mod error;
mod footprint;
mod http;
mod job;
mod local;
mod metrics;
mod openapi;
mod protocols;
mod request;
mod response;
mod routes;

pub use app::Settings;
pub use batch::{BatchFile, BatchSummary};
pub use error::ApiError;
pub use http::auth::Tenant;
pub use http::cors::Cors;
pub use http::listen::HttpServer;
pub use http::sites::Sites;
pub use http::socket::Listener;
pub use http::tls::Tls;
pub use local::{OfflineEngine, Submitted};
