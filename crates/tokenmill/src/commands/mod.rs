pub mod bench;
pub mod chat;
pub mod complete;
pub mod serve;
