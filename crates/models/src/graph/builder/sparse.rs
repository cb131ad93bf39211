//! Records the operations that keep entries in the cache: those before sparse attention, and n-gram
//! embeddings.

use std::sync::Arc;

use ops::{
    EntrySpec, Float, HeadRotation, IndexScoring, Indexer, KeyPooling, LayerCacheSpec,
    MAX_HEAD_DIM, MAX_INDEX_HEADS, NgramHash, Result, Rope, RopeStyle, Selection, bail,
};

use super::{Builder, plain};
use crate::graph::{Compressor, Gemm, HeadSplit, Node, Norm, Op, Rows, Value, Vector, Weight};

/// The most keys that a token may select, and the most tokens in a block of them.
const MAX_SELECTED: usize = 1 << 16;

/// An indexer's choice of keys.
#[derive(Clone, Copy)]
pub struct SelectedKeys {
    pub(super) indices: Value,
    pub(super) shape: Selection,
}

/// How runs of tokens become entries. See [`ops::Compressor`] and [`KeyPooling`].
#[derive(Default)]
pub struct Compression {
    pub tokens_per_entry: usize,
    pub position_bias: Option<Vector>,
    pub overlaps: bool,
    pub norm: Option<Norm>,
    pub rope: Option<Arc<Rope>>,
    pub rope_style: RopeStyle,
}

impl Builder {
    /// Caches entries of this width, and gives the index of their cache.
    pub fn compress(&mut self, compression: Compression, x: Value, width: usize) -> Result<usize> {
        let Compression {
            tokens_per_entry,
            position_bias,
            overlaps,
            norm,
            rope,
            rope_style,
        } = compression;
        let rotary_dim = rope.as_ref().map_or(0, |rope| 2 * rope.inv_freq.len());
        if !(rotary_dim..=MAX_HEAD_DIM).contains(&width) || tokens_per_entry > MAX_SELECTED {
            bail!(
                "bad-config",
                "config.json gives an indexer or a compressor a head size of {width} and a \
                 compression ratio of {tokens_per_entry}. The size (such as index_head_dim) must be \
                 from RoPE's {rotary_dim} to {MAX_HEAD_DIM}, and the ratio at most {MAX_SELECTED}"
            );
        }
        let pooling = (tokens_per_entry > 1 || position_bias.is_some()).then(|| {
            let runs = if overlaps { 2 } else { 1 };
            KeyPooling {
                window_layer: self.window_cache(x.width, runs * tokens_per_entry),
                position_bias,
                overlaps,
            }
        });
        let cache = self.cache(LayerCacheSpec::Entries(EntrySpec {
            width,
            tokens_per_entry,
            window: None,
            float: Float::F16,
        }));
        let compressor = Compressor {
            cache,
            pooling,
            norm,
            rope,
            rope_style,
        };
        self.push(Node::new(Op::Compress(Arc::new(compressor)), Vec::new(), x));
        Ok(cache)
    }

    /// Selects among the entries of `cache`. `inputs` are the queries, and then any weights.
    pub fn select_keys(
        &mut self,
        cache: usize,
        top_k: usize,
        scoring: IndexScoring,
        inputs: &[Value],
    ) -> Result<SelectedKeys> {
        let LayerCacheSpec::Entries(spec) = self.graph.caches[cache] else {
            unreachable!("an indexer reads what `compress` has cached");
        };
        let num_heads = inputs[0].width / spec.width;
        if num_heads > MAX_INDEX_HEADS || !(1..=MAX_SELECTED).contains(&top_k) {
            bail!(
                "bad-config",
                "config.json gives an indexer {num_heads} heads that select {top_k} keys; there may \
                 be {MAX_INDEX_HEADS} heads, and from 1 to {MAX_SELECTED} keys"
            );
        }
        let indexer = Indexer {
            cache_layer: cache,
            num_heads,
            top_k,
            scoring,
        };
        let shape = indexer.selection(spec.tokens_per_entry);
        let indices = self.value(shape.width(), Rows::Tokens);
        self.push(Node::new(Op::SelectKeys(indexer), plain(inputs), indices));
        Ok(SelectedKeys { indices, shape })
    }

    /// Applies RoPE to each head of `x`, in place.
    pub fn rotate_heads(&mut self, rope: Arc<Rope>, rotation: HeadRotation, x: Value) -> Value {
        self.push(Node::new(Op::RotateHeads { rope, rotation }, Vec::new(), x))
    }

    /// `shards` are the runs of rows that the table is stored in. See [`NgramHash`].
    pub fn embed_ngrams(
        &mut self,
        shards: Vec<Weight>,
        ngram_size: usize,
        head_sizes: Vec<u32>,
        multipliers: Vector,
        eos_token_id: u32,
    ) -> Value {
        let output = self.value(head_sizes.len() * shards[0].inputs, Rows::Tokens);
        let shards = shards
            .into_iter()
            .map(|shard| (shard, HeadSplit::Replicated));
        let table = Gemm {
            gather_output: true,
            ..Gemm::by_heads(shards.collect(), 0)
        };
        let hash = NgramHash {
            cache_layer: self.window_cache(1, ngram_size),
            ngram_size,
            head_sizes,
            multipliers,
            eos_token_id,
        };
        let op = Op::EmbedNgrams {
            table: Arc::new(table),
            hash: Arc::new(hash),
        };
        self.push(Node::new(op, Vec::new(), output))
    }

    /// A cache for the rows of the last few tokens.
    fn window_cache(&mut self, width: usize, window: usize) -> usize {
        self.cache(LayerCacheSpec::Entries(EntrySpec {
            width,
            tokens_per_entry: 1,
            window: Some(window),
            float: Float::F32,
        }))
    }
}
