//! Protocol-neutral requests. Every protocol, and Python, translates into a `GenerationRequest` or
//! a `PoolingRequest`, so that each field is validated in one place.

pub mod base;
pub mod body;
pub mod coerce;
pub mod context;
pub mod conversation;
pub mod deserialize;
mod fim;
pub mod generation;
pub mod messages;
pub mod pooling;
pub mod prompt;
pub mod sampling;
pub mod structured_outputs;
pub mod submission;
pub mod surrogates;
pub mod tools;
