//! OpenAI's and Anthropic's protocols in vLLM's dialect: over HTTP, from batch files, and within a
//! process.

mod access;
mod app;
mod auth;
mod batch;
mod blocks;
mod body;
mod chat;
mod choices;
mod connection;
mod constraints;
mod context;
mod error;
mod fields;
mod footprint;
mod job;
mod json;
mod lanes;
mod listen;
mod local;
mod logprobs;
mod messages;
mod metered;
mod metrics;
mod params;
mod pooling;
mod receive;
mod routes;
mod sites;
mod tls;
mod tools;

use app::App;
pub use app::Settings;
pub use auth::Tenant;
pub use batch::{BatchFile, BatchSummary};
pub use listen::{Cors, Listening};
pub use local::{Local, Submitted};
pub use sites::Sites;
pub use tls::Tls;
