//! Dense MLPs.

use ops::{Activation, Epilogue, Role};

use crate::graph::{Builder, Gemm, Input, Linear, Module, Value};

#[derive(Clone, Copy)]
pub struct MlpConfig {
    pub intermediate_size: usize,
    pub activation: Activation,
    pub has_bias: bool,
    pub names: MlpNames,
    /// Multiplies its output.
    pub scale: f32,
}

/// An MLP's modules, with the last projection last.
#[derive(Clone, Copy)]
pub enum MlpNames {
    /// A gated linear unit (Shazeer, arXiv:2002.05202): `activation(gate(x)) * up(x)`.
    Gated([&'static str; 3]),
    /// The same, with `gate` and then `up` in one module.
    Fused([&'static str; 2]),
    /// `activation(up(x))`.
    Plain([&'static str; 2]),
}

impl MlpNames {
    pub const LLAMA: Self = Self::Gated(["gate_proj", "up_proj", "down_proj"]);
    pub const W1_W3_W2: Self = Self::Gated(["w1", "w3", "w2"]);
    pub const GATE_UP: Self = Self::Fused(["gate_up_proj", "down_proj"]);
    pub const UP_DOWN: Self = Self::Plain(["up_proj", "down_proj"]);
}

impl MlpConfig {
    /// Llama's.
    pub fn new(intermediate_size: usize, activation: Activation) -> Self {
        Self {
            intermediate_size,
            activation,
            has_bias: false,
            names: MlpNames::LLAMA,
            scale: 1.0,
        }
    }

    /// One with biases and no gate.
    pub fn plain(
        intermediate_size: usize,
        activation: Activation,
        names: [&'static str; 2],
    ) -> Self {
        Self {
            has_bias: true,
            names: MlpNames::Plain(names),
            ..Self::new(intermediate_size, activation)
        }
    }

    pub fn with_size(self, intermediate_size: usize) -> Self {
        Self {
            intermediate_size,
            ..self
        }
    }

    pub fn linear(&self, mlp: &Module, name: &str) -> Linear {
        mlp.linear(name).with_bias(self.has_bias)
    }

    pub fn down_proj(&self, mlp: &Module) -> Linear {
        let (MlpNames::Gated([.., name]) | MlpNames::Fused([_, name]) | MlpNames::Plain([_, name])) =
            self.names;
        self.linear(mlp, name)
            .with_role(Role::Down)
            .scaled(self.scale)
    }

    /// All but the last projection.
    pub fn up(&self, b: &mut Builder, mlp: &Module, x: &Input) -> Value {
        let size = self.intermediate_size;
        let weight = |name, outputs| self.linear(mlp, name).weight(outputs, x.width());
        let gated = Epilogue::Gate(self.activation);
        let gemm = match self.names {
            MlpNames::Gated([gate, up, _]) => {
                Gemm::column_parallel(vec![weight(gate, size), weight(up, size)], gated)
            }
            MlpNames::Fused([gate_up, _]) => {
                let both = weight(gate_up, 2 * size);
                Gemm::column_parallel(vec![both.rows(0..size), both.rows(size..2 * size)], gated)
            }
            MlpNames::Plain([up, _]) => {
                Gemm::column_parallel(vec![weight(up, size)], Epilogue::Activate(self.activation))
            }
        };
        b.gemm(gemm, x)
    }

    pub fn forward(&self, b: &mut Builder, mlp: &Module, x: &Input) -> Value {
        let h = self.up(b, mlp, x);
        b.linear(self.down_proj(mlp), h, x.width())
    }

    /// `x += mlp(input)`.
    pub fn add(&self, b: &mut Builder, mlp: &Module, input: &Input, x: Value) -> Value {
        let h = self.up(b, mlp, input);
        b.linear_add(self.down_proj(mlp), h, x)
    }
}
