//! CPU offload with double buffering: one slot on the GPU is multiplied while the next layer's
//! weights are copied into the other.

use ops::Result;

use crate::ffi::driver::{Context, Event, Pinned, Stream};
use crate::memory::{Memory, Region};
use crate::params::Address;
use crate::queue::Command;

struct Slot {
    region: Region,
    /// The projection that it holds once the recorded commands have run.
    projection: Option<usize>,
    released: Event,
    filled: Event,
}

struct OffloadedProjection {
    weights: Pinned,
    /// The projection that followed it last time, which is the one to prefetch.
    successor: Option<usize>,
}

pub struct OffloadPrefetcher {
    copy_stream: Stream,
    slots: [Slot; 2],
    projections: Vec<OffloadedProjection>,
    last_projection: Option<usize>,
    last_slot: usize,
}

impl OffloadPrefetcher {
    pub fn new(context: Context, memory: &mut Memory, slot_bytes: u64) -> Result<Self> {
        let mut slot = || {
            Ok(Slot {
                region: memory.allocate(slot_bytes as usize)?,
                projection: None,
                released: context.event()?,
                filled: context.event()?,
            })
        };
        Ok(Self {
            copy_stream: context.stream()?,
            slots: [slot()?, slot()?],
            projections: Vec::new(),
            last_projection: None,
            last_slot: 0,
        })
    }

    pub fn is_used(&self) -> bool {
        !self.projections.is_empty()
    }

    /// Returns the projection's index.
    pub fn add(&mut self, weights: Pinned) -> usize {
        self.projections.push(OffloadedProjection {
            weights,
            successor: None,
        });
        self.projections.len() - 1
    }

    /// Records the commands that bring `projection` to the GPU and prefetch its successor. Returns
    /// the address that it will have.
    pub fn schedule(&mut self, projection: usize, commands: &mut Vec<Command>) -> Address {
        let slot = self
            .slots
            .iter()
            .position(|slot| slot.projection == Some(projection))
            .unwrap_or(1 - self.last_slot);
        if let Some(last) = self.last_projection {
            self.projections[last].successor = Some(projection);
        }
        self.last_projection = Some(projection);
        self.last_slot = slot;
        self.assign(projection, slot, commands);
        if let Some(next) = self.projections[projection].successor
            && next != projection
        {
            self.assign(next, 1 - slot, commands);
        }
        commands.push(Command::WaitForSlot(slot));
        self.slots[slot].region.address
    }

    fn assign(&mut self, projection: usize, slot: usize, commands: &mut Vec<Command>) {
        if self.slots[slot].projection != Some(projection) {
            self.slots[slot].projection = Some(projection);
            commands.push(Command::Prefetch { projection, slot });
        }
    }

    pub fn prefetch(&self, projection: usize, slot: usize, compute: &Stream) -> Result<()> {
        let slot = &self.slots[slot];
        let weights = &self.projections[projection].weights;
        compute.record(&slot.released)?;
        self.copy_stream.wait_for(&slot.released)?;
        self.copy_stream
            .copy_to_device(slot.region.address, weights, 0, weights.len)?;
        self.copy_stream.record(&slot.filled)
    }

    pub fn wait_for_slot(&self, slot: usize, compute: &Stream) -> Result<()> {
        compute.wait_for(&self.slots[slot].filled)
    }
}
