//! LoRA (Hu et al., arXiv:2106.09685). Each row of a batch may have its own adapter, or none.

mod slots;
mod target;

use ops::{Addend, Backend, Device, LinearInput, Projection, Result};
pub use slots::{LoraSlots, reserve_kernels};
pub use target::{FindLora, LoraModule, LoraTarget};

use super::LoadOptions;

/// Loads a projection onto a device.
pub type LoadLinear<'a, D> = dyn FnMut(Projection) -> Result<<D as Device>::Linear> + 'a;

pub struct LinearWithLora<D: Device> {
    pub base: D::Linear,
    /// `None` if it can have no adapter.
    target: Option<LoraTarget>,
    /// One for each of the model's adapters, and then one for each slot. Some may leave this layer
    /// alone.
    adapters: Vec<Option<LoraWeights<D>>>,
    width: usize,
}

/// One adapter's matrices for all parts of a projection, stacked.
struct LoraWeights<D: Device> {
    lora_a: D::Linear,
    lora_b: D::Linear,
    rank: usize,
    /// A gate has an addend for each of its two halves.
    addend_width: usize,
}

/// The buffers that all layers' adapters share.
pub struct LoraWorkspace<D: Device> {
    /// One adapter's rows of the input, and then of its product.
    rows: D::Tensor,
    shrunk: D::Tensor,
    addends: D::Tensor,
}

/// The widths that the workspace needs.
#[derive(Clone, Copy, Default)]
pub struct LoraWidths {
    columns: usize,
    rank: usize,
}

impl<D: Device> LoraWorkspace<D> {
    /// Gives nothing if no layer has an adapter.
    pub fn new(device: &mut D, rows: usize, widths: LoraWidths) -> Result<Option<Self>> {
        if widths.rank == 0 {
            return Ok(None);
        }
        Ok(Some(Self {
            rows: device.alloc_local_tensor(rows, widths.columns)?,
            shrunk: device.alloc_local_tensor(rows, widths.rank)?,
            addends: device.alloc_local_tensor(rows, widths.columns)?,
        }))
    }
}

impl<D: Device> LinearWithLora<D> {
    /// Loads the projection, with its part of the adapters that were given at the start.
    pub fn load(
        device: &mut D,
        projection: Projection,
        width: usize,
        target: Option<LoraTarget>,
        options: &LoadOptions,
        widths: &mut LoraWidths,
    ) -> Result<Self> {
        let mut adapters = Vec::new();
        if let Some(target) = &target {
            for adapter in options.adapters {
                let find = |module: &LoraModule| module.find_in(adapter, options.family);
                let load = &mut |projection| device.load_linear(projection);
                let weights = LoraWeights::load(target, &find, load)?;
                widths.rank = widths
                    .rank
                    .max(weights.as_ref().map_or(0, |weights| weights.rank));
                adapters.push(weights);
            }
            let slots = options.lora_slots;
            if slots.count > 0 {
                adapters.extend((0..slots.count).map(|_| None));
                widths.rank = widths.rank.max(target.modules().count() * slots.max_rank);
            }
            widths.columns = widths.columns.max(target.columns());
        }
        Ok(Self {
            base: device.load_linear(projection)?,
            target,
            adapters,
            width,
        })
    }
}

impl<D: Device> LoraWeights<D> {
    /// Gives nothing if the adapter leaves the projection alone.
    fn load(
        target: &LoraTarget,
        find: &FindLora,
        load: &mut LoadLinear<D>,
    ) -> Result<Option<Self>> {
        let Some([lora_a, lora_b]) = target.projections(find)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            rank: lora_b.parts[0].weight.spec.inputs,
            addend_width: target.addend_width,
            lora_a: load(lora_a)?,
            lora_b: load(lora_b)?,
        }))
    }
}

impl<B: Backend> LinearWithLora<B> {
    /// `row_adapters` has each row's adapter, or is empty if no row has one.
    pub fn forward(
        &self,
        backend: &mut B,
        LinearInput { x, norm }: LinearInput<B>,
        row_adapters: &[Option<usize>],
        workspace: Option<&mut LoraWorkspace<B>>,
        out: &mut B::Tensor,
    ) {
        let Some(LoraWorkspace {
            rows,
            shrunk,
            addends,
        }) = workspace
        else {
            return backend.linear(x, norm, &self.base, self.width, out);
        };
        let mut addend_rows = vec![None; row_adapters.len()];
        let mut num_addends = 0;
        for (adapter, weights) in self.adapters.iter().enumerate() {
            let Some(weights) = weights else {
                continue;
            };
            let uses_adapter = |&row: &u32| row_adapters[row as usize] == Some(adapter);
            let adapted: Vec<u32> = (0..row_adapters.len() as u32)
                .filter(uses_adapter)
                .collect();
            if adapted.is_empty() {
                continue;
            }
            backend.select_rows(x, &adapted, rows);
            backend.linear(rows, norm, &weights.lora_a, weights.rank, shrunk);
            backend.linear(shrunk, None, &weights.lora_b, weights.addend_width, rows);
            let mut moves = Vec::new();
            for (product_row, row) in (0..).zip(adapted) {
                moves.push((product_row, num_addends));
                addend_rows[row as usize] = Some(num_addends);
                num_addends += 1;
            }
            backend.scatter_rows(rows, &moves, addends);
        }
        if num_addends == 0 {
            return backend.linear(x, norm, &self.base, self.width, out);
        }
        let addend = Addend {
            values: &*addends,
            rows: &addend_rows,
        };
        backend.linear_with_addend(x, norm, &self.base, addend, self.width, out);
    }
}
