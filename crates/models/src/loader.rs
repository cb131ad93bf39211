//! Finds a decoder's weights by name, takes this rank's rows of each, and hands them to the device.

use std::ops::Range;

use ops::{Attention, Combine, Device, Experts, Mlp, Norm, NormKind, Part, Projection, Result, Role, Source, Stored};

use crate::Architecture;
use crate::architecture::{Routing, Up};

pub struct Loader<'a, D> {
    pub device: &'a mut D,
    pub source: &'a dyn Source,
    pub model: &'a Architecture,
}

/// A whole weight with its bias.
struct Affine {
    weight: Stored,
    bias: Option<Stored>,
}

impl Affine {
    fn rows(&self, rows: Range<usize>) -> Self {
        Self { weight: self.weight.rows(rows.clone()), bias: self.bias.as_ref().map(|bias| bias.rows(rows)) }
    }

    /// These rows, in their place in a result that begins at `first_column`.
    fn part(&self, rows: Range<usize>, first_column: usize) -> Part {
        let Self { weight, bias } = self.rows(rows.clone());
        Part { weight, bias, column: first_column + rows.start }
    }
}

impl<D: Device> Loader<'_, D> {
    fn find(&self, module: &str, [outputs, inputs]: [usize; 2], role: Role, needs_bias: bool) -> Result<Affine> {
        let is_layer = matches!(role, Role::Projection | Role::Sensitive);
        let role = if is_layer && self.model.names.transposed { Role::Transposed } else { role };
        let (weight, bias) = (self.source.matrix(module, outputs, inputs, role)?, format!("{module}.bias"));
        let bias =
            (needs_bias || self.source.contains(&bias)).then(|| self.source.vector(&bias, outputs)).transpose()?;
        Ok(Affine { weight, bias })
    }

    /// Each rank computes its share of the outputs, and then all have the whole.
    fn shared(&mut self, weights: &[Affine], combine: Combine) -> Result<D::Linear> {
        let rows = self.device.rank().outputs(weights[0].weight.spec.outputs);
        let parts = weights.iter().map(|weight| weight.part(rows.clone(), 0)).collect();
        self.device.linear(Projection { parts, combine, join: true })
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2], role: Role, needs_bias: bool) -> Result<D::Linear> {
        self.shared(&[self.find(module, shape, role, needs_bias)?], Combine::Plain)
    }

    pub fn attention_out(&mut self, module: &str) -> Result<D::Linear> {
        let Architecture { hidden, heads, biases, .. } = *self.model;
        let weight = self.find(module, [hidden, heads.query * heads.dim], Role::Projection, biases[1])?;
        self.shared(&[weight], self.residual())
    }

    /// A layer's results go straight onto the residual stream, unless a norm lies between.
    pub fn residual(&self) -> Combine {
        if self.model.names.output_norms.is_some() { Combine::Plain } else { Combine::Add }
    }

    /// The embedding or the head.
    pub fn vocabulary(&mut self, module: &str) -> Result<D::Linear> {
        let table = self.find(module, [self.model.vocabulary, self.model.hidden], Role::Vocabulary, false)?;
        self.shared(&[table], self.model.logit_cap.map_or(Combine::Plain, Combine::SoftCap))
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector> {
        self.device.vector(&self.source.vector(name, len)?)
    }

    pub fn norm(&mut self, module: &str, len: usize) -> Result<Norm<D>> {
        let (kind, weight) = (self.model.norm, self.vector(&format!("{module}.weight"), len)?);
        let bias = (kind == NormKind::Layer).then(|| self.vector(&format!("{module}.bias"), len)).transpose()?;
        Ok(Norm { kind, epsilon: self.model.epsilon, weight, bias })
    }

    /// A rank needs only the projections of its own heads, so nothing is exchanged.
    pub fn qkv(&mut self, module: &str, layer: usize) -> Result<D::Linear> {
        let Architecture { heads, hidden, names, biases, .. } = self.model;
        let starts = [0, heads.key_column(0), heads.value_column(0), heads.value_column(heads.kv)];
        let find =
            |name: &str, outputs, role| self.find(&format!("{module}.{name}"), [outputs, *hidden], role, biases[0]);
        let fused = (names.qkv.len() == 1).then(|| find(names.qkv[0], starts[3], Role::Projection)).transpose()?;
        let (queries, kv) = heads.share(self.device.rank());
        let [key_role, value_role] = self.model.kv_roles(layer);
        let parts = [(&queries, Role::Projection), (&kv, key_role), (&kv, value_role)].into_iter().enumerate();
        let parts = parts.map(|(index, (held, role))| {
            let whole = match &fused {
                Some(fused) => fused.rows(starts[index]..starts[index + 1]),
                None => find(names.qkv[index], starts[index + 1] - starts[index], role)?,
            };
            Ok(whole.part(held.start * heads.dim..held.end * heads.dim, starts[index]))
        });
        let parts = parts.collect::<Result<_>>()?;
        self.device.linear(Projection { parts, combine: Combine::Plain, join: false })
    }

    pub fn attention(&mut self, module: &str, layer: usize) -> Result<Attention<D>> {
        let Architecture { heads, attention_cap, qk_norm, .. } = *self.model;
        let mut norm = |name: &str| self.norm(&format!("{module}.{name}"), heads.dim);
        let qk_norms = if qk_norm { Some([norm("q_norm")?, norm("k_norm")?]) } else { None };
        let spellings = [["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], ["kv_scale", "kv_scale"]];
        let mut spellings = spellings.into_iter().map(|names| names.map(|name| format!("{module}.{name}")));
        let kv_scales = match spellings.find(|names| names.iter().all(|name| self.source.contains(name))) {
            Some([key, value]) => Some([self.vector(&key, 1)?, self.vector(&value, 1)?]),
            None => None,
        };
        let scale = self.model.layers[layer].attention_scale;
        Ok(Attention { layer, heads, scale, soft_cap: attention_cap, qk_norms, kv_scales })
    }

    pub fn mlp(&mut self, module: &str, inner: usize, up: Up, down: &str, last: Combine) -> Result<Mlp<D>> {
        let Architecture { hidden, biases, .. } = *self.model;
        let find = |name: &str, shape| self.find(&format!("{module}.{name}"), shape, Role::Projection, biases[2]);
        let up = match up {
            Up::Gated([gate, up]) => vec![find(gate, [inner, hidden])?, find(up, [inner, hidden])?],
            Up::Fused(name) => halves(&find(name, [2 * inner, hidden])?),
            Up::Ungated(name) => vec![find(name, [inner, hidden])?],
        };
        let down = find(down, [hidden, inner])?;
        self.assemble(up, down, last)
    }

    fn assemble(&mut self, up: Vec<Affine>, down: Affine, last: Combine) -> Result<Mlp<D>> {
        let combine = if up.len() == 2 { Combine::Gate } else { Combine::Activate }(self.model.activation);
        Ok(Mlp { up: self.shared(&up, combine)?, inner: down.weight.spec.inputs, down: self.shared(&[down], last)? })
    }

    pub fn experts(&mut self, layer: &str, inner: usize, routing: Routing) -> Result<Experts<D>> {
        let (Architecture { hidden, names, .. }, Routing { count, active, normalize }) = (self.model, routing);
        let older = format!("{layer}.block_sparse_moe");
        let module = if self.source.contains(&older) { older } else { format!("{layer}.{}", names.mlp) };
        let router = self.linear(&format!("{module}.gate"), [count, *hidden], Role::Exact, false)?;
        let stacked = format!("{module}.experts.gate_up_proj");
        let experts = if self.source.contains(&stacked) {
            let up = self.find(&stacked, [count * 2 * inner, *hidden], Role::Projection, false)?;
            let down =
                self.find(&format!("{module}.experts.down_proj"), [count * hidden, inner], Role::Projection, false)?;
            let nth = |all: &Affine, expert: usize, rows: usize| all.rows(expert * rows..(expert + 1) * rows);
            (0..count)
                .map(|e| self.assemble(halves(&nth(&up, e, 2 * inner)), nth(&down, e, *hidden), Combine::Plain))
                .collect::<Result<_>>()?
        } else {
            let numbered = self.source.contains(&format!("{module}.experts.0.w1"));
            let (up, down) = if numbered { (Up::Gated(["w1", "w3"]), "w2") } else { (names.up, names.down) };
            (0..count)
                .map(|e| self.mlp(&format!("{module}.experts.{e}"), inner, up, down, Combine::Plain))
                .collect::<Result<_>>()?
        };
        Ok(Experts { router, experts, active, normalize })
    }
}

fn halves(fused: &Affine) -> Vec<Affine> {
    let half = fused.weight.spec.outputs / 2;
    vec![fused.rows(0..half), fused.rows(half..2 * half)]
}
