//! A model, as plain data: a decoder, and perhaps a vision tower before it.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use checkpoint::{Adapter, Config};
use ops::{CacheSpec, Float, Heads, LengthRule, Rank, Result};

use crate::blocks::{Blocks, Experts, LayerShape, Mixing, Routing};
use crate::{Vision, families};

#[derive(Clone, Debug)]
pub struct Architecture {
    pub family: &'static str,
    pub vocab_size: usize,
    pub context: Context,
    pub(crate) blocks: Blocks,
    pub(crate) embedding_scale: f32,
    pub logit_cap: Option<f32>,
    pub tie_word_embeddings: bool,
    pub vision: Option<Vision>,
    pub adapters: Vec<Arc<Adapter>>,
    pub task: Task,
    /// For a classifier: the projections from the pooled state, with a tanh between them. The last
    /// gives the labels' scores.
    pub classifier: &'static [&'static str],
    /// Parts of the names of the tensors that its checkpoints may hold and it has no use for.
    pub unused_tensors: Vec<String>,
    /// Whether it is the text part of a model that also takes images or sound.
    pub is_text_part: bool,
    pub(crate) span: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Classify,
}

/// Which part of its model an architecture describes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub embeds: bool,
    pub first_layer: usize,
    pub has_head: bool,
}

impl Span {
    const WHOLE: Self = Self {
        embeds: true,
        first_layer: 0,
        has_head: true,
    };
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
    /// A decoder with nothing optional.
    pub(crate) fn new(
        blocks: Blocks,
        vocabulary: usize,
        context: Context,
        tied_head: bool,
    ) -> Self {
        Self {
            family: "",
            vocab_size: vocabulary,
            context,
            blocks,
            embedding_scale: 1.0,
            logit_cap: None,
            tie_word_embeddings: tied_head,
            vision: None,
            adapters: Vec::new(),
            task: Task::Generate,
            classifier: &["score"],
            unused_tensors: Vec::new(),
            is_text_part: false,
            span: Span::WHOLE,
        }
    }

    pub fn from_config(config: &Config) -> Result<Self> {
        let architecture = families::read(config)?;
        architecture.blocks.check()?;
        architecture
            .vision
            .iter()
            .try_for_each(|vision| vision.check(&architecture))?;
        Ok(architecture)
    }

    /// Some of the decoder's layers, with or without what comes before and after them, as a model
    /// of its own. Only for a model that [can be parted](Self::can_be_parted).
    pub fn part(&self, embeds: bool, layers: Range<usize>, has_head: bool) -> Self {
        let span = Span {
            embeds,
            first_layer: self.span.first_layer + layers.start,
            has_head,
        };
        let positions = self.blocks.positions.filter(|_| embeds);
        let blocks = Blocks {
            layers: self.blocks.layers[layers].into(),
            positions,
            ..self.blocks.clone()
        };
        Self {
            blocks,
            span,
            vision: None,
            ..self.clone()
        }
    }

    /// One of several pipeline stages. The first has the vision tower.
    pub fn stage(&self, stage: Rank) -> Self {
        let embeds = self.span.embeds && stage.index == 0;
        let has_head = self.span.has_head && stage.index + 1 == stage.count;
        let part = self.part(embeds, stage.shard(self.num_layers()), has_head);
        Self {
            vision: self.vision.clone().filter(|_| stage.index == 0),
            ..part
        }
    }

    /// A stage's cache, whose groups are the whole model's, so that one scheduler serves all
    /// stages.
    pub fn stage_cache(&self, stage: Rank, rank: Rank, float: Float) -> CacheSpec {
        let kept: Vec<_> = self.blocks.layers.iter().map(LayerShape::kept).collect();
        match self.blocks.encoder {
            Some(_) => CacheSpec::new(&kept[..1], 0..1, rank, float),
            None => CacheSpec::new(&kept, stage.shard(kept.len()), rank, float),
        }
    }

    /// Whether the residual stream is all that passes from one layer to the next.
    pub fn supports_pipeline_parallel(&self) -> bool {
        self.blocks.per_layer.is_none()
            && !self.has(|layer| matches!(layer.mixing, Mixing::Shared(_)))
    }

    fn has(&self, is_such: impl Fn(&LayerShape) -> bool) -> bool {
        self.blocks.layers.iter().any(is_such)
    }

    pub fn is_recurrent(&self) -> bool {
        self.has(|layer| matches!(layer.mixing, Mixing::GatedDeltaNet(_)))
    }

