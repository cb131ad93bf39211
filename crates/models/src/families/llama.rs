//! Llama (Touvron et al., arXiv:2302.13971), and the config and blocks that most families share
//! with it.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Heads, Result, Rope};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon, layer_types, sparse_layers};
use crate::graph::{Builder, Graph, Input, Layer, Linear, Module, NormConfig, Value};
use crate::nn::{self, AttentionConfig, MlpConfig, MoeConfig};
use crate::{Architecture, Context, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    LlamaConfig::read(config)?.build(layer)
}

pub fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    attention_block(b, layer, x, c, &c.attention_of(layer))?;
    Ok(mlp_block(b, layer, x, c))
}

/// `x += self_attn(input_layernorm(x))`.
pub fn attention_block(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    attention: &AttentionConfig,
) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let h = nn::attention(b, &self_attn, &h, attention)?;
    Ok(b.linear_add(c.o_proj(&self_attn), h, x))
}

/// `x += mlp(post_attention_layernorm(x))`.
pub fn mlp_block(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Value {
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    c.add_mlp(b, layer, &h, x)
}

/// `x += mlp(norm(x))`, with no experts whatever the model's own layers have.
pub fn dense_mlp_block(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    c: &LlamaConfig,
    norm: &str,
) -> Value {
    let h = c.norm.apply(layer.at(norm), x);
    c.mlp.add(b, &layer.at("mlp"), &h, x)
}

pub struct LlamaConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,
    pub context: Context,
    pub tie_word_embeddings: bool,
    pub norm: NormConfig,
    pub attention: AttentionConfig,
    /// One for each layer.
    pub sliding_windows: Vec<Option<usize>>,
    /// That of the layers with a sliding window, if it is another.
    pub sliding_rope: Option<Arc<Rope>>,
    /// For each layer, whether it has no positions (NoPE).
    pub nope_layers: Vec<bool>,
    pub o_bias: bool,
    /// The spellings of the module that has a layer's MLP or its experts.
    pub mlp_module: &'static [&'static str],
    pub mlp: MlpConfig,
    /// For each layer, the experts that it has in place of an MLP.
    pub moes: Vec<Option<MoeConfig>>,
}

impl LlamaConfig {
    /// A family puts its own defaults into the config first.
    pub fn read(config: &Config) -> Result<Self> {
        let config = &config.with_defaults(json!({
            "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
            "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 2048,
        }));
        let hidden_size: usize = config.require("hidden_size")?;
        let num_heads: usize = config.require("num_attention_heads")?;
        let heads = Heads {
            query: num_heads,
            kv: config.or("num_key_value_heads", num_heads)?,
            dim: config.or("head_dim", hidden_size / num_heads)?,
        };
        let (rope, context) = rope::read(config, heads.dim, "full_attention")?;
        let attention_bias = config.or("attention_bias", false)?;
        let num_layers = count(config, "num_hidden_layers")?;
        Ok(Self {
            vocab_size: config.require("vocab_size")?,
            hidden_size,
            num_layers,
            context,
            tie_word_embeddings: config.or("tie_word_embeddings", false)?,
            norm: NormConfig::rms(epsilon(config, "rms_norm_eps", 1e-6)?),
            attention: AttentionConfig {
                rope: Some(Arc::new(rope)),
                qkv_bias: attention_bias,
                ..AttentionConfig::new(heads)
            },
            sliding_windows: vec![None; num_layers],
            sliding_rope: None,
            nope_layers: vec![false; num_layers],
            o_bias: attention_bias,
            mlp_module: &["mlp", "block_sparse_moe"],
            mlp: MlpConfig {
                has_bias: config.or("mlp_bias", false)?,
                ..MlpConfig::new(
                    config.require("intermediate_size")?,
                    activation(config, "hidden_act", "silu")?,
                )
            },
            moes: vec![None; num_layers],
        })
    }

    /// Gives `sliding_window` to the layers that `layer_types` names or else `by_default` chooses.
    pub fn read_sliding_windows(
        &mut self,
        config: &Config,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let window = config.get("sliding_window")?;
        let is_sliding = layer_types(config, self.num_layers, "sliding_attention", by_default)?;
        self.sliding_windows = is_sliding
            .into_iter()
            .map(|is_sliding| window.filter(|_| is_sliding))
            .collect();
        Ok(())
    }

