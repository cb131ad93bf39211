//! Gemma 3n: Gemma 4's attention and per-layer embeddings, with AltUp's residual streams (Baykal et
//! al., arXiv:2301.13310), LAuReL (Menghani et al., arXiv:2411.07501) and sparse activations.

use std::f32::consts::FRAC_1_SQRT_2;
use std::f64::consts::SQRT_2;

use checkpoint::Config;
use ops::{Activation, Epilogue, MAX_STREAMS, NormKind, Result, Role, RowwiseOp};
use serde_json::json;

use super::gemma4::{self, Gemma4Config};
use super::{gemma2, text_part};
use crate::config_keys::{by_layer, count, count_or};
use crate::graph::{Builder, Gemm, Layer, Mix, Module, Value, Vector};
use crate::{Architecture, rope};

struct Gemma3nConfig {
    gemma4: Gemma4Config,
    width: usize,
    streams: usize,
    /// The stream that the layers compute on.
    active: usize,
    scales_output: bool,
    laurel_rank: usize,
    intermediate_sizes: Vec<usize>,
    /// For each layer, the share of the MLP's activations that are cut to 0.
    sparsities: Vec<f64>,
}

pub fn read(config: &Config) -> Result<Architecture> {
    text_part(config, |config| {
        let config = &config.with_defaults(json!({
            "vocab_size": 262400, "hidden_size": 2048, "intermediate_size": 16384,
            "num_hidden_layers": 35, "num_key_value_heads": 2, "head_dim": 256,
            "max_position_embeddings": 32768, "sliding_window": 512, "rope_theta": 1e6,
            "num_kv_shared_layers": 15, "final_logit_softcapping": 30.0,
        }));
        let c = &Gemma3nConfig::read(config)?;
        let mut b = Builder::decoder(c.width);
        let per_layer_inputs = gemma4::embed_per_layer(&mut b, &c.gemma4);
        let x = expand(&mut b, c);
        let x = b.layers("layers", c.gemma4.base.num_layers, x, |b, layer, x| {
            self::layer(b, layer, x, per_layer_inputs, c)
        })?;
        let x = collapse(&mut b, x, c);
        let mut model = c.gemma4.finish(config, b, x)?;
        if !c.scales_output {
            let name = |layer| format!("layers.{layer}.altup.correct_output_scale");
            let layers = 0..model.num_layers();
            model.unused_tensors.extend(layers.map(name));
        }
        Ok(model)
    })
}

/// The embeddings are the first stream, and projections of them the others.
fn expand(b: &mut Builder, c: &Gemma3nConfig) -> Value {
    let x = b.input();
    let streams = b.mix_streams(c.copy_to(|stream| stream == 0), x, c.width, c.streams);
    for index in 1..c.streams {
        let projection = Module::model().at("altup_projections").at(index - 1);
        let h = b.linear(projection.into(), x, c.width);
        b.rowwise(RowwiseOp::MatchRms, Some(x), h);
        b.add_streams(c.copy_to(|stream| stream == index), h, c.width, streams);
    }
    streams
}

fn collapse(b: &mut Builder, streams: Value, c: &Gemma3nConfig) -> Value {
    let first = c.stream(b, streams, 0);
    let sum = b.copy(first);
    for index in 1..c.streams {
        let h = c.stream(b, streams, index);
        let projections = Module::model().at("altup_unembed_projections");
        let h = b.linear(projections.at(index - 1).into(), h, c.width);
        b.rowwise(RowwiseOp::MatchRms, Some(first), h);
        b.add(h, sum);
    }
    scale(b, (c.streams as f32).recip(), sum)
}

fn scale(b: &mut Builder, value: f32, x: Value) -> Value {
    b.scale(Vector::Constant { len: 1, value }, x)
}

/// Predicts all streams, computes the active one, and corrects all by its error.
fn layer(
    b: &mut Builder,
    layer: &Layer,
    x: Value,
    per_layer_inputs: Value,
    c: &Gemma3nConfig,
) -> Result<Value> {
    let altup = layer.at("altup");
    let active = c.stream(b, x, c.active);
    let weights = coefficients(b, &altup, "prediction_coefs", active, c.streams.pow(2), c);
    let streams = b.mix_streams(Mix::PerToken(weights, 0), x, c.width, c.streams);
    b.add(x, streams);

    let predicted = c.stream(b, streams, c.active);
    let computed = block(b, layer, predicted, c)?;
    let weights = coefficients(b, &altup, "correction_coefs", computed, c.streams, c);
    let error = b.add_streams(Mix::Uniform(-1.0), predicted, c.width, computed);
    b.add_streams(Mix::PerToken(weights, 0), error, c.width, streams);
    b.add_streams(Mix::Uniform(1.0), error, c.width, streams);

    let corrected = c.stream(b, streams, c.active);
    if c.scales_output {
        let scales = altup.vector("correct_output_scale", c.width);
        b.rowwise(RowwiseOp::ScaleColumns(scales), None, corrected);
    }
    let h = gemma4::per_layer_update(b, layer, corrected, per_layer_inputs, &c.gemma4);
    let h = b.norm(h);
    Ok(b.add_streams(c.copy_to(|stream| stream > 0), h, c.width, streams))
}

fn coefficients(
    b: &mut Builder,
    altup: &Module,
    name: &str,
    x: Value,
    count: usize,
    c: &Gemma3nConfig,
) -> Value {
    let weight = altup
        .vector("router_norm.weight", c.width)
        .scaled((c.width as f32).recip());
    let router = altup
        .linear("modality_router")
        .with_role(Role::Exact)
        .weight(c.streams, c.width);
    // A soft cap of 1 is tanh.
    let modalities = b.gemm(
        Gemm::column_parallel(vec![router], Epilogue::SoftCap(1.0)),
        x.normed(c.gemma4.base.norm.with_weight(weight)),
    );
    b.linear(altup.linear(name).with_role(Role::Exact), modalities, count)
}

