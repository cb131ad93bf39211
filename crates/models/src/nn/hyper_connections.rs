//! Hyper-connections (Zhu et al., arXiv:2409.19606): several residual streams, of which each block
//! reads a mix, and to which it adds by weights that depend on the token.

use checkpoint::Config;
use ops::{Activation, Epilogue, MAX_STREAMS, Result, Role, RowwiseOp};
use serde_json::json;

use crate::config_keys::{count, epsilon};
use crate::graph::{Builder, Gemm, Linear, Mix, Module, NormConfig, Value, Vector};

fn num_streams(config: &Config, key: &str) -> Result<usize> {
    let streams = config.or(key, 4)?;
    if streams > MAX_STREAMS {
        return Err(config.invalid(key, &format!("at most {MAX_STREAMS}")));
    }
    Ok(streams)
}

/// The manifold-constrained kind (mHC; Xie et al., arXiv:2512.24880), which also mixes the streams.
pub struct HyperConnections {
    pub streams: usize,
    iterations: usize,
    eps: f32,
    norm: NormConfig,
}

impl HyperConnections {
    pub fn read(config: &Config, norm: NormConfig) -> Result<Self> {
        let config = &config.with_defaults(json!({"hc_sinkhorn_iters": 20}));
        Ok(Self {
            streams: num_streams(config, "hc_mult")?,
            iterations: count(config, "hc_sinkhorn_iters")?,
            eps: epsilon(config, "hc_eps", 1e-6)?,
            norm: norm.without_weight(),
        })
    }

    /// Runs `block` on a mix of the streams, and gives the next ones. The parameters' names in
    /// `layer` begin with `prefix`.
    pub fn around(
        &self,
        b: &mut Builder,
        layer: &Module,
        prefix: &str,
        x: Value,
        block: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        let streams = self.streams;
        let width = x.width / streams;
        let parameter = |name: &str| layer.at(format!("{prefix}_{name}"));
        let weights = self.weights(b, parameter, x, (2 + streams) * streams);
        let h = b.mix_streams(Mix::PerToken(weights, 0), x, width, 1);
        let h = block(b, h)?;
        let mixed = b.mix_streams(Mix::PerToken(weights, 2 * streams), x, width, streams);
        Ok(b.add_streams(Mix::PerToken(weights, streams), h, width, mixed))
    }

    /// Mixes the last streams into one.
    pub fn head(&self, b: &mut Builder, x: Value) -> Value {
        let parameter = |name: &str| {
            Module::model().at_any(&[&format!("hc_head_{name}"), &format!("hc_head.hc_{name}")])
        };
        let weights = self.weights(b, parameter, x, self.streams);
        b.mix_streams(Mix::PerToken(weights, 0), x, x.width / self.streams, 1)
    }

    fn weights(
        &self,
        b: &mut Builder,
        parameter: impl Fn(&str) -> Module,
        x: Value,
        count: usize,
    ) -> Value {
        let normed = self.norm.apply(Module::model(), x);
        let logits = b.linear(
            Linear::from(parameter("fn")).with_role(Role::Exact),
            normed,
            count,
        );
        let op = RowwiseOp::HyperConnection {
            streams: self.streams,
            scale: parameter("scale").into_vector((count / self.streams).min(3)),
            base: parameter("base").into_vector(count),
            iterations: self.iterations,
            eps: self.eps,
        };
        b.rowwise(op, None, logits)
    }
}

/// Qwen4's kind, in which a block reads the mean of the streams through a gate for each column.
pub struct GatedResidual {
    pub streams: usize,
    rank: usize,
    norm: NormConfig,
}

impl GatedResidual {
    pub fn read(config: &Config, norm: NormConfig) -> Result<Self> {
        Ok(Self {
            streams: num_streams(config, "hc_count")?,
            rank: config.or("hc_lowrank", 320)?,
            norm,
        })
    }

    /// Runs `block` on a mix of the streams, and adds its output to them.
    pub fn around(
        &self,
        b: &mut Builder,
        module: &Module,
        x: Value,
        block: impl FnOnce(&mut Builder, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.norm_streams(b, &module.at("hc_norm"), x);
        let inject = module.linear("block_inject_weight").with_role(Role::Exact);
        let weights = self.project(b, inject, normed, self.streams, Activation::Sigmoid);
        b.scale(Vector::Constant { len: 1, value: 2.0 }, weights);
        let h = self.gated_mean(b, module, normed);
        let h = block(b, h)?;
        Ok(b.add_streams(Mix::PerToken(weights, 0), h, h.width, x))
    }

    /// Mixes the last streams into one.
    pub fn head(&self, b: &mut Builder, module: &Module, x: Value) -> Value {
        let normed = self.norm_streams(b, &module.at("hc_norm"), x);
        self.gated_mean(b, module, normed)
    }

    /// A copy of `x`, with each stream normed by itself.
    pub fn norm_streams(&self, b: &mut Builder, norm: &Module, x: Value) -> Value {
        let norms = self.norm.grouped(
            norm.vector("weight", x.width),
            self.streams,
            x.width / self.streams,
        );
        let copy = b.copy(x);
        b.norm_columns(norms, copy)
    }

    fn gated_mean(&self, b: &mut Builder, module: &Module, normed: Value) -> Value {
        let linear = |name| module.linear(name).with_role(Role::Exact);
        let h = self.project(
            b,
            linear("input_mix_weight_down"),
            normed,
            self.rank,
            Activation::Silu,
        );
        b.gate(
            linear("input_mix_weight_up").weight(normed.width, self.rank),
            Activation::Sigmoid,
            h,
            normed,
        );
        b.mix_streams(
            Mix::Uniform(self.share()),
            normed,
            normed.width / self.streams,
            1,
        )
    }

    fn project(
        &self,
        b: &mut Builder,
        linear: Linear,
        x: Value,
        outputs: usize,
        activation: Activation,
    ) -> Value {
        let weight = linear.scaled(self.share()).weight(outputs, x.width);
        b.gemm(
            Gemm::column_parallel(vec![weight], Epilogue::Activate(activation)),
            x,
        )
    }

    fn share(&self) -> f32 {
        (self.streams as f32).recip()
    }
}
