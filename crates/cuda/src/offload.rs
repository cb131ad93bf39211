//! Projections that stay in the host's memory. Two slots take turns: one is multiplied while the
//! next arrives.

use ops::Result;

use crate::ffi::driver::{Context, Event, Pinned, Stream};
use crate::jobs::Address;
use crate::memory::{Memory, Region};
use crate::queue::Command;

struct Slot {
    region: Region,
    holds: Option<usize>,
    is_free: Event,
    is_full: Event,
}

pub struct Conveyor {
    stream: Stream,
    slots: [Slot; 2],
    /// Each with the one that was needed after it the last time.
    projections: Vec<(Pinned, Option<usize>)>,
    /// The latest projection and its slot.
    last: (Option<usize>, usize),
}

impl Conveyor {
    pub fn new(context: Context, memory: &mut Memory, slot_bytes: u64) -> Result<Self> {
        let mut slot = || {
            Ok(Slot {
                region: memory.take(slot_bytes as usize)?,
                holds: None,
                is_free: context.event()?,
                is_full: context.event()?,
            })
        };
        Ok(Self {
            stream: context.stream()?,
            slots: [slot()?, slot()?],
            projections: Vec::new(),
            last: (None, 0),
        })
    }

    pub fn is_used(&self) -> bool {
        !self.projections.is_empty()
    }

    pub fn add(&mut self, weights: Pinned) -> usize {
        self.projections.push((weights, None));
        self.projections.len() - 1
    }

    /// Where the projection will be once these commands have run.
    pub fn bring(&mut self, projection: usize) -> (Address, Vec<Command>) {
        let slot = self
            .slots
            .iter()
            .position(|slot| slot.holds == Some(projection))
            .unwrap_or(1 - self.last.1);
        self.last
            .0
            .iter()
            .for_each(|&last| self.projections[last].1 = Some(projection));
        self.last = (Some(projection), slot);
        let mut commands = Vec::new();
        let next = self.projections[projection]
            .1
            .filter(|&next| next != projection);
        for (projection, slot) in [(projection, slot)]
            .into_iter()
            .chain(next.map(|next| (next, 1 - slot)))
        {
            if self.slots[slot].holds.replace(projection) != Some(projection) {
                commands.push(Command::Fetch { projection, slot });
            }
        }
        commands.push(Command::AwaitSlot(slot));
        (self.slots[slot].region.address, commands)
    }

    pub fn fetch(&self, projection: usize, slot: usize, compute: &Stream) -> Result<()> {
        let Slot {
            region,
            is_free,
            is_full,
            ..
        } = &self.slots[slot];
        let (weights, _) = &self.projections[projection];
        compute.record(is_free)?;
        self.stream.wait_for(is_free)?;
        self.stream.send(region.address, weights, 0, weights.len)?;
        self.stream.record(is_full)
    }

    pub fn await_slot(&self, slot: usize, compute: &Stream) -> Result<()> {
        compute.wait_for(&self.slots[slot].is_full)
    }
}
