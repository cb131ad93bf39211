//! Linear layers, as a device is asked to load and run them.

use crate::{Activation, Device, Norm, Stored};

/// Weights that read the same input and run as one GEMM, like vLLM's `MergedColumnParallelLinear`.
pub struct Projection {
    pub parts: Vec<Part>,
    pub epilogue: Epilogue,
    /// Whether an all-gather follows, so that every rank holds the whole output.
    pub gather_output: bool,
    /// The most rows that it is given at once.
    pub max_rows: usize,
}

/// One rank's shard of one weight.
pub struct Part {
    pub weight: Stored,
    pub bias: Option<Stored>,
    /// The output column that its first row produces.
    pub column: usize,
    /// The first input column that it reads. It must read them all if a norm is fused in.
    pub first_input: usize,
    /// Multiplies its outputs, with their bias, before the epilogue.
    pub scale: f32,
}

/// What a GEMM does with its products as it writes them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Epilogue {
    /// Each part fills its own columns.
    Plain,
    /// Adds to the output, as in a residual connection.
    Add,
    Activate(Activation),
    /// `activation(gate) * up`, for two parts with the same columns.
    Gate(Activation),
    /// Multiplies the output by `activation(x)`.
    Scale(Activation),
    /// `cap * tanh(x / cap)`.
    SoftCap(f32),
}

/// The input of a linear layer, with the norm that is fused into it.
pub struct LinearInput<'a, D: Device> {
    pub x: &'a D::Tensor,
    pub norm: Option<&'a Norm<D>>,
}

/// What LoRA adapters add to a projection's products, before the epilogue.
pub struct Addend<'a, T> {
    /// In the output's columns. With [`Epilogue::Gate`], `up`'s columns follow `gate`'s.
    pub values: &'a T,
    /// For each output row, its row of `values`.
    pub rows: &'a [Option<u32>],
}
