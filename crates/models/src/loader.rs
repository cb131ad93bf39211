//! Finds weights by name, takes this rank's rows of each, and hands them to the device.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use checkpoint::{Adapter, LowRank};
use ops::{Attention, Combine, Device, Experts, Mlp, Norm, NormKind, Part, Projection, Result, Role, Source, Stored};

use crate::adapted::{Adapted, Widths};
use crate::blocks::{Blocks, Routing, Up};

pub struct Loader<'a, D> {
    pub device: &'a mut D,
    source: &'a dyn Source,
    pub blocks: &'a Blocks,
    prefix: &'static str,
    /// The most that a projection is given at once.
    pub rows: usize,
    /// A tower's layers take turns at one layer of cache, and are not quantized below 8 bits on load.
    pub is_tower: bool,
    /// The number that the checkpoint gives the first of the layers.
    pub first_layer: usize,
    pub adapters: &'a [Arc<Adapter>],
    pub adapter_widths: Widths,
    /// The outputs of each module that an adapter may ask about, of which a rank loads only some.
    outputs: HashMap<Arc<str>, usize>,
}

/// A whole weight with its bias.
pub struct Affine {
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

impl<'a, D: Device> Loader<'a, D> {
    pub fn new(device: &'a mut D, source: &'a dyn Source, blocks: &'a Blocks, rows: usize) -> Self {
        let prefixes = blocks.names.prefixes;
        let prefix = prefixes.iter().find(|prefix| source.contains(&format!("{prefix}{}", blocks.names.layers)));
        Self {
            device,
            source,
            blocks,
            prefix: prefix.unwrap_or(&prefixes[0]),
            rows,
            is_tower: false,
            first_layer: 0,
            adapters: &[],
            adapter_widths: Widths::default(),
            outputs: HashMap::new(),
        }
    }

