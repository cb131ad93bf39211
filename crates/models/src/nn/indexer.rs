//! The lightning indexer of DeepSeek sparse attention (DSA; arXiv:2512.02556).

use std::sync::Arc;

use checkpoint::Config;
use ops::{Epilogue, HeadRotation, IndexScoring, Result, Role, Rope, RopeStyle};

use crate::config_keys::count;
use crate::graph::{
    Builder, Compression, Gemm, Input, Module, Norm, NormConfig, SelectedKeys, Value, Weight,
};
use crate::rope::interleaved_order;

#[derive(Clone)]
pub struct LightningIndexer {
    pub num_heads: usize,
    pub head_dim: usize,
    pub top_k: usize,
    pub selects_tail: bool,
    pub rope: Option<Arc<Rope>>,
    pub rope_style: RopeStyle,
    /// Whether the checkpoint's RoPE rotates neighbours at the start of a head.
    pub rope_interleave: bool,
}

impl LightningIndexer {
    /// The config must hold the family's defaults.
    pub fn read(config: &Config, rope: Option<Arc<Rope>>) -> Result<Self> {
        Ok(Self {
            num_heads: count(config, "index_n_heads")?,
            head_dim: config.or("index_head_dim", 128)?,
            top_k: config.require("index_topk")?,
            selects_tail: false,
            rope,
            rope_style: RopeStyle::Neox,
            rope_interleave: false,
        })
    }

    /// The projection of a token's key, and its norm.
    pub fn key_weights(&self, module: &Module, hidden_size: usize) -> (Weight, Norm) {
        let wk = module
            .linear("wk")
            .with_role(Role::Exact)
            .weight(self.head_dim, hidden_size);
        let norm = NormConfig::layer_norm(1e-6).at(module.at("k_norm"), self.head_dim);
        match self.stored_index() {
            Some(source) => (wk.gather(self.head_dim, source), norm.reordered(source)),
            None => (wk, norm),
        }
    }

    /// Caches a key for each token, and gives the index of their cache.
    pub fn cache_keys(&self, b: &mut Builder, module: &Module, x: &Input) -> Result<usize> {
        let (wk, norm) = self.key_weights(module, x.width());
        let keys = b.gemm(Gemm::column_parallel(vec![wk], Epilogue::Plain), x);
        let compression = Compression {
            tokens_per_entry: 1,
            norm: Some(norm),
            rope: self.rope.clone(),
            ..Compression::default()
        };
        b.compress(compression, keys, self.head_dim)
    }

    /// Selects among the keys in `cache`. The queries come from `q_input`, and the heads' weights
    /// from `x`.
    pub fn select(
        &self,
        b: &mut Builder,
        module: &Module,
        x: &Input,
        q_input: &Input,
        cache: usize,
    ) -> Result<SelectedKeys> {
        let wq_b = module.linear("wq_b").with_role(Role::Exact);
        let mut wq_b = wq_b.weight(self.num_heads * self.head_dim, q_input.width());
        if let Some(source) = self.stored_index() {
            wq_b = wq_b.gather(wq_b.outputs, source);
        }
        let queries = b.gemm(Gemm::column_parallel(vec![wq_b], Epilogue::Plain), q_input);
        if let Some(rope) = &self.rope {
            let rotation = HeadRotation {
                head_dim: self.head_dim,
                style: self.rope_style,
                is_inverse: false,
            };
            b.rotate_heads(rope.clone(), rotation, queries);
        }
        let weights = b.linear(
            module.linear("weights_proj").with_role(Role::Exact),
            x,
            self.num_heads,
        );
        let scoring = IndexScoring::Lightning {
            selects_tail: self.selects_tail,
        };
        b.select_keys(cache, self.top_k, scoring, &[queries, weights])
    }

    fn stored_index(&self) -> Option<impl Fn(usize) -> usize + Copy + use<>> {
        let rope = self.rope.as_ref().filter(|_| self.rope_interleave)?;
        Some(interleaved_order(rope, self.head_dim))
    }
}

/// An indexer's queries, with a norm on each head and then RoPE.
pub fn index_queries(
    b: &mut Builder,
    weight: Weight,
    x: &Input,
    head_dim: usize,
    norm: Norm,
    rope: Option<Arc<Rope>>,
) -> Value {
    let queries = b.gemm(Gemm::column_parallel(vec![weight], Epilogue::Plain), x);
    let heads = (0..queries.width).step_by(head_dim);
    b.norm_columns(
        heads
            .map(|start| (start..start + head_dim, norm.clone()))
            .collect(),
        queries,
    );
    if let Some(rope) = rope {
        b.rotate_heads(
            rope,
            HeadRotation {
                head_dim,
                style: RopeStyle::Neox,
                is_inverse: false,
            },
            queries,
        );
    }
    queries
}