/// Attention beside LAuReL, and then the MLP. It leaves `x` as it is.
fn block(b: &mut Builder, layer: &Layer, x: Value, c: &Gemma3nConfig) -> Result<Value> {
    let base = &c.gemma4.base;
    let norm = |name: &str, value| base.norm.apply(layer.at(name), value);
    let sum = b.norm(norm("input_layernorm", x));
    let low_rank = |name| {
        layer
            .linear(name)
            .with_role(Role::Sensitive { is_small: true })
    };
    let laurel = b.linear(low_rank("laurel.linear_left"), sum, c.laurel_rank);
    let laurel = b.linear(low_rank("laurel.linear_right"), laurel, c.width);
    let h = gemma4::attention(b, layer, &sum.into(), &c.gemma4)?;
    let h = b.linear(base.o_proj(&layer.at("self_attn")), h, c.width);
    b.add(norm("laurel.post_laurel_norm", laurel), sum);
    b.add(norm("post_attention_layernorm", h), sum);
    b.add(x, sum);
    scale(b, FRAC_1_SQRT_2, sum);

    let module = layer.at("mlp");
    let mlp = base.mlp.with_size(c.intermediate_sizes[layer.index]);
    let input = norm("pre_feedforward_layernorm", sum);
    let sparsity = c.sparsities[layer.index];
    let h = if sparsity > 0.0 {
        let gate = b.linear(module.linear("gate_proj"), &input, mlp.intermediate_size);
        let sparsify = RowwiseOp::GaussianTopk {
            std_multiplier: normal_quantile(sparsity),
            activation: mlp.activation,
        };
        b.rowwise(sparsify, None, gate);
        let up_proj = module.linear("up_proj").weight(gate.width, c.width);
        b.gate(up_proj, Activation::Identity, &input, gate)
    } else {
        mlp.up(b, &module, &input)
    };
    let h = b.linear(mlp.down_proj(&module), h, c.width);
    Ok(b.add(norm("post_feedforward_layernorm", h), sum))
}

/// By bisection.
fn normal_quantile(probability: f64) -> f32 {
    let mut quantile = 0.0;
    for halvings in 0..40 {
        let is_low = libm::erfc(-quantile / SQRT_2) / 2.0 < probability;
        quantile += if is_low { 4.0 } else { -4.0 } * 0.5f64.powi(halvings);
    }
    quantile as f32
}

impl Gemma3nConfig {
    fn read(config: &Config) -> Result<Self> {
        let num_layers = count(config, "num_hidden_layers")?;
        let intermediate_sizes =
            by_layer(config, "intermediate_size", num_layers)?.unwrap_or(vec![16384; num_layers]);
        let key = "activation_sparsity_pattern";
        let by_default = |layer| {
            if layer < 10 && num_layers > 10 {
                0.95
            } else {
                0.0
            }
        };
        let sparsities = by_layer(config, key, num_layers)?
            .unwrap_or_else(|| (0..num_layers).map(by_default).collect());
        if !sparsities.iter().all(|share| (0.0..1.0).contains(share)) {
            return Err(config.invalid(key, "at least 0 and below 1 for each layer"));
        }
        let streams = config.or("altup_num_inputs", 4)?;
        let active = count_or(config, "altup_active_idx", 0)?;
        if streams > MAX_STREAMS || active >= streams {
            return Err(config.invalid(
                "altup_num_inputs",
                &format!("above altup_active_idx, and at most {MAX_STREAMS}"),
            ));
        }
        if config.mentions("hidden_size_per_layer_input")
            && !config.is_on("hidden_size_per_layer_input")
        {
            return Err(config.invalid("hidden_size_per_layer_input", "at least 1"));
        }

        let gemma4_config = as_gemma4(config)?;
        let mut base = gemma2::read_config(&gemma4_config, 5)?;
        base.norm.kind = NormKind::Rms;
        Ok(Self {
            width: base.hidden_size,
            gemma4: Gemma4Config::with_base(&gemma4_config, base)?,
            streams,
            active,
            scales_output: config.or("altup_correct_scale", true)?,
            laurel_rank: config.or("laurel_rank", 64)?,
            intermediate_sizes,
            sparsities,
        })
    }

    fn stream(&self, b: &mut Builder, streams: Value, index: usize) -> Value {
        b.select_columns(streams, index * self.width..(index + 1) * self.width)
    }

    /// The weights that copy one value into some of the streams.
    fn copy_to(&self, is_chosen: impl Fn(usize) -> bool) -> Mix {
        Mix::Constant(
            (0..self.streams)
                .map(|stream| f32::from(is_chosen(stream)))
                .collect(),
        )
    }
}

/// The config with Gemma 3's spelling of RoPE turned into Gemma 4's, and one size of head and MLP.
fn as_gemma4(config: &Config) -> Result<Config> {
    let local_theta = config.positive("rope_local_base_freq")?.unwrap_or(10_000.0);
    let sliding = config
        .section("rope_parameters")?
        .unwrap_or_default()
        .section("sliding_attention")?
        .unwrap_or_default();
    let parameters = json!({
        "full_attention": rope::parameters(config, "full_attention")?.entries(),
        "sliding_attention": sliding.with_defaults(json!({"rope_theta": local_theta})).entries(),
    });
    let mut config = rope::with_parameters(config, parameters);
    config.set(
        "global_head_dim",
        json!(config.require::<usize>("head_dim")?),
    );
    config.set("intermediate_size", json!(1));
    Ok(config)
}
