//! The forward pass.

use std::ops::Range;

use ops::{Attention, Backend, Batch, Device, Experts, Mlp, Norm, Result, Role, Source};

use crate::Architecture;
use crate::loader::Loader;

/// The most rows that a step has, and that the head is given at once.
#[derive(Clone, Copy, Debug)]
pub struct StepSize {
    pub rows: usize,
    pub logit_rows: usize,
}

pub struct Decoder<D: Device> {
    model: Architecture,
    embedding: D::Linear,
    positions: Option<D::Linear>,
    layers: Vec<Layer<D>>,
    final_norm: Norm<D>,
    /// Absent when the embedding serves as the head.
    head: Option<D::Linear>,
    /// The residual stream.
    x: D::Tensor,
    /// The wide results: queries, keys and values, and then the inside of the MLP.
    wide: D::Tensor,
    mixed: D::Tensor,
    update: D::Tensor,
    angles: Vec<D::Tensor>,
    logits: D::Tensor,
}

struct Layer<D: Device> {
    attention_norm: Norm<D>,
    qkv: D::Linear,
    attention: Attention<D>,
    attention_out: D::Linear,
    mlp_norm: Norm<D>,
    feed_forward: FeedForward<D>,
    output_norms: [Option<Norm<D>>; 2],
}

enum FeedForward<D: Device> {
    Dense(Mlp<D>),
    Routed(Experts<D>),
}

impl<D: Device> Decoder<D> {
    pub fn load(device: &mut D, source: &dyn Source, model: &Architecture, step: StepSize) -> Result<Self> {
        let Architecture { hidden, heads, ref names, .. } = *model;
        let mut load = Loader { device, source, model };
        let has_layers = |prefix: &&&str| source.contains(&format!("{prefix}{}", names.layers));
        let prefix = names.prefixes.iter().find(has_layers).unwrap_or(&names.prefixes[0]);
        let named = |name: &str| format!("{prefix}{name}");
        // Of a tied pair, some exports keep only the head.
        let only_head = model.tied_head && !source.contains(&named(names.embedding)) && source.contains("lm_head");
        let embedding = load.vocabulary(&if only_head { "lm_head".into() } else { named(names.embedding) })?;
        let positions =
            model.positions.map(|rows| load.linear(&named(names.positions), [rows, hidden], Role::Exact, false));
        let positions = positions.transpose()?;
        let layers = (0..model.layers.len())
            .map(|index| Layer::load(&mut load, &named(&format!("{}.{index}", names.layers)), index));
        let layers = layers.collect::<Result<_>>()?;
        let final_norm = load.norm(&named(names.final_norm), hidden)?;
        let head = (!model.tied_head).then(|| load.vocabulary("lm_head")).transpose()?;

        let inner = model.layers.iter().map(|layer| layer.inner.max(layer.experts.map_or(0, |routing| routing.count)));
        Ok(Self {
            x: device.tensor(step.rows, hidden)?,
            wide: device.tensor(step.rows, inner.fold(heads.value_column(heads.kv), usize::max))?,
            mixed: device.tensor(step.rows, hidden.max(heads.query * heads.dim))?,
            update: device.tensor(step.rows, hidden)?,
            angles: model.ropes.iter().map(|_| device.tensor(step.rows, heads.dim)).collect::<Result<_>>()?,
            logits: device.tensor(step.logit_rows, model.vocabulary)?,
            model: model.clone(),
            embedding,
            positions,
            layers,
            final_norm,
            head,
        })
    }
}

