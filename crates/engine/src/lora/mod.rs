//! LoRA adapters: their names, which callers' threads share, and each replica's slots.

mod registry;
mod slots;

use executor::AdapterFile;
pub use registry::{AdapterInfo, AdapterRegistry};
pub use slots::{LoraSlots, ReadyCall, SlotToken};

/// An adapter's weights. A request holds them, so nothing that happens to the name affects it.
pub struct LoraAdapter {
    /// Of its content.
    pub hash: [u8; 32],
    pub location: Location,
}

pub enum Location {
    /// It was given at the start, and is always on the device, with this index.
    Fixed(usize),
    /// It is copied into a slot when a request needs it.
    File(AdapterFile),
}