    pub fn is_encoder(&self) -> bool {
        self.blocks.encoder.is_some()
    }

    /// Whether each layer is plain attention and then an MLP or plain experts, which is all that
    /// [`Self::wiring`] describes.
    pub(crate) fn has_plain_layers(&self) -> bool {
        let Blocks {
            value_norm,
            gates_attention,
            per_layer,
            encoder,
            ..
        } = self.blocks;
        let is_other = |layer: &LayerShape| {
            layer.mixing != Mixing::Attention
                || layer
                    .experts
                    .is_some_and(|routing| routing.kind != Experts::Plain)
        };
        !(value_norm
            || gates_attention
            || per_layer.is_some()
            || encoder.is_some()
            || self.has(is_other))
    }

    /// The width of the residual stream.
    pub fn hidden_size(&self) -> usize {
        self.blocks.hidden
    }

    /// Each rank needs a head of each layer.
    pub fn max_tensor_parallel_size(&self) -> usize {
        self.blocks
            .layers
            .iter()
            .map(|layer| layer.shared_heads().query)
            .min()
            .unwrap_or(1)
    }

    /// Numbers that are the same for ranks whose shares of all heads take the same memory.
    pub fn shard_signature(&self, rank: Rank) -> Vec<usize> {
        let layers = self
            .blocks
            .layers
            .iter()
            .chain(self.vision.iter().flat_map(|vision| &vision.blocks.layers));
        let shares = layers
            .map(|layer| layer.shared_heads().shard(rank))
            .flat_map(|shard| [shard.query.len(), shard.kv.len()]);
        let cuts_heads = self.has(|layer| match layer.mixing {
            Mixing::Latent(latent) => latent.value % 16 != 0 || layer.heads.query % rank.count != 0,
            _ => false,
        });
        shares.chain(cuts_heads.then_some(rank.index)).collect()
    }

    /// Whether rope places an image's tokens by their height and width.
    pub fn uses_mrope(&self) -> bool {
        self.blocks.ropes.iter().any(|rope| !rope.axes.is_empty())
    }

    /// Whether its projections are transformers' `Conv1D`, and not `Linear`.
    pub fn has_transposed_projections(&self) -> bool {
        self.blocks.names.transposed
    }

    pub fn num_layers(&self) -> usize {
        self.blocks.layers.len()
    }

    pub fn length_rule(&self) -> LengthRule {
        let mut rules = self.blocks.ropes.iter().map(|rope| &rope.rule);
        rules
            .find(|&rule| *rule != LengthRule::Fixed)
            .cloned()
            .unwrap_or(LengthRule::Fixed)
    }
}

impl fmt::Display for Architecture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = self.family;
        let Blocks { hidden, layers, .. } = &self.blocks;
        write!(f, "{family}, {} layers of {hidden}", layers.len())?;
        match layers
            .iter()
            .find(|layer| !matches!(layer.mixing, Mixing::GatedDeltaNet(_)))
        {
            Some(LayerShape {
                mixing: Mixing::Latent(_),
                heads,
                ..
            }) => {
                write!(f, ", {} heads on a latent of {}", heads.query, heads.dim)
            }
            Some(LayerShape {
                heads: Heads { query, kv, dim },
                ..
            }) => write!(f, ", {query} heads of {dim} ({kv} KV)"),
            None => Ok(()),
        }?;
        let count = |is_such: fn(Mixing) -> bool| {
            layers.iter().filter(|layer| is_such(layer.mixing)).count()
        };
        let kinds = [
            (
                count(|own| matches!(own, Mixing::GatedDeltaNet(_))),
                "are recurrent",
            ),
            (count(|own| matches!(own, Mixing::Shared(_))), "share KV"),
        ];
        kinds
            .iter()
            .filter(|(count, _)| *count > 0)
            .try_for_each(|(count, kind)| write!(f, ", {count} layers {kind}"))?;
        if let Some(Routing { count, active, .. }) = layers.iter().find_map(|layer| layer.experts) {
            write!(f, ", {active} of {count} experts")?;
        }
        let windows: Vec<_> = layers.iter().filter_map(|layer| layer.window).collect();
        windows.first().map_or(Ok(()), |window| {
            write!(f, ", a window of {window} in {} layers", windows.len())
        })?;
        self.vision.iter().try_for_each(|Vision { blocks, .. }| {
            write!(
                f,
                ", a vision tower of {} layers of {}",
                blocks.layers.len(),
                blocks.hidden
            )
        })
    }
}
