//! Adapters that arrive while the model runs: a private copy of each, and the slots that they are
//! loaded into, a layer at a time.

mod file;
mod slot;

use cluster::Channel;
pub use file::AdapterFile;
use file::LayerWeights;
use models::LoraModule;
use ops::{Backend, Result};
pub use slot::{LoraSlot, cpu_slots, gpu_slots};

use crate::model_runner::ModelRunner;

impl<B: Backend> ModelRunner<B> {
    /// Loads this rank's shard of one of an [`AdapterFile`]'s layers. The first empties the slot.
    pub fn load_lora_layer(&mut self, slot: usize, is_first: bool, bytes: &[u8]) -> Result<()> {
        let memory = &mut self.lora_slots[slot];
        if is_first {
            self.network.clear_lora_slot(slot);
            memory.clear(&mut self.backend)?;
        }
        let weights = LayerWeights::decode(bytes)?;
        let find = |module: &LoraModule| Ok(weights.find(module));
        let load = &mut |projection| memory.load_linear(&mut self.backend, projection);
        self.network.fill_lora_slot(slot, &find, load)
    }

    /// On a worker: receives the layer, and tells the driver once it is loaded.
    pub fn receive_lora_layer(&mut self, slot: usize, is_first: bool) -> Result<()> {
        let bytes = self.parallel.transport.receive(0, Channel::Work)?;
        self.load_lora_layer(slot, is_first, &bytes)?;
        self.parallel
            .transport
            .send(0, Channel::Sampling, Vec::new());
        Ok(())
    }
}
