//! Model architectures. A family's file turns its config into an [`Architecture`], and one
//! [`Network`] runs them all on any back end.

mod adapted;
mod architecture;
mod blocks;
mod decoder;
mod families;
mod layers;
mod loader;
mod network;
mod patches;
mod rope;
mod stack;
mod tower;
mod vision;
mod wiring;

pub use architecture::{Architecture, Context, Task};
pub use decoder::{head_table, stored_head};
pub use network::{Network, StepSize};
pub use patches::{Patches, Stage};
pub use vision::Vision;
pub use wiring::{Feeder, Link, Wiring};
