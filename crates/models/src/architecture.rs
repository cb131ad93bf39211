//! A model as plain data: its graph and what surrounds it, known from the config alone.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use checkpoint::{Adapter, Config};
use ops::{
    CacheSpec, Feature, KvCacheDtype, LayerCacheSpec, Rank, Result, Role, RopeScaling, Source,
    StateSpec, bail,
};

use crate::graph::{Finder, Graph, LoraSlots, Op};
use crate::{DraftHead, Vision, families};

#[derive(Clone, Debug)]
pub struct Architecture {
    /// The config's `model_type`.
    pub family: &'static str,
    pub vocab_size: usize,
    pub context: Context,
    /// From token embeddings to the last hidden states.
    pub(crate) graph: Arc<Graph>,
    /// Where checkpoints put the base model. The first is the usual one.
    pub(crate) prefixes: &'static [&'static str],
    /// The spellings of the token embedding, within the base model.
    pub(crate) embedding: &'static [&'static str],
    pub(crate) embedding_scale: f32,
    /// It follows `logit_scale`.
    pub logit_cap: Option<f32>,
    pub(crate) logit_scale: Option<f32>,
    pub tie_word_embeddings: bool,
    pub vision: Option<Vision>,
    /// Those that were given at the start.
    pub adapters: Vec<Arc<Adapter>>,
    pub lora_slots: LoraSlots,
    pub task: Task,
    /// A classifier's linear layers on the pooled state, with a tanh between them.
    pub classifier: &'static [&'static str],
    /// Parts of the names of tensors that its checkpoints may hold and it has no use for.
    pub unused_tensors: Vec<String>,
    /// Whether it is the language model of a multimodal one.
    pub is_text_part: bool,
    /// The head for multi-token prediction that its family's checkpoints may have.
    pub mtp_head: Option<Arc<DraftHead>>,
    /// The head that is loaded with it, for speculative decoding. It needs the whole model.
    pub draft_head: Option<Arc<DraftHead>>,
    pub(crate) part: ModelPart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Classify,
}

/// Which part of its model an architecture describes.
#[derive(Clone, Debug)]
pub(crate) struct ModelPart {
    pub has_embedding: bool,
    pub layers: Range<usize>,
    pub has_head: bool,
}

/// The longest sequence that the model is made for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Context {
    pub length: usize,
    /// How that follows from the config, with any RoPE scaling.
    pub source: String,
    /// Whether positions past it cannot be computed at all.
    pub is_hard: bool,
}

impl Context {
    /// For a model with no RoPE, which was trained on the length under `key`.
    pub(crate) fn trained(config: &Config, key: &str, default: usize) -> Result<Self> {
        let (length, source) = match config.get(key)? {
            Some(length) => (length, key.into()),
            None => (default, format!("assumed, as the config has no {key}")),
        };
        Ok(Self {
            length,
            source,
            is_hard: false,
        })
    }

    /// For a model with a table of this many positions, as `key` says.
    pub(crate) fn learned(length: usize, key: &str) -> Self {
        Self {
            length,
            source: format!("{key}, the size of its table of positions"),
            is_hard: true,
        }
    }
}

impl Architecture {
    /// A language model with Llama's names and nothing optional.
    pub(crate) fn new(
        mut graph: Graph,
        vocab_size: usize,
        context: Context,
        tie_word_embeddings: bool,
    ) -> Self {
        // What follows the last layer runs, and is pruned, as part of it.
        if let Some(last_layer) = graph.layers.last_mut() {
            last_layer.end = graph.nodes.len();
        }
        Self {
            family: "",
            vocab_size,
            context,
            part: ModelPart {
                has_embedding: true,
                layers: 0..graph.layers.len(),
                has_head: true,
            },
            graph: Arc::new(graph),
            prefixes: &["model.", ""],
            embedding: &["embed_tokens"],
            embedding_scale: 1.0,
            logit_cap: None,
            logit_scale: None,
            tie_word_embeddings,
            vision: None,
            adapters: Vec::new(),
            lora_slots: LoraSlots::default(),
            task: Task::Generate,
            classifier: &["score"],
            unused_tensors: Vec::new(),
            is_text_part: false,
            mtp_head: None,
            draft_head: None,
        }
    }

    pub fn from_config(config: &Config) -> Result<Self> {
        let model = families::read(config)?;
        if let Some(vision) = &model.vision
            && vision.image_token_id as usize >= model.vocab_size
        {
            bail!(
                "bad-config",
                "config.json: image_token_id is {}, but the model has {} tokens",
                vision.image_token_id,
                model.vocab_size
            );
        }
        Ok(model)
    }

