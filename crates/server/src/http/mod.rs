//! The HTTP layer: listening, connections, access control and receiving bodies.

pub mod access;
pub mod auth;
mod connection;
pub mod cors;
pub mod listen;
mod metered;
pub mod receive;
mod root_path;
pub mod sites;
pub mod socket;
pub mod tls;
