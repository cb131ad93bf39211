//! A layer's weights, and which of them feed which, found by loading it onto a device that only
//! takes notes.

use std::collections::BTreeMap;
use std::sync::Arc;

use ops::{
    CacheSpec, Device, Heads, Norm, NormKind, Origin, Projection, Rank, Result, Source, Stored,
    bail,
};

use crate::Architecture;
use crate::blocks::Up;
use crate::layers::{Dense, FeedForward, Layer, Mixer, Routed};
use crate::loader::Loader;

#[derive(Default)]
pub struct Wiring {
    /// Whole modules, although a fused one loads in parts and stacked experts in pieces of their
    /// own.
    pub matrices: BTreeMap<Arc<str>, Stored>,
    pub vectors: BTreeMap<Arc<str>, Stored>,
    /// Each matrix is in one of these.
    pub links: Vec<Link>,
}

/// Projections that read the same activations.
pub struct Link {
    /// The modules of each. A back end knows a projection by its first.
    pub readers: Vec<Vec<Arc<str>>>,
    /// It sees every token, where the readers are experts that see only some.
    pub router: Option<Arc<str>>,
    pub feeder: Option<Feeder>,
}

/// Weights that the activations are proportional to, so that they can be scaled at no cost.
pub enum Feeder {
    /// Input `i` is proportional to `one + weight[i]`, together with the bias.
    Norm {
        weight: Arc<str>,
        bias: Option<Arc<str>>,
        one: f32,
    },
    /// Input `i` is proportional to row `rows[i]` of the module, together with its bias.
    Rows { module: Arc<str>, rows: Vec<usize> },
}

impl Architecture {
    pub fn wiring(&self, source: &dyn Source, index: usize) -> Result<Wiring> {
        let mut notes = Wiring::default();
        let layer = Layer::load(&mut Loader::new(&mut notes, source, &self.blocks, 1), index)?;
        let (Mixer::Attention(attention), true) = (&layer.mixer, self.has_plain_layers()) else {
            bail!(
                "not-for-this-model",
                "the layers of {} cannot be quantized ahead of time; serve it with --quantization \
                 int8 or int4",
                self.family
            );
        };
        let shape = self.blocks.layers[index];
        let heads = shape.heads;
        let inner = shape.experts.map_or(shape.inner, |routing| routing.inner);
        let modules = |linear: &Vec<Origin>| {
            let mut names: Vec<_> = linear.iter().map(|origin| origin.name.clone()).collect();
            names.dedup();
            names
        };
        let link = |linear, feeder| Link {
            readers: vec![modules(linear)],
            router: None,
            feeder,
        };
        let after_norm = |norm: &Norm<Wiring>| {
            let one = if norm.kind == NormKind::GemmaRms {
                1.0
            } else {
                0.0
            };
            Some(Feeder::Norm {
                weight: norm.weight.clone(),
                bias: norm.bias.clone(),
                one,
            })
        };
        let after_last_part = |linear: &Vec<Origin>, rows: &mut dyn Iterator<Item = usize>| {
            let Origin {
                name, first_row, ..
            } = linear.last()?;
            Some(Feeder::Rows {
                module: name.clone(),
                rows: rows.map(|row| first_row + row).collect(),
            })
        };
        let is_gated = !matches!(self.blocks.names.up, Up::Ungated(_));
        let after_gate = |up| after_last_part(up, &mut (0..inner)).filter(|_| is_gated);
        let Heads { query, dim, .. } = heads;
        let mut values =
            (0..query * dim).map(|input| input / dim / heads.queries_per_kv() * dim + input % dim);
        notes.links.push(link(
            &attention.qkv.base,
            layer.mixer_norm.as_ref().and_then(after_norm),
        ));
        notes.links.push(link(
            &layer.mixer_out.linear.base,
            after_last_part(&attention.qkv.base, &mut values),
        ));
        match &layer.feed_forward {
            FeedForward::Dense(norm, Dense { up, down, .. }) => {
                notes.links.extend([
                    link(&up.base, norm.as_ref().and_then(after_norm)),
                    link(&down.linear.base, after_gate(&up.base)),
                ]);
            }
            FeedForward::Routed(Routed { norm, experts, .. }) => {
                notes.links.push(Link {
                    readers: experts
                        .experts
                        .iter()
                        .map(|expert| modules(&expert.up))
                        .collect(),
                    router: modules(&experts.router).pop(),
                    feeder: after_norm(norm),
                });
                notes.links.extend(
                    experts
                        .experts
                        .iter()
                        .map(|expert| link(&expert.down, after_gate(&expert.up))),
                );
            }
        }
        for (name, parts) in &mut notes.matrices {
            // Only the last part of a fused module has been kept, and it ends where the module
            // does.
            if parts.origin.first_row > 0 {
                let outputs = parts.origin.first_row + parts.spec.outputs;
                let inputs = parts.spec.inputs;
                *parts = source.matrix(name, outputs, inputs, ops::Role::Projection)?;
            }
        }
        for (name, parts) in notes
            .vectors
            .iter_mut()
            .filter(|(_, parts)| parts.origin.first_row > 0)
        {
            *parts = source.vector(name, parts.origin.first_row + parts.spec.outputs)?;
        }
        Ok(notes)
    }
}

impl Device for Wiring {
    type Tensor = ();
    type Vector = Arc<str>;
    type Linear = Vec<Origin>;
    type Cache = ();

    fn rank(&self) -> Rank {
        Rank::ONLY
    }

    fn alloc_tensor(&mut self, _max_rows: usize, _max_columns: usize) -> Result<()> {
        Ok(())
    }

    fn alloc_cache(&mut self, _spec: &CacheSpec, _blocks: usize) -> Result<()> {
        Ok(())
    }

    fn load_vector(&mut self, values: &Stored) -> Result<Arc<str>> {
        self.vectors
            .insert(values.origin.name.clone(), values.clone());
        Ok(values.origin.name.clone())
    }

    fn load_linear(&mut self, projection: Projection) -> Result<Vec<Origin>> {
        let mut origins = Vec::new();
        for part in projection.parts {
            part.bias
                .iter()
                .try_for_each(|bias| self.load_vector(bias).map(drop))?;
            origins.push(part.weight.origin.clone());
            self.matrices
                .insert(part.weight.origin.name.clone(), part.weight);
        }
        Ok(origins)
    }
}
