//! Slots for adapters that arrive while the model runs.
//!
//! A slot is only memory. An adapter keeps its own shapes there, so it gives the same bits, at the
//! same speed, as one that was given at the start.

use checkpoint::LowRank;
use ops::{Device, Float, Result, Stored, WeightSpec};

use super::target::{part, plain_projection};
use super::{FindLora, LoadLinear, LoraModule, LoraTarget, LoraWeights, LoraWidths};
use crate::graph::Program;

#[derive(Clone, Copy, Debug, Default, Hash)]
pub struct LoraSlots {
    pub count: usize,
    pub max_rank: usize,
}

fn zeros(outputs: usize, inputs: usize) -> Stored {
    Stored::dense([outputs, inputs], Float::F32, move |rows| {
        Ok(vec![0.0; rows.len() * inputs])
    })
}

/// Loads one row that is as wide as any in a slot, so that the device has the kernels and the
/// workspace for them from the start.
pub fn reserve_kernels(device: &mut impl Device, rows: usize, widths: LoraWidths) -> Result<()> {
    if widths.rank > 0 {
        let row = zeros(1, widths.columns.max(widths.rank));
        device.load_linear(plain_projection(vec![part(row, 0, 1.0)], rows))?;
    }
    Ok(())
}

impl<D: Device> Program<D> {
    fn lora_targets(&self) -> impl Iterator<Item = &LoraTarget> {
        self.linears
            .iter()
            .filter_map(|linear| linear.target.as_ref())
    }

    pub fn lora_modules(&self) -> impl Iterator<Item = &LoraModule> {
        self.lora_targets().flat_map(LoraTarget::modules)
    }

    /// The weights of an adapter that has this rank in every module.
    pub fn lora_specs(&self, rank: usize) -> Result<Vec<WeightSpec>> {
        let find = |module: &LoraModule| {
            Ok(Some(LowRank {
                down: zeros(rank, module.inputs),
                up: zeros(module.outputs, rank),
            }))
        };
        let mut specs = Vec::new();
        for target in self.lora_targets() {
            for projection in target.projections(&find)?.iter().flatten() {
                specs.extend(projection.parts.iter().map(|part| part.weight.spec));
            }
        }
        Ok(specs)
    }

    pub fn clear_lora_slot(&mut self, slot: usize) {
        for linear in &mut self.linears {
            if linear.target.is_some() {
                linear.adapters[self.first_lora_slot + slot] = None;
            }
        }
    }

    /// Adds some modules to a slot. The modules of one projection must come together.
    pub fn fill_lora_slot(
        &mut self,
        slot: usize,
        find: &FindLora,
        load: &mut LoadLinear<D>,
    ) -> Result<()> {
        for linear in &mut self.linears {
            if let Some(target) = &linear.target
                && let Some(weights) = LoraWeights::load(target, find, load)?
            {
                linear.adapters[self.first_lora_slot + slot] = Some(weights);
            }
        }
        Ok(())
    }
}
