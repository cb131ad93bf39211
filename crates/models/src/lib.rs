//! Model architectures. A family's file turns its config into an [`Architecture`], and one [`Decoder`] runs them all on
//! any back end.

mod architecture;
mod decoder;
mod families;
mod loader;
mod rope;

pub use architecture::{Architecture, Context};
pub use decoder::{Decoder, StepSize};
