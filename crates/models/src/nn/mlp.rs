//! Dense MLPs, up to their last projection.

use ops::{Activation, Epilogue};

use crate::graph::{Builder, Gemm, Input, Linear, Module, Value, Weight};

#[derive(Clone, Copy)]
pub struct MlpConfig {
    pub intermediate_size: usize,
    pub activation: Activation,
    pub has_bias: bool,
}

impl MlpConfig {
    pub fn linear(&self, mlp: &Module, name: &str) -> Linear {
        mlp.linear(name).with_bias(self.has_bias)
    }

    pub fn down_proj(&self, mlp: &Module) -> Linear {
        self.linear(mlp, "down_proj")
    }
}

/// `activation(gate_proj(x)) * up_proj(x)`.
pub fn gate_up(b: &mut Builder, mlp: &Module, x: &Input, config: &MlpConfig) -> Value {
    let weight = |name| {
        config
            .linear(mlp, name)
            .weight(config.intermediate_size, x.width())
    };
    glu(
        b,
        weight("gate_proj"),
        weight("up_proj"),
        x,
        config.activation,
    )
}

/// A gated linear unit (Shazeer, arXiv:2002.05202), of any two weights and with any activation.
pub fn glu(b: &mut Builder, gate: Weight, up: Weight, x: &Input, activation: Activation) -> Value {
    b.gemm(
        Gemm::column_parallel(vec![gate, up], Epilogue::Gate(activation)),
        x,
    )
}

/// `activation(linear(x))`, for an MLP with no gate.
pub fn activated(b: &mut Builder, linear: Linear, x: &Input, config: &MlpConfig) -> Value {
    let weight = linear.weight(config.intermediate_size, x.width());
    b.gemm(
        Gemm::column_parallel(vec![weight], Epilogue::Activate(config.activation)),
        x,
    )
}