    /// With the prefix that this checkpoint uses.
    pub fn named(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn find(
        &mut self,
        module: &str,
        [outputs, inputs]: [usize; 2],
        role: Role,
        needs_bias: bool,
    ) -> Result<Affine> {
        let is_layer = matches!(role, Role::Projection | Role::Sensitive { .. });
        let role = match is_layer {
            true if self.blocks.names.transposed => Role::Transposed,
            true if self.is_tower => Role::Sensitive { is_small: true },
            _ => role,
        };
        let (weight, bias) =
            (self.source.matrix(module, outputs, inputs, role)?.named(module), format!("{module}.bias"));
        if !self.adapters.is_empty() {
            self.outputs.insert(module.into(), outputs);
        }
        let read = || self.source.vector(&bias, outputs).map(|stored| stored.named(&bias));
        Ok(Affine { weight, bias: (needs_bias || self.source.contains(&bias)).then(read).transpose()? })
    }

    /// Each rank computes its share of the outputs, and then all have the whole.
    pub fn shared(&self, weights: &[Affine], combine: Combine) -> Projection {
        let rows = self.device.rank().outputs(weights[0].weight.spec.outputs);
        let parts = weights.iter().map(|weight| weight.part(rows.clone(), 0)).collect();
        Projection { parts, combine, join: true, max_rows: self.rows }
    }

    pub fn linear(&mut self, module: &str, shape: [usize; 2], role: Role, combine: Combine) -> Result<D::Linear> {
        let weight = self.find(module, shape, role, false)?;
        self.device.linear(self.shared(&[weight], combine))
    }

    /// Loads a projection whose whole result has `columns` columns, with what each adapter adds to it.
    pub fn adapted(&mut self, projection: Projection, columns: usize) -> Result<Adapted<D>> {
        let for_part = |adapter: &Adapter, Part { weight: Stored { origin, spec, .. }, .. }: &Part| {
            let found = adapter.find(&origin.name[self.prefix.len()..], self.outputs[&origin.name], spec.inputs)?;
            let rows = origin.first_row..origin.first_row + spec.outputs;
            Ok(found.map(|LowRank { down, up }| LowRank { down, up: up.rows(rows) }))
        };
        let adapters =
            self.adapters.iter().map(|adapter| projection.parts.iter().map(|part| for_part(adapter, part)).collect());
        let adapters = adapters.collect::<Result<_>>()?;
        Adapted::load(self.device, projection, columns, adapters, &mut self.adapter_widths)
    }

    fn vector(&mut self, name: &str, len: usize) -> Result<D::Vector> {
        self.device.vector(&self.source.vector(name, len)?.named(name))
    }

    pub fn norm(&mut self, module: &str, len: usize) -> Result<Norm<D>> {
        let (kind, weight) = (self.blocks.norm, self.vector(&format!("{module}.weight"), len)?);
        let bias = (kind == NormKind::Layer).then(|| self.vector(&format!("{module}.bias"), len)).transpose()?;
        Ok(Norm { kind, epsilon: self.blocks.epsilon, weight, bias })
    }

    pub fn final_norm(&mut self) -> Result<Norm<D>> {
        self.norm(&self.named(self.blocks.names.final_norm), self.blocks.hidden)
    }

    /// A rank needs only the projections of its own heads, so nothing is exchanged.
    pub fn qkv(&mut self, module: &str, layer: usize) -> Result<Adapted<D>> {
        let Blocks { heads, hidden, names, biases, .. } = self.blocks;
        let starts = [0, heads.key_column(0), heads.value_column(0), heads.value_column(heads.kv)];
        let ((queries, kv), [key_role, value_role]) = (heads.share(self.device.rank()), self.blocks.kv_roles(layer));
        let mut find =
            |name: &str, outputs, role| self.find(&format!("{module}.{name}"), [outputs, *hidden], role, biases[0]);
        let fused = (names.qkv.len() == 1).then(|| find(names.qkv[0], starts[3], Role::Projection)).transpose()?;
        let parts = [(&queries, Role::Sensitive { is_small: false }), (&kv, key_role), (&kv, value_role)]
            .into_iter()
            .enumerate();
        let parts = parts.map(|(index, (held, role))| {
            let whole = match &fused {
                Some(fused) => fused.rows(starts[index]..starts[index + 1]),
                None => find(names.qkv[index], starts[index + 1] - starts[index], role)?,
            };
            Ok(whole.part(held.start * heads.dim..held.end * heads.dim, starts[index]))
        });
        let parts = parts.collect::<Result<_>>()?;
        self.adapted(Projection { parts, combine: Combine::Plain, join: false, max_rows: self.rows }, starts[3])
    }

    pub fn attention(&mut self, module: &str, layer: usize) -> Result<Attention<D>> {
        let Blocks { heads, attention_cap, qk_norm, .. } = *self.blocks;
        let mut norm = |name: &str| self.norm(&format!("{module}.{name}"), heads.dim);
        let qk_norms = if qk_norm { Some([norm("q_norm")?, norm("k_norm")?]) } else { None };
        let spellings = [["k_scale", "v_scale"], ["k_proj.k_scale", "v_proj.v_scale"], ["kv_scale", "kv_scale"]];
        let mut spellings = spellings.into_iter().map(|names| names.map(|name| format!("{module}.{name}")));
        let kv_scales = match spellings.find(|names| names.iter().all(|name| self.source.contains(name))) {
            Some([key, value]) => Some([self.vector(&key, 1)?, self.vector(&value, 1)?]),
            None => None,
        };
        let scale = self.blocks.layers[layer].attention_scale;
        Ok(Attention {
            layer: if self.is_tower { 0 } else { layer },
            heads,
            scale,
            soft_cap: attention_cap,
            qk_norms,
            kv_scales,
        })
    }

    /// The first half of an MLP, with its activation.
    pub fn up(&mut self, module: &str, inner: usize, up: Up) -> Result<Projection> {
        let Blocks { hidden, biases, .. } = *self.blocks;
        let mut find = |name: &str, outputs| {
            self.find(&format!("{module}.{name}"), [outputs, hidden], Role::Projection, biases[2])
        };
        let up = match up {
            Up::Gated([gate, up]) => vec![find(gate, inner)?, find(up, inner)?],
            Up::Fused(name) => halves(&find(name, 2 * inner)?),
            Up::Ungated(name) => vec![find(name, inner)?],
        };
        Ok(self.activated(&up))
    }

    fn activated(&self, up: &[Affine]) -> Projection {
        self.shared(up, if up.len() == 2 { Combine::Gate } else { Combine::Activate }(self.blocks.activation))
    }

    pub fn experts(&mut self, layer: &str, inner: usize, routing: Routing) -> Result<Experts<D>> {
        let (Blocks { hidden, names, .. }, Routing { count, active, normalize }) = (self.blocks, routing);
        let older = format!("{layer}.block_sparse_moe");
        let module = if self.source.contains(&older) { older } else { format!("{layer}.{}", names.mlp) };
        let router = self.linear(&format!("{module}.gate"), [count, *hidden], Role::Exact, Combine::Plain)?;
        let stacked = format!("{module}.experts.gate_up_proj");
        let experts = if self.source.contains(&stacked) {
            let up = self.find(&stacked, [count * 2 * inner, *hidden], Role::Projection, false)?;
            let down =
                self.find(&format!("{module}.experts.down_proj"), [count * hidden, inner], Role::Projection, false)?;
            // Each piece takes the name that it has in checkpoints with a tensor for each.
            let nth = |all: &Affine, index: usize, rows: usize, expert: usize, name: &str| {
                let Affine { weight, bias } = all.rows(index * rows..(index + 1) * rows);
                Affine { weight: weight.named(&format!("{module}.experts.{expert}.{name}")), bias }
            };
            let expert = |e| {
                let up = [nth(&up, 2 * e, inner, e, "gate_proj"), nth(&up, 2 * e + 1, inner, e, "up_proj")];
                let down = [nth(&down, e, *hidden, e, "down_proj")];
                let (up, down) = (self.activated(&up), self.shared(&down, Combine::Plain));
                Ok(Mlp { up: self.device.linear(up)?, down: self.device.linear(down)?, inner })
            };
            (0..count).map(expert).collect::<Result<_>>()?
        } else {
            let numbered = self.source.contains(&format!("{module}.experts.0.w1"));
            let (up, down) = if numbered { (Up::Gated(["w1", "w3"]), "w2") } else { (names.up, names.down) };
            let expert = |e| {
                let module = format!("{module}.experts.{e}");
                let up = self.up(&module, inner, up)?;
                Ok(Mlp {
                    up: self.device.linear(up)?,
                    down: self.linear(
                        &format!("{module}.{down}"),
                        [*hidden, inner],
                        Role::Projection,
                        Combine::Plain,
                    )?,
                    inner,
                })
            };
            (0..count).map(expert).collect::<Result<_>>()?
        };
        Ok(Experts { router, experts, active, normalize })
    }
}

fn halves(fused: &Affine) -> Vec<Affine> {
    let half = fused.weight.spec.outputs / 2;
    vec![fused.rows(0..half), fused.rows(half..2 * half)]
}
