//! A GPU's memory, and the sizes that the plan counts.

use std::sync::Arc;

use ops::{CacheSpec, Footprint, Result, StateSpec, WeightSpec, bail};

use crate::ffi::blas;
use crate::ffi::driver::{Buffer, Context};
use crate::jobs::{Address, View};
use crate::layout::{Format, Layout};
use crate::{experts, queue};

/// The most rows in a step.
pub const MOST_ROWS: usize = 65535;
/// A tensor has room for one token's experts, however small a step is.
const LEAST_ROWS: usize = 64;

fn aligned(bytes: usize) -> usize {
    bytes.next_multiple_of(256)
}

pub struct Region {
    pub address: Address,
    pub bytes: usize,
    _buffer: Arc<Buffer>,
}

pub struct Memory {
    context: Context,
    /// All that the plan counts is one allocation, since the driver rounds each up to 2 MiB.
    /// Without a plan each region is its own, so that a sanitizer sees its bounds.
    planned: Option<(Arc<Buffer>, Address)>,
    pub unused: usize,
}

impl Memory {
    pub fn new(context: Context, planned: Option<u64>) -> Result<Self> {
        let buffer = planned
            .map(|bytes| context.allocate(bytes as usize))
            .transpose()?;
        Ok(Self {
            context,
            planned: buffer
                .map(|buffer| (buffer.address, Arc::new(buffer)))
                .map(|(next, buffer)| (buffer, next)),
            unused: planned.unwrap_or(0) as usize,
        })
    }

    pub fn take(&mut self, bytes: usize) -> Result<Region> {
        let Some((buffer, next)) = &mut self.planned else {
            return self.context.allocate(bytes).map(|buffer| Region {
                address: buffer.address,
                bytes,
                _buffer: buffer.into(),
            });
        };
        if aligned(bytes) > self.unused {
            bail!(
                "plan-mismatch",
                "loading takes more memory than was planned; please report this"
            );
        }
        let address = *next;
        *next = address + aligned(bytes) as u64;
        self.unused = self.unused - aligned(bytes);
        Ok(Region {
            address,
            bytes,
            _buffer: buffer.clone(),
        })
    }
}

/// What only a projection reads next is kept as bf16, and all else as f32.
pub struct Tensor {
    pub(crate) region: Region,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    is_half: bool,
}

impl Tensor {
    pub(crate) fn new(memory: &mut Memory, rows: usize, columns: usize) -> Result<Self> {
        Ok(Self {
            region: memory.take(Self::bytes_for(rows, columns))?,
            rows: 0,
            columns: 0,
            is_half: false,
        })
    }

    fn bytes_for(rows: usize, columns: usize) -> usize {
        rows.max(LEAST_ROWS) * columns.next_multiple_of(8) * 4
    }

    pub(crate) fn reshape(&mut self, rows: usize, columns: usize, is_half: bool) -> View {
        self.rows = rows;
        self.columns = columns;
        self.is_half = is_half;
        assert!(
            self.view().skip_rows(rows).values <= self.region.address + self.region.bytes as u64
        );
        self.view()
    }

    pub(crate) fn view(&self) -> View {
        View {
            values: self.region.address,
            stride: self.columns.next_multiple_of(8) as u32,
            is_half: self.is_half.into(),
        }
    }
}

/// What a back end needs whatever its weights.
pub struct Scratch {
    /// A product's inputs, and then the scales of their rows.
    pub inputs: Region,
    /// For one operation at a time, which works in pieces that fit: partial sums, ranks' shares,
    /// and adjusted logits.
    pub spare: Region,
    /// The token of each pick of the latest step.
    pub picked: Region,
    pub routing: Region,
    pub blas: Region,
    pub messages: Region,
}

impl Scratch {
    fn sizes(largest_tensor: u64) -> [usize; 5] {
        let spare = aligned(2 * largest_tensor as usize).clamp(4 << 20, 128 << 20);
        [
            spare,
            4 * MOST_ROWS,
            experts::ROUTING_BYTES,
            blas::WORKSPACE_BYTES,
            queue::MESSAGE_BYTES,
        ]
    }

    pub fn new(memory: &mut Memory, workspace: u64, largest_tensor: u64) -> Result<Self> {
        let [spare, picked, routing, blas, messages] =
            Self::sizes(largest_tensor).map(|bytes| memory.take(bytes));
        Ok(Self {
            inputs: memory.take(workspace as usize)?,
            spare: spare?,
            picked: picked?,
            routing: routing?,
            blas: blas?,
            messages: messages?,
        })
    }
}

/// The same on every GPU, so a plan needs none.
pub struct GpuFootprint;

impl Footprint for GpuFootprint {
    fn weight(&self, spec: &WeightSpec) -> u64 {
        Layout::new(spec).bytes as u64
    }

    fn vector(&self, len: usize) -> u64 {
        aligned(4 * len) as u64
    }

    fn tensor(&self, rows: usize, columns: usize) -> u64 {
        aligned(Tensor::bytes_for(rows, columns)) as u64
    }

    fn workspace(&self, spec: &WeightSpec, rows: usize) -> u64 {
        aligned(rows * 2 * Format::of(spec).padded(spec.inputs)) as u64
    }

    fn overhead(&self, _cache: &CacheSpec, _vocabulary: usize, largest_tensor: u64) -> u64 {
        Scratch::sizes(largest_tensor)
            .map(aligned)
            .iter()
            .sum::<usize>() as u64
    }

    fn supports(&self, state: &StateSpec) -> bool {
        matches!(state, StateSpec::GatedDeltaNet(_))
    }

    /// The head is read once for this many rows.
    fn logit_rows(&self) -> usize {
        128
    }
}
