//! From tokens to the residual stream, and from that to logits.

use std::ops::Range;

use ops::{Backend, Batch, Combine, Device, Norm, Result, Role, Source};

use crate::loader::Loader;
use crate::stack::Stack;
use crate::{Architecture, StepSize};

pub struct Decoder<D: Device> {
    embedding: Option<D::Linear>,
    embedding_scale: f32,
    pub stack: Stack<D>,
    head: Option<Head<D>>,
}

struct Head<D: Device> {
    norm: Norm<D>,
    /// Absent when the embedding serves as the head.
    table: Option<D::Linear>,
    vocabulary: usize,
    logits: D::Tensor,
}

impl<D: Device> Decoder<D> {
    pub fn load(device: &mut D, source: &dyn Source, model: &Architecture, step: StepSize) -> Result<Self> {
        let Architecture { vocabulary, embedding_scale, tied_head, span, ref blocks, .. } = *model;
        let mut load = Loader::new(device, source, blocks, step.rows);
        (load.first_layer, load.adapters) = (span.first_layer, &model.adapters);
        let table = |load: &mut Loader<D>, module: &str| {
            let combine = model.logit_cap.map_or(Combine::Plain, Combine::SoftCap);
            load.linear(module, [vocabulary, blocks.hidden], Role::Vocabulary, combine)
        };
        let own = load.named(blocks.names.embedding);
        // Of a tied pair, some exports keep only the head.
        let only_head = tied_head && !source.contains(&own) && source.contains("lm_head");
        let needs_embedding = span.embeds || span.has_head && tied_head;
        let embedding =
            needs_embedding.then(|| table(&mut load, if only_head { "lm_head" } else { &own })).transpose()?;
        let stack = Stack::load(&mut load)?;
        let head = || -> Result<_> {
            Ok(Head {
                norm: load.final_norm()?,
                table: (!tied_head).then(|| table(&mut load, "lm_head")).transpose()?,
                logits: load.device.tensor(step.logit_rows, vocabulary)?,
                vocabulary,
            })
        };
        Ok(Self { embedding, embedding_scale, stack, head: span.has_head.then(head).transpose()? })
    }
}

impl<B: Backend> Decoder<B> {
    pub fn embed(&mut self, backend: &mut B, batch: &Batch, features: Option<&B::Tensor>) {
        let table = self.embedding.as_ref().expect("only the part with the embedding embeds");
        backend.embed(table, &batch.tokens, self.embedding_scale, &mut self.stack.x);
        if let Some(features) = features.filter(|_| !batch.features.is_empty()) {
            backend.place(features, &batch.features, &mut self.stack.x);
        }
        self.stack.add_positions(backend, batch.rows().map(|(_, position)| position as u32));
    }

    pub fn head(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        let Head { norm, table, vocabulary, logits } =
            self.head.as_mut().expect("only the part with the head has logits");
        let table = table.as_ref().or(self.embedding.as_ref()).expect("a tied head loads the embedding");
        let Stack { x, update, .. } = &mut self.stack;
        backend.select(x, &rows.map(|row| row as u32).collect::<Vec<_>>(), update);
        backend.project(update, Some(norm), table, *vocabulary, logits);
        logits
    }
}
