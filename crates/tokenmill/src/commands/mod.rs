//! The subcommands. Each turns its flags into a library call, and prints the result.

pub mod batch;
pub mod bench;
mod bench_serve;
pub mod cache;
pub mod chat;
pub mod compare;
pub mod complete;
pub mod doctor;
pub mod eval;
pub mod inspect;
pub mod quantize;
pub mod serve;
