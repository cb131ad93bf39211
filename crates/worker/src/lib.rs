//! Child processes, for work that a thread could neither limit nor cancel. A library call that runs
//! for minutes, allocates gigabytes or overflows its stack then ends only its own process.
//!
//! A [`Zygote`] is this program, run again with [`SUBCOMMAND`]. It builds the state that all
//! workers of one [`Service`] share, and forks a [`Worker`] for each request. A worker reports its
//! CPU time and memory as it runs, and exits when its socket closes.

mod child;
mod ffi;
mod parent;
mod wire;

pub use child::run_zygote;
pub use parent::{Worker, Zygote, set_program};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The first argument of a zygote. The second is its service's name.
pub const SUBCOMMAND: &str = "__worker";

/// The work that one kind of worker does. Its errors are messages for the user.
pub trait Service: Sized + Send + 'static {
    const NAME: &str;

    type Setup: Serialize + DeserializeOwned;
    type Request: Serialize + DeserializeOwned;
    type Reply: Serialize + DeserializeOwned;

    /// Runs once, in the zygote. It must start no thread.
    fn new(setup: Self::Setup) -> Result<Self, String>;

    fn handle(&mut self, request: Self::Request) -> Result<Self::Reply, String>;
}
