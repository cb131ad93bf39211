//! From tokens to the residual stream, and from that to logits or to the states that are pooled.

use std::ops::Range;

use ops::{Backend, Batch, Device, Epilogue, Norm, Result, Role, Source, Stored};

use crate::blocks::Encoder;
use crate::layers::{PerLayerInputs, Scratch};
use crate::loader::Loader;
use crate::stack::Stack;
use crate::{Architecture, StepSize, Task};

const HEADS: [&str; 2] = ["lm_head", "language_model.lm_head"];

pub fn stored_head(source: &dyn Source) -> Option<&'static str> {
    HEADS.into_iter().find(|name| source.contains(name))
}

/// The weight that gives a language model's logits: its head, or the embedding that is tied to it.
pub fn head_table(model: &Architecture, source: &dyn Source) -> Result<Stored> {
    let names = &model.blocks.names;
    let mut embeddings = names
        .prefixes
        .iter()
        .map(|prefix| format!("{prefix}{}", names.embedding));
    let tied = embeddings.find(|name| model.tie_word_embeddings && source.contains(name));
    let name = stored_head(source).or(tied.as_deref()).unwrap_or(HEADS[0]);
    Ok(source
        .matrix(
            name,
            model.vocab_size,
            model.hidden_size(),
            Role::Vocabulary,
        )?
        .named(name))
}

pub struct Decoder<D: Device> {
    embedding: Option<D::Linear>,
    embedding_scale: f32,
    entrance: Option<Entrance<D>>,
    pub stack: Stack<D>,
    final_norm: Option<Norm<D>>,
    head: Option<Head<D>>,
}

/// What an encoder does to its embeddings.
struct Entrance<D: Device> {
    encoder: Encoder,
    types: D::Linear,
    norm: Norm<D>,
}

struct Head<D: Device> {
    /// Absent when the embedding serves as the head.
    table: Option<D::Linear>,
    vocabulary: usize,
    logits: D::Tensor,
}

impl<D: Device> Decoder<D> {
    pub fn load(
        device: &mut D,
        source: &dyn Source,
        model: &Architecture,
        step: StepSize,
    ) -> Result<Self> {
        let Architecture {
            vocab_size: vocabulary,
            embedding_scale,
            tie_word_embeddings: tied_head,
            span,
            ref blocks,
            ..
        } = *model;
        let mut load = Loader::new(device, source, blocks, step.rows);
        load.first_layer = span.first_layer;
        load.adapters = &model.adapters;
        let table = |load: &mut Loader<D>, module: &str| {
            let combine = model.logit_cap.map_or(Epilogue::Plain, Epilogue::SoftCap);
            load.linear(
                module,
                [vocabulary, blocks.hidden],
                Role::Vocabulary,
                combine,
            )
        };
        let own = load.named(blocks.names.embedding);
        let stored_head = stored_head(source);
        // Of a tied pair, some exports keep only the head.
        let only_head = stored_head.filter(|_| tied_head && !source.contains(&own));
        let has_logits = span.has_head && model.task == Task::Generate;
        let needs_embedding = span.embeds || has_logits && tied_head;
        let embedding = needs_embedding
            .then(|| table(&mut load, only_head.unwrap_or(&own)))
            .transpose()?;
        let entrance = blocks
            .encoder
            .filter(|_| span.embeds)
            .map(|encoder| -> Result<_> {
                let name = load.named("embeddings.token_type_embeddings");
                let types = load.linear(
                    &name,
                    [encoder.types, blocks.hidden],
                    Role::Exact,
                    Epilogue::Plain,
                )?;
                Ok(Entrance {
                    encoder,
                    types,
                    norm: load.final_norm()?,
                })
            });
        let entrance = entrance.transpose()?;
        let per_layer = blocks
            .per_layer
            .map(|width| PerLayerInputs::load(&mut load, width, vocabulary))
            .transpose()?;
        let stack = Stack::load(&mut load, per_layer)?;
        let final_norm = (span.has_head && blocks.encoder.is_none())
            .then(|| load.final_norm())
            .transpose()?;
        let head = || -> Result<_> {
            Ok(Head {
                table: (!tied_head)
                    .then(|| table(&mut load, stored_head.unwrap_or(HEADS[0])))
                    .transpose()?,
                logits: load.device.alloc_tensor(step.logit_rows, vocabulary)?,
                vocabulary,
            })
        };
        Ok(Self {
            embedding,
            embedding_scale,
            entrance,
            stack,
            final_norm,
            head: has_logits.then(head).transpose()?,
        })
    }
}

impl<B: Backend> Decoder<B> {
    pub fn embed(&mut self, backend: &mut B, batch: &Batch, features: Option<&B::Tensor>) {
        let table = self
            .embedding
            .as_ref()
            .expect("only the part with the embedding embeds");
        let stack = &mut self.stack;
        backend.embed(
            table,
            &batch.tokens,
            self.embedding_scale,
            &mut stack.scratch.x,
        );
        if let Some(features) = features.filter(|_| !batch.mm_embedding_rows.is_empty()) {
            backend.scatter_rows(features, &batch.mm_embedding_rows, &mut stack.scratch.x);
        }
        stack
            .per_layer
            .iter_mut()
            .for_each(|inputs| inputs.set(backend, &batch.tokens, &stack.scratch.x));
        let first = self
            .entrance
            .as_ref()
            .map_or(0, |entrance| entrance.encoder.first_position);
        stack.add_positions(
            backend,
            batch.rows().map(|(_, position)| (first + position) as u32),
        );
        if let Some(Entrance {
            encoder,
            types,
            norm,
        }) = &self.entrance
        {
            let Scratch { x, update, .. } = &mut stack.scratch;
            let is_second = batch.rows().map(|(slice, at)| {
                encoder.types > 1 && slice.second_text.is_some_and(|start| start <= at)
            });
            backend.embed(
                types,
                &is_second.map(u32::from).collect::<Vec<_>>(),
                1.0,
                update,
            );
            backend.add(update, x, None);
            backend.norm(update, norm, 1, x);
        }
    }

    pub fn head(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        let Head {
            table,
            vocabulary,
            logits,
        } = self
            .head
            .as_mut()
            .expect("only the part with the head has logits");
        let table = table
            .as_ref()
            .or(self.embedding.as_ref())
            .expect("a tied head loads the embedding");
        let Scratch { x, update, .. } = &mut self.stack.scratch;
        backend.select_rows(x, &rows.map(|row| row as u32).collect::<Vec<_>>(), update);
        backend.linear(update, self.final_norm.as_ref(), table, *vocabulary, logits);
        logits
    }

    pub fn states(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        let Scratch { x, update, .. } = &mut self.stack.scratch;
        self.final_norm
            .iter()
            .for_each(|norm| backend.norm(x, norm, 1, update));
        backend.download(if self.final_norm.is_some() { update } else { x }, values);
    }
}
