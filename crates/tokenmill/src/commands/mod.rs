pub mod batch;
pub mod bench;
mod bench_serve;
pub mod cache;
pub mod chat;
pub mod complete;
pub mod inspect;
pub mod lab;
pub mod serve;
