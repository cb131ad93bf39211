//! Llama (Touvron et al., arXiv:2302.13971), and the config and blocks that most families share
//! with it.

use std::sync::Arc;

use checkpoint::Config;
use ops::{Heads, Result};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon, layer_types};
use crate::graph::{Builder, Layer, Linear, Module, NormConfig, Value};
use crate::nn::{self, AttentionConfig, MlpConfig};
use crate::{Architecture, Context, rope};

pub fn read(config: &Config) -> Result<Architecture> {
    LlamaConfig::read(config)?.build(layer)
}

pub fn layer(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    attention_block(b, layer, x, c)?;
    Ok(mlp_block(b, layer, x, c))
}

/// `x += self_attn(input_layernorm(x))`.
pub fn attention_block(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Result<Value> {
    let self_attn = layer.at("self_attn");
    let h = c.norm.apply(layer.at("input_layernorm"), x);
    let h = nn::attention(b, &self_attn, &h, &c.attention_of(layer))?;
    Ok(b.linear_add(c.o_proj(&self_attn), h, x))
}

/// `x += mlp(post_attention_layernorm(x))`.
pub fn mlp_block(b: &mut Builder, layer: &Layer, x: Value, c: &LlamaConfig) -> Value {
    let mlp = layer.at("mlp");
    let h = c.norm.apply(layer.at("post_attention_layernorm"), x);
    let h = nn::gate_up(b, &mlp, &h, &c.mlp);
    b.linear_add(c.mlp.down_proj(&mlp), h, x)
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
    pub o_bias: bool,
    pub mlp: MlpConfig,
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
            o_bias: attention_bias,
            mlp: MlpConfig {
                intermediate_size: config.require("intermediate_size")?,
                activation: activation(config, "hidden_act", "silu")?,
                has_bias: config.or("mlp_bias", false)?,
            },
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

    pub fn attention_of(&self, layer: &Layer) -> AttentionConfig {
        AttentionConfig {
            sliding_window: self.sliding_windows[layer.index],
            ..self.attention.clone()
        }
    }

    pub fn o_proj(&self, self_attn: &Module) -> Linear {
        self_attn.linear("o_proj").with_bias(self.o_bias)
    }

    /// The model: `embed_tokens`, `layers` as `record` has them, `norm` and the LM head.
    pub fn build(
        &self,
        record: impl Fn(&mut Builder, &Layer, Value, &Self) -> Result<Value>,
    ) -> Result<Architecture> {
        let mut b = Builder::decoder(self.hidden_size);
        let x = b.layers("layers", self.num_layers, b.input(), |b, layer, x| {
            record(b, layer, x, self)
        })?;
        Ok(self.finish(b, "norm", x))
    }

    /// The same, for a family that records more than its layers or names its final norm otherwise.
    pub fn finish(&self, b: Builder, final_norm: &str, x: Value) -> Architecture {
        let graph = b.finish(self.norm.apply(Module::model().at(final_norm), x));
        Architecture::new(
            graph,
            self.vocab_size,
            self.context.clone(),
            self.tie_word_embeddings,
        )
    }
}
