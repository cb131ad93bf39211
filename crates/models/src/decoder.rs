//! From tokens to the residual stream, and from that to logits.

use std::ops::Range;

use ops::{Backend, Batch, Combine, Device, Result, Role, Source};

use crate::loader::Loader;
use crate::stack::Stack;
use crate::{Architecture, StepSize};

pub struct Decoder<D: Device> {
    embedding: D::Linear,
    embedding_scale: f32,
    pub stack: Stack<D>,
    /// Absent when the embedding serves as the head.
    head: Option<D::Linear>,
    vocabulary: usize,
    logits: D::Tensor,
}

impl<D: Device> Decoder<D> {
    pub fn load(device: &mut D, source: &dyn Source, model: &Architecture, step: StepSize) -> Result<Self> {
        let Architecture { vocabulary, embedding_scale, tied_head, ref blocks, .. } = *model;
        let mut load = Loader::new(device, source, blocks, step.rows);
        let table = |load: &mut Loader<D>, module: &str| {
            load.linear(
                module,
                [vocabulary, blocks.hidden],
                Role::Vocabulary,
                model.logit_cap.map_or(Combine::Plain, Combine::SoftCap),
            )
        };
        let own = load.named(blocks.names.embedding);
        // Of a tied pair, some exports keep only the head.
        let only_head = tied_head && !source.contains(&own) && source.contains("lm_head");
        Ok(Self {
            embedding: table(&mut load, if only_head { "lm_head" } else { &own })?,
            stack: Stack::load(&mut load)?,
            head: (!tied_head).then(|| table(&mut load, "lm_head")).transpose()?,
            logits: device.tensor(step.logit_rows, vocabulary)?,
            embedding_scale,
            vocabulary,
        })
    }
}

impl<B: Backend> Decoder<B> {
    pub fn embed(&mut self, backend: &mut B, batch: &Batch, features: Option<&B::Tensor>) {
        backend.embed(&self.embedding, &batch.tokens, self.embedding_scale, &mut self.stack.x);
        if let Some(features) = features.filter(|_| !batch.features.is_empty()) {
            backend.place(features, &batch.features, &mut self.stack.x);
        }
        self.stack.add_positions(backend, batch.rows().map(|(_, position)| position as u32));
    }

    pub fn head(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        let (head, Stack { x, update, final_norm, .. }) =
            (self.head.as_ref().unwrap_or(&self.embedding), &mut self.stack);
        backend.select(x, &rows.map(|row| row as u32).collect::<Vec<_>>(), update);
        backend.project(update, Some(final_norm), head, self.vocabulary, &mut self.logits);
        &mut self.logits
    }
}