    /// For a family whose layers with a sliding window have a RoPE of their own.
    pub fn read_sliding_rope(&mut self, config: &Config, default_theta: f64) -> Result<()> {
        let rope = rope::read_sliding(config, self.attention.heads.dim, default_theta)?;
        self.sliding_rope = Some(Arc::new(rope));
        Ok(())
    }

    /// Of all projections.
    pub fn set_biases(&mut self, has_bias: bool) {
        self.attention.qkv_bias = has_bias;
        self.o_bias = has_bias;
        self.mlp.has_bias = has_bias;
    }

    pub fn drop_rope_from_full_attention(&mut self) {
        self.nope_layers = self.sliding_windows.iter().map(Option::is_none).collect();
    }

    /// Gives `moe` to the layers that `mlp_layer_types` names or else `by_default` chooses.
    pub fn read_sparse_layers(
        &mut self,
        config: &Config,
        moe: MoeConfig,
        by_default: impl Fn(usize) -> bool,
    ) -> Result<()> {
        let is_sparse = sparse_layers(config, self.num_layers, by_default)?;
        self.moes = is_sparse
            .into_iter()
            .map(|is_sparse| is_sparse.then_some(moe))
            .collect();
        Ok(())
    }

    pub fn attention_of(&self, layer: &Layer) -> AttentionConfig {
        let sliding_window = self.sliding_windows[layer.index];
        let rope = sliding_window
            .and(self.sliding_rope.as_ref())
            .or(self.attention.rope.as_ref());
        AttentionConfig {
            sliding_window,
            rope: rope.filter(|_| !self.nope_layers[layer.index]).cloned(),
            ..self.attention.clone()
        }
    }

    pub fn o_proj(&self, self_attn: &Module) -> Linear {
        self_attn.linear("o_proj").with_bias(self.o_bias)
    }

    /// `self_attn(x)`.
    pub fn self_attn(&self, b: &mut Builder, layer: &Layer, x: &Input) -> Result<Value> {
        let self_attn = layer.at("self_attn");
        let h = nn::attention(b, &self_attn, x, &self.attention_of(layer))?;
        Ok(b.linear(self.o_proj(&self_attn), h, x.width()))
    }

    /// `mlp(x)`, with experts in a layer that has them.
    pub fn mlp(&self, b: &mut Builder, layer: &Layer, x: &Input) -> Value {
        let module = layer.at_any(self.mlp_module);
        match &self.moes[layer.index] {
            Some(moe) => moe.forward(b, &module, x),
            None => self.mlp.forward(b, &module, x),
        }
    }

    /// `x += mlp(input)`.
    pub fn add_mlp(&self, b: &mut Builder, layer: &Layer, input: &Input, x: Value) -> Value {
        if self.moes[layer.index].is_none() {
            return self.mlp.add(b, &layer.at_any(self.mlp_module), input, x);
        }
        let h = self.mlp(b, layer, input);
        b.add(h, x)
    }

    /// The model: `embed_tokens`, `layers` as `record` has them, `norm` and the LM head.
    pub fn build(
        &self,
        record: impl FnMut(&mut Builder, &Layer, Value, &Self) -> Result<Value>,
    ) -> Result<Architecture> {
        self.build_with_norm("norm", record)
    }

    /// The same, for a family that names its final norm otherwise.
    pub fn build_with_norm(
        &self,
        final_norm: &str,
        mut record: impl FnMut(&mut Builder, &Layer, Value, &Self) -> Result<Value>,
    ) -> Result<Architecture> {
        let mut b = Builder::decoder(self.hidden_size);
        let x = b.layers("layers", self.num_layers, b.input(), |b, layer, x| {
            record(b, layer, x, self)
        })?;
        Ok(self.finish(b, final_norm, x))
    }

    /// The same, for a family that records more than its layers.
    pub fn finish(&self, b: Builder, final_norm: &str, x: Value) -> Architecture {
        self.architecture(b.finish(self.norm.apply(Module::model().at(final_norm), x)))
    }

    pub fn architecture(&self, graph: Graph) -> Architecture {
        Architecture::new(
            graph,
            self.vocab_size,
            self.context.clone(),
            self.tie_word_embeddings,
        )
    }
}
