//! Model architectures.
//!
//! A file in `families` records its forward pass as a `graph`, from the layers in `nn`. A
//! [`Network`] runs any such graph on any back end.

mod architecture;
mod config_keys;
mod decoder;
mod draft_head;
mod encoders;
mod families;
mod graph;
mod network;
mod nn;
mod patches;
mod rope;
mod summary;
mod tower;
mod vision;
mod wiring;

pub use architecture::{Architecture, Context, Task};
pub use decoder::{embedding_table, head_table, stored_head};
pub use draft_head::{DraftHead, DraftPass};
pub use families::{Eagle3Config, families_table};
pub use graph::{LoraModule, LoraSlots};
pub use network::{Network, StepSize};
pub use patches::{EncoderStage, Patches};
pub use vision::Vision;
pub use wiring::{Producer, ReaderGroup, Wiring};