impl<D: Device> Layer<D> {
    fn load(load: &mut Loader<D>, layer: &str, index: usize) -> Result<Self> {
        let Architecture { hidden, ref names, ref layers, .. } = *load.model;
        let (shape, named) = (layers[index], |name: &str| format!("{layer}.{name}"));
        let attention = named(names.attention);
        let attention_out = format!("{attention}.{}", names.attention_out);
        Ok(Self {
            attention_norm: load.norm(&named(names.attention_norm), hidden)?,
            qkv: load.qkv(&attention, index)?,
            attention: load.attention(&attention, index)?,
            attention_out: load.attention_out(&attention_out)?,
            mlp_norm: load.norm(&named(names.mlp_norm), hidden)?,
            feed_forward: match shape.experts {
                Some(routing) => FeedForward::Routed(load.experts(layer, shape.inner, routing)?),
                None => FeedForward::Dense(load.mlp(
                    &named(names.mlp),
                    shape.inner,
                    names.up,
                    names.down,
                    load.residual(),
                )?),
            },
            output_norms: match names.output_norms {
                Some([first, second]) => {
                    [Some(load.norm(&named(first), hidden)?), Some(load.norm(&named(second), hidden)?)]
                }
                None => [None, None],
            },
        })
    }
}

impl<B: Backend> Decoder<B> {
    pub fn embed(&mut self, backend: &mut B, batch: &Batch) {
        backend.embed(&self.embedding, &batch.tokens, self.model.embedding_scale, &mut self.x);
        if let Some(table) = &self.positions {
            let positions: Vec<u32> = batch.rows().map(|(_, position)| position as u32).collect();
            backend.embed(table, &positions, 1.0, &mut self.update);
            backend.add(&mut self.x, &self.update, None);
        }
    }

    /// Given `wanted` rows, in rising order, only those come out of the range's last layer.
    pub fn layers(&mut self, backend: &mut B, batch: &Batch, range: Range<usize>, wanted: Option<&[u32]>) {
        let Self { model, x, wide, mixed, update, angles, .. } = self;
        for (rope, angles) in model.ropes.iter().zip(angles.iter_mut()) {
            backend.angles(rope, batch, angles);
        }
        for index in range.clone() {
            let (layer, shape) = (&self.layers[index], &model.layers[index]);
            backend.project(x, Some(&layer.attention_norm), &layer.qkv, model.heads.value_column(model.heads.kv), wide);
            backend.attend(&layer.attention, batch, angles.get(shape.rope), wide, mixed);
            let mut attended = &*mixed;
            if let Some(rows) = wanted.filter(|rows| index + 1 == range.end && rows.len() < batch.tokens.len()) {
                backend.select(mixed, rows, wide);
                backend.select(x, rows, update);
                std::mem::swap(x, update);
                attended = wide;
            }
            let [after_attention, after_mlp] = &layer.output_norms;
            add_projected(backend, attended, &layer.attention_out, after_attention, model.hidden, [x, update]);
            match &layer.feed_forward {
                FeedForward::Dense(mlp) => {
                    backend.project(x, Some(&layer.mlp_norm), &mlp.up, mlp.inner, wide);
                    add_projected(backend, wide, &mlp.down, after_mlp, model.hidden, [x, update]);
                }
                FeedForward::Routed(experts) => {
                    backend.experts(x, &layer.mlp_norm, experts, [wide, mixed], update);
                    backend.add(x, update, after_mlp.as_ref());
                }
            }
        }
    }

    /// The logits of some of the rows that came out of the layers.
    pub fn head(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        let head = self.head.as_ref().unwrap_or(&self.embedding);
        backend.select(&self.x, &rows.map(|row| row as u32).collect::<Vec<_>>(), &mut self.update);
        backend.project(&self.update, Some(&self.final_norm), head, self.model.vocabulary, &mut self.logits);
        &mut self.logits
    }
}

/// `x += norm(linear(from))`. Without a norm, the projection was loaded to do the adding itself.
fn add_projected<B: Backend>(
    backend: &mut B,
    from: &B::Tensor,
    linear: &B::Linear,
    norm: &Option<Norm<B>>,
    columns: usize,
    [x, update]: [&mut B::Tensor; 2],
) {
    backend.project(from, None, linear, columns, if norm.is_some() { update } else { x });
    if norm.is_some() {
        backend.add(x, update, norm.as_ref());
    }
}
