//! The formats that take more memory on a GPU than in the checkpoint.

use std::collections::BTreeMap;

use cuda::GpuFootprint;
use ops::Footprint;

use crate::TensorInventory;

/// The size of all the model's weights of one format.
#[derive(Default)]
pub struct Widened {
    pub stored_bytes: u64,
    pub loaded_bytes: u64,
}

/// By the format's name.
pub fn widened_on_gpu(inventory: &TensorInventory) -> BTreeMap<&'static str, Widened> {
    let mut formats = BTreeMap::<_, Widened>::new();
    for (entry, _) in inventory.matrices() {
        let spec = &entry.stored.spec;
        if GpuFootprint::widens(spec) {
            let widened = formats.entry(entry.stored.format).or_default();
            widened.stored_bytes += spec.bytes();
            widened.loaded_bytes += GpuFootprint.weight(spec);
        }
    }
    formats
}
