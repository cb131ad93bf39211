//! A model, as plain data: a decoder, and perhaps a vision tower before it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use checkpoint::{Adapter, Config};
use ops::{CacheGroups, CacheSpec, Float, Heads, LengthRule, Rank, Result};

use crate::blocks::{Blocks, Routing};
use crate::{Vision, families};

#[derive(Clone, Debug)]
pub struct Architecture {
    pub family: &'static str,
    pub vocabulary: usize,
    pub context: Context,
    pub(crate) blocks: Blocks,
    pub(crate) embedding_scale: f32,
    pub(crate) logit_cap: Option<f32>,
    pub tied_head: bool,
    pub vision: Option<Vision>,
    pub adapters: Vec<Arc<Adapter>>,
    pub(crate) span: Span,
}

/// Which part of its model an architecture describes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub embeds: bool,
    pub first_layer: usize,
    pub has_head: bool,
}

impl Span {
    pub const WHOLE: Self = Self { embeds: true, first_layer: 0, has_head: true };
}

/// The longest sequence that the model is made for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Context {
    pub length: usize,
    /// How that follows from the config, with any rope scaling.
    pub source: String,
    /// Whether positions past it cannot be computed at all.
    pub is_hard: bool,
}

impl Architecture {
    pub fn from_config(config: &Config) -> Result<Self> {
        let architecture = families::read(config)?;
        architecture.blocks.check()?;
        architecture.vision.iter().try_for_each(|vision| vision.check(&architecture))?;
        Ok(architecture)
    }

    /// Some of the decoder's layers, with or without what comes before and after them, as a model of its own.
    pub fn part(&self, embeds: bool, layers: Range<usize>, has_head: bool) -> Self {
        let span = Span { embeds, first_layer: self.span.first_layer + layers.start, has_head };
        let positions = self.blocks.positions.filter(|_| embeds);
        let blocks = Blocks { layers: self.blocks.layers[layers].into(), positions, ..self.blocks.clone() };
        Self { blocks, span, vision: None, ..self.clone() }
    }

    /// One of several pipeline stages. The first has the vision tower.
    pub fn stage(&self, stage: Rank) -> Self {
        let (embeds, has_head) =
            (self.span.embeds && stage.index == 0, self.span.has_head && stage.index + 1 == stage.count);
        let part = self.part(embeds, stage.share(self.layer_count()), has_head);
        Self { vision: self.vision.clone().filter(|_| stage.index == 0), ..part }
    }

    /// A stage's cache, whose groups are the whole model's, so that one scheduler serves all stages.
    pub fn stage_cache(&self, stage: Rank, rank: Rank, float: Float) -> CacheSpec {
        let whole = self.cache(rank, float);
        CacheSpec { groups: whole.groups.of_layers(stage.share(self.layer_count())), ..whole }
    }

    /// The width of the residual stream.
    pub fn hidden(&self) -> usize {
        self.blocks.hidden
    }

    pub fn heads(&self) -> Heads {
        self.blocks.heads
    }

    /// Whether rope places a picture's tokens by their height and width.
    pub fn has_spatial_rope(&self) -> bool {
        self.blocks.ropes.iter().any(|rope| !rope.axes.is_empty())
    }

    /// Whether its projections are transformers' `Conv1D`, and not `Linear`.
    pub fn has_transposed_projections(&self) -> bool {
        self.blocks.names.transposed
    }

    pub fn layer_count(&self) -> usize {
        self.blocks.layers.len()
    }

    pub fn cache(&self, rank: Rank, float: Float) -> CacheSpec {
        let windows: Vec<_> = self.blocks.layers.iter().map(|layer| layer.window).collect();
        CacheSpec {
            heads: self.blocks.heads.share(rank).1.len(),
            head_dim: self.blocks.heads.dim,
            float,
            groups: CacheGroups::new(&windows),
        }
    }

    pub fn length_rule(&self) -> LengthRule {
        let mut rules = self.blocks.ropes.iter().map(|rope| &rope.rule);
        rules.find(|&rule| *rule != LengthRule::Fixed).cloned().unwrap_or(LengthRule::Fixed)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (family, Blocks { hidden, layers, heads: Heads { query, kv, dim }, .. }) = (self.family, &self.blocks);
        write!(f, "{family}, {} layers of {hidden}, {query} heads of {dim} ({kv} KV)", layers.len())?;
        if let Some(Routing { count, active, .. }) = layers.iter().find_map(|layer| layer.experts) {
            write!(f, ", {active} of {count} experts")?;
        }
        let windows: Vec<_> = layers.iter().filter_map(|layer| layer.window).collect();
        windows.first().map_or(Ok(()), |window| write!(f, ", a window of {window} in {} layers", windows.len()))?;
        self.vision.iter().try_for_each(|Vision { blocks, .. }| {
            write!(f, ", a vision tower of {} layers of {}", blocks.layers.len(), blocks.hidden)
        })
    }
}
