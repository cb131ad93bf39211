//! GPT-2 (Radford et al., 2019): learned positions, LayerNorm, and weights stored as `Conv1D`.

use checkpoint::Config;
use ops::{Heads, Result, Role};
use serde_json::json;

use crate::config_keys::{activation, count, epsilon};
use crate::graph::{Builder, Ids, Module, NormConfig};
use crate::nn::{self, AttentionConfig, MlpConfig, Qkv};
use crate::{Architecture, Context};

pub fn read(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(json!({"n_layer": 12}));
    for key in ["rope_scaling", "rope_parameters"] {
        if config.raw(key).is_some() {
            return Err(config.invalid(key, "absent: GPT-2 has learned positions"));
        }
    }
    let hidden_size = config.or("n_embd", 768)?;
    let num_heads = config.or("n_head", 12)?;
    let num_positions = config.or("n_positions", 1024)?;
    if hidden_size % num_heads != 0 {
        return Err(config.invalid("n_head", &format!("a divisor of n_embd ({hidden_size})")));
    }
    let heads = Heads {
        query: num_heads,
        kv: num_heads,
        dim: hidden_size / num_heads,
    };
    let mut attention = AttentionConfig {
        qkv_bias: true,
        ..AttentionConfig::new(heads)
    };
    if !config.or("scale_attn_weights", true)? {
        attention.scale = 1.0;
    }
    let scales_by_depth = config.or("scale_attn_by_inverse_layer_idx", false)?;
    let norm = NormConfig::layer_norm(epsilon(config, "layer_norm_epsilon", 1e-5)?);
    let mlp_config = MlpConfig {
        intermediate_size: config.or("n_inner", 4 * hidden_size)?,
        activation: activation(config, "activation_function", "gelu_new")?,
        has_bias: true,
    };

    let mut b = Builder::decoder(hidden_size).with_projection_role(Role::Transposed);
    let wpe = Module::model()
        .linear("wpe")
        .with_role(Role::Exact)
        .weight(num_positions, hidden_size);
    let positions = b.embed(wpe, Ids::Positions { offset: 0 }, 1.0);
    let x = b.add(positions, b.input());
    let x = b.layers("h", count(config, "n_layer")?, x, |b, layer, x| {
        let attn = layer.at("attn");
        let mut op = attention.op(&attn);
        if scales_by_depth {
            op.scale /= (layer.index + 1) as f32;
        }
        let h = norm.apply(layer.at("ln_1"), x);
        let qkv = Qkv::fused(attn.at("c_attn"), hidden_size, &attention).project(b, &h);
        let h = b.attention(op, qkv)?;
        b.linear_add(attn.linear("c_proj").with_bias(true), h, x);

        let mlp = layer.at("mlp");
        let h = norm.apply(layer.at("ln_2"), x);
        let h = nn::activated(b, mlp_config.linear(&mlp, "c_fc"), &h, &mlp_config);
        Ok(b.linear_add(mlp_config.linear(&mlp, "c_proj"), h, x))
    })?;
    let graph = b.finish(norm.apply(Module::model().at("ln_f"), x));

    let context = Context {
        length: num_positions,
        source: "n_positions, the size of its table of positions".into(),
        is_hard: true,
    };
    let vocab_size = config.or("vocab_size", 50257)?;
    Ok(Architecture {
        prefixes: &["transformer.", ""],
        embedding: "wte",
        ..Architecture::new(
            graph,
            vocab_size,
            context,
            config.or("tie_word_embeddings", true)?,
        )
    })
}