    pub(crate) fn finder<'a>(&self, source: &'a dyn Source) -> Finder<'a> {
        Finder::new(source, &self.graph, self.prefixes)
    }

    /// Some of the whole model's layers, as a model of its own. It has no vision tower and no
    /// draft head.
    pub fn part(&self, has_embedding: bool, layers: Range<usize>, has_head: bool) -> Self {
        Self {
            part: ModelPart {
                has_embedding,
                layers,
                has_head,
            },
            vision: None,
            draft_head: None,
            ..self.clone()
        }
    }

    /// One pipeline stage. The first has the vision tower.
    pub fn stage(&self, stage: Rank) -> Self {
        if stage.count == 1 {
            return self.clone();
        }
        let is_first = stage.index == 0;
        let part = self.part(
            is_first,
            self.stage_layers(stage),
            stage.index + 1 == stage.count,
        );
        Self {
            vision: self.vision.clone().filter(|_| is_first),
            ..part
        }
    }

    /// As near to an even share as KV sharing allows.
    fn stage_layers(&self, stage: Rank) -> Range<usize> {
        let cuts = self.graph.cuts();
        let mut start = 0;
        let mut end = 0;
        for earlier in Rank::all(stage.count).take(stage.index + 1) {
            let even_end = earlier.shard(self.num_layers()).end;
            let nearest = cuts.partition_point(|&cut| cut <= even_end) - 1;
            let later_stages = stage.count - earlier.index - 1;
            start = end;
            end = nearest
                .max(start + 1)
                .min((cuts.len() - 1).saturating_sub(later_stages));
        }
        cuts[start]..cuts[end]
    }

    /// Layers that share a KV cache stay in one stage.
    pub fn max_pipeline_parallel_size(&self) -> usize {
        self.graph.cuts().len() - 1
    }

    /// The fewest layers that include these and share no cache with any other layer.
    pub fn cache_sharing_layers(&self, layers: Range<usize>) -> Range<usize> {
        let cuts = self.graph.cuts();
        let start = cuts.iter().rfind(|&&cut| cut <= layers.start);
        let end = cuts.iter().find(|&&cut| cut >= layers.end);
        start.copied().unwrap_or(0)..end.copied().unwrap_or(layers.end)
    }

    /// Whether a checkpoint has the tensors of a head.
    pub fn is_stored(&self, head: &DraftHead, source: &dyn Source) -> bool {
        self.finder(source).contains(&head.marker)
    }

    /// Unlike a model with hyper-connections or AltUp.
    pub fn has_one_residual_stream(&self) -> bool {
        let mut states = self.graph.layer_inputs.iter();
        states.all(|states| states.width == self.hidden_size())
    }

    /// The number of logits that its draft head gives.
    pub fn draft_vocab_size(&self) -> usize {
        let lm_head = self
            .draft_head
            .as_ref()
            .and_then(|head| head.lm_head.as_ref());
        lm_head.map_or(self.vocab_size, |weight| weight.outputs)
    }

    /// Its own graph, and then any draft head's.
    fn graphs(&self) -> impl Iterator<Item = &Graph> {
        let head = self.draft_head.as_ref().map(|head| &head.graph);
        std::iter::once(&*self.graph).chain(head)
    }

    /// Those of the whole model, and then any draft head's.
    fn all_caches(&self) -> &[LayerCacheSpec] {
        match &self.draft_head {
            Some(head) => &head.graph.caches,
            None => &self.graph.caches,
        }
    }

    /// The caches that this part is run with.
    pub(crate) fn caches(&self) -> Range<usize> {
        if self.draft_head.is_some() {
            return 0..self.all_caches().len();
        }
        self.graph
            .caches_of(self.cache_sharing_layers(self.part.layers.clone()))
    }

    /// A stage's cache. Its groups are the whole model's, so that one scheduler serves all stages.
    pub fn stage_cache(&self, stage: Rank, rank: Rank, dtype: KvCacheDtype) -> CacheSpec {
        CacheSpec::new(self.all_caches(), self.stage(stage).caches(), rank, dtype)
    }

    /// The cache of a part that runs by itself, on one rank.
    pub fn part_cache(&self, dtype: KvCacheDtype) -> CacheSpec {
        CacheSpec::whole(&self.all_caches()[self.caches()], dtype)
    }

    pub fn has_mla(&self) -> bool {
        self.all_caches().iter().any(LayerCacheSpec::is_mla)
    }

    pub fn recurrent_states(&self) -> impl Iterator<Item = &StateSpec> {
        self.graph.caches.iter().filter_map(|cache| match cache {
            LayerCacheSpec::State(state) => Some(state),
            _ => None,
        })
    }

    /// What a back end must have to run it.
    pub fn features(&self) -> BTreeSet<Feature> {
        self.graph.features()
    }

    pub fn is_recurrent(&self) -> bool {
        self.recurrent_states().next().is_some()
    }

    pub fn is_encoder(&self) -> bool {
        self.graph.is_encoder
    }

    pub fn hidden_size(&self) -> usize {
        self.graph.input.width
    }

    /// Of the whole model.
    pub fn num_layers(&self) -> usize {
        self.graph.layers.len()
    }

    pub fn has_experts(&self) -> bool {
        let mut nodes = self.graph.nodes.iter();
        nodes.any(|node| matches!(node.op, Op::Moe(_)))
    }

    /// Each rank needs a head of each layer.
    pub fn max_tensor_parallel_size(&self) -> usize {
        let nodes = self.graphs().flat_map(|graph| &graph.nodes);
        let heads = nodes.filter_map(|node| node.op.heads());
        heads.map(|heads| heads.query).min().unwrap_or(1)
    }

    /// Equal for ranks whose shards of the linear layers take the same memory.
    pub fn shard_signature(&self, rank: Rank) -> Vec<usize> {
        let mut signature =
            Vec::from_iter(self.graphs().flat_map(|graph| graph.shard_signature(rank)));
        if let Some(vision) = &self.vision {
            signature.extend(vision.graph.shard_signature(rank));
        }
        signature
    }

    /// Whether RoPE places an image's tokens by their height and width (M-RoPE).
    pub fn uses_rope(&self) -> bool {
        self.graph.ropes().next().is_some()
    }

    pub fn uses_mrope(&self) -> bool {
        self.graph.ropes().any(|rope| !rope.axes.is_empty())
    }

    /// Whether its projections are transformers' `Conv1D`, and not `Linear`.
    pub fn has_transposed_projections(&self) -> bool {
        self.graph.projection_role == Some(Role::Transposed)
    }

    pub fn rope_scaling(&self) -> RopeScaling {
        let mut rules = self.graph.ropes().map(|rope| &rope.scaling);
        rules
            .find(|&rule| *rule != RopeScaling::Fixed)
            .cloned()
            .unwrap_or(RopeScaling::Fixed)
    }
}
