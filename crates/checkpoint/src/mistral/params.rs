//! Translates `params.json` into the config of the transformers family that computes the same.

use ops::Result;
use serde_json::{Value, json};

use super::PARAMS;
use crate::Config;

/// What vLLM assumes if no file has one.
const DEFAULT_CONTEXT: u64 = 128_000;
/// A list of windows is repeated for each layer, before the family checks their number.
const MAX_LAYERS: usize = 1 << 12;

/// Keys for layers that no family here has.
const UNSUPPORTED: [&str; 9] = [
    "ada_rms_norm_t_cond",
    "dsa",
    "kv_sharing",
    "lerope",
    "lora",
    "nope",
    "softmax_tanh_gating",
    "ssmax_scaling",
    "use_biases",
];

pub fn has_encoder(params: &Config) -> bool {
    params.is_on("vision_encoder") || params.is_on("multimodal")
}

/// As in vLLM, `hf_config` has a say where `params` is silent.
pub fn translate(params: &Config, hf_config: &Config) -> Result<Config> {
    if let Some(key) = UNSUPPORTED.into_iter().find(|key| params.is_on(key)) {
        return Err(params.invalid(key, "absent, since such layers are not supported"));
    }
    params.expect("model_type", "transformer")?;
    params.expect("causal", true)?;
    let hf_text_config = hf_config.section("text_config")?;
    let fallback = hf_text_config.as_ref().unwrap_or(hf_config);

    let mut config = Config::new(PARAMS, json!({"bos_token_id": 1, "eos_token_id": 2}))?;
    copy_sizes(
        params,
        &mut config,
        &[
            ("dim", "hidden_size"),
            ("n_layers", "num_hidden_layers"),
            ("n_heads", "num_attention_heads"),
            ("hidden_dim", "intermediate_size"),
            ("vocab_size", "vocab_size"),
        ],
    )?;
    let num_heads: u32 = params.require("n_heads")?;
    let num_kv_heads = params.or("n_kv_heads", num_heads)?;
    config.set("num_key_value_heads", num_kv_heads.into());
    config.set("rms_norm_eps", params.require::<f64>("norm_eps")?.into());
    let activation = params.or("activation", String::from("silu"))?;
    config.set("hidden_act", activation.into());
    let is_tied = params.or("tied_embeddings", false)?;
    config.set("tie_word_embeddings", is_tied.into());
    let dtype = params.or("dtype", String::from("bfloat16"))?;
    config.set("dtype", dtype.into());
    let context = context_length(params, fallback)?;
    config.set("max_position_embeddings", context.into());
    if let Some(quantization) = quantization(params, hf_config)? {
        config.set("quantization_config", quantization);
    }

    let is_mla = params.is_on("qk_nope_head_dim");
    let has_scaling = params.is_on("llama_4_scaling");
    let has_layer_types = read_windows(params, fallback, &mut config)?;
    let moe = params.section("moe")?.filter(|_| params.is_on("moe"));
    let refuse = |key: &str, beside: &str| {
        let expected = format!("absent in a model with {beside}, as the two are not supported");
        Err(params.invalid(key, &expected))
    };
    let (model_type, class) = match &moe {
        _ if is_mla && config.raw("sliding_window").is_some() => {
            return refuse("sliding_window", "latent attention");
        }
        _ if is_mla => {
            read_mla(params, moe.as_ref(), &mut config)?;
            ("mistral4", "Mistral4ForCausalLM")
        }
        Some(_) if has_scaling => return refuse("llama_4_scaling", "Mixtral's experts"),
        Some(_) if has_layer_types => return refuse("sliding_window", "Mixtral's experts"),
        Some(moe) => {
            read_mixtral(moe, &mut config)?;
            ("mixtral", "MixtralForCausalLM")
        }
        None if has_scaling && has_layer_types => {
            return refuse("llama_4_scaling", "a list of sliding windows");
        }
        None if has_scaling => ("ministral3", "Ministral3ForCausalLM"),
        None if has_layer_types => ("ministral", "MinistralForCausalLM"),
        None => ("mistral", "MistralForCausalLM"),
    };
    if !is_mla {
        let hidden_size: u32 = params.require("dim")?;
        let head_dim = params.or("head_dim", hidden_size / num_heads)?;
        config.set("head_dim", head_dim.into());
    }
    config.set("rope_parameters", rope(params, fallback, is_mla, context)?);
    config.set("model_type", model_type.into());
    config.set("architectures", json!([class]));
    Ok(config)
}

/// Each pair has a key of `source`, which must be there, and its name in transformers.
fn copy_sizes(source: &Config, config: &mut Config, keys: &[(&str, &str)]) -> Result<()> {
    for (key, hf_key) in keys {
        match source.require::<u32>(key)? {
            0 => return Err(source.invalid(key, "above 0")),
            size => config.set(hf_key, size.into()),
        }
    }
    Ok(())
}

fn context_length(params: &Config, fallback: &Config) -> Result<u64> {
    let key = "max_position_embeddings";
    let positions = params.get::<u64>(key)?.or(fallback.get(key)?);
    let lengths = positions.into_iter().chain(params.get("max_seq_len")?);
    Ok(lengths.min().unwrap_or(DEFAULT_CONTEXT))
}

/// Returns whether only some layers have a window.
fn read_windows(params: &Config, fallback: &Config, config: &mut Config) -> Result<bool> {
    const KEY: &str = "sliding_window";
    // Ministral 8B first came with this spelling, as in "null,32768,32768,32768".
    const RAGGED: &str = "ragged_attention";
    let (key, pattern): (_, Vec<Option<u32>>) = match params.get::<String>(RAGGED)? {
        Some(list) if params.raw(KEY).is_none() => {
            let pattern = serde_json::from_str(&format!("[{list}]"));
            let invalid = |_| params.invalid(RAGGED, "windows or nulls, with commas between");
            (RAGGED, pattern.map_err(invalid)?)
        }
        _ if params.mentions(KEY) => (KEY, params.one_or_many(KEY)?),
        _ => (KEY, vec![fallback.get(KEY)?]),
    };
    let window = pattern.iter().flatten().next();
    if pattern.iter().flatten().any(|other| Some(other) != window) {
        return Err(params.invalid(key, "one size for all the layers that have a window"));
    }
    config.set(KEY, json!(window));
    if window.is_none() || !pattern.contains(&None) {
        return Ok(false);
    }
    let num_layers: usize = params.require("n_layers")?;
    if num_layers > MAX_LAYERS {
        return Err(params.invalid("n_layers", &format!("at most {MAX_LAYERS}")));
    }
    let windows = pattern.iter().cycle().take(num_layers);
    let layer_types = windows.map(|window| match window {
        Some(_) => "sliding_attention",
        None => "full_attention",
    });
    config.set("layer_types", layer_types.collect());
    Ok(true)
}

fn rope(params: &Config, fallback: &Config, is_mla: bool, context: u64) -> Result<Value> {
    const ORIGINAL: &str = "original_max_position_embeddings";
    let theta = params.positive("rope_theta")?;
    let theta = theta.or(fallback.positive("rope_theta")?).unwrap_or(1e4);
    let mut rope = json!({"rope_type": "default", "rope_theta": theta});
    if let Some(yarn) = params.section("yarn")?.filter(|_| params.is_on("yarn")) {
        let known = ["factor", ORIGINAL, "beta", "alpha", "apply_scale"];
        let mut keys = yarn.entries().keys();
        if let Some(key) = keys.find(|key| !known.contains(&key.as_str())) {
            return Err(yarn.invalid(key, "absent, since it is not supported"));
        }
        rope["rope_type"] = "yarn".into();
        rope["factor"] = yarn.require::<f64>("factor")?.into();
        rope[ORIGINAL] = yarn.require::<u64>(ORIGINAL)?.into();
        rope["beta_fast"] = yarn.or("beta", 32.0)?.into();
        rope["beta_slow"] = yarn.or("alpha", 1.0)?.into();
        if !yarn.or("apply_scale", true)? {
            rope["attention_factor"] = 1.0.into();
        } else if is_mla {
            // The scale goes on all of a head, and not only on its rotated part.
            rope["mscale"] = 1.0.into();
            rope["mscale_all_dim"] = 1.0.into();
        }
    }
    let scaling = params.section("llama_4_scaling")?;
    if let Some(scaling) = scaling.filter(|_| params.is_on("llama_4_scaling")) {
        let original: u64 = scaling.require(ORIGINAL)?;
        // transformers has one key for both.
        if rope.get(ORIGINAL).is_some_and(|yarn| *yarn != original) {
            return Err(scaling.invalid(ORIGINAL, "the same as yarn's"));
        }
        rope[ORIGINAL] = original.into();
        rope["llama_4_scaling_beta"] = scaling.require::<f64>("beta")?.into();
    } else if is_mla {
        // transformers' Mistral 4 needs both keys.
        rope[ORIGINAL] = rope.get(ORIGINAL).cloned().unwrap_or(context.into());
        rope["llama_4_scaling_beta"] = 0.0.into();
    }
    Ok(rope)
}

/// Every layer with experts picks from them all, by a softmax over the chosen.
fn expect_plain_routing(moe: &Config) -> Result<()> {
    moe.expect("route_every_n", 1)?;
    moe.expect("num_expert_groups", 1)?;
    moe.expect("num_expert_groups_per_tok", 1)?;
    moe.expect("renorm_strategy", "WEIGHTS")?;
    moe.expect("use_load_balancing_bias", false)
}

fn read_mixtral(moe: &Config, config: &mut Config) -> Result<()> {
    expect_plain_routing(moe)?;
    moe.expect("num_shared_experts", 0)?;
    moe.expect("first_k_dense_replace", 0)?;
    if moe.or("routed_scale", 1.0)? != 1.0 {
        return Err(moe.invalid("routed_scale", "1"));
    }
    if let Some(size) = moe.get::<u32>("expert_hidden_dim")? {
        config.set("intermediate_size", size.into());
    }
    let keys = [
        ("num_experts", "num_local_experts"),
        ("num_experts_per_tok", "num_experts_per_tok"),
    ];
    copy_sizes(moe, config, &keys)
}

fn read_mla(params: &Config, moe: Option<&Config>, config: &mut Config) -> Result<()> {
    let keys = [
        "kv_lora_rank",
        "qk_nope_head_dim",
        "qk_rope_head_dim",
        "v_head_dim",
    ];
    copy_sizes(params, config, &keys.map(|key| (key, key)))?;
    config.set("q_lora_rank", params.get::<u32>("q_lora_rank")?.into());
    config.set("rope_interleave", true.into());
    let Some(moe) = moe else {
        return copy_sizes(params, config, &[("n_layers", "first_k_dense_replace")]);
    };
    expect_plain_routing(moe)?;
    config.overlay(&Config::new(
        PARAMS,
        json!({
            "first_k_dense_replace": moe.or("first_k_dense_replace", 0u32)?,
            "n_shared_experts": moe.or("num_shared_experts", 0u32)?,
            "routed_scaling_factor": moe.or("routed_scale", 1.0)?,
            "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        }),
    )?);
    let keys = [
        ("num_experts", "n_routed_experts"),
        ("num_experts_per_tok", "num_experts_per_tok"),
        ("expert_hidden_dim", "moe_intermediate_size"),
    ];
    copy_sizes(moe, config, &keys)
}

fn quantization(params: &Config, hf_config: &Config) -> Result<Option<Value>> {
    let section = params.section("quantization")?;
    let Some(section) = section.filter(|_| params.is_on("quantization")) else {
        let key = "quantization_config";
        return Ok(params.raw(key).or(hf_config.raw(key)).cloned());
    };
    if let Some(method) = section.get::<String>("quant_method")? {
        let mut entries = section.entries().clone();
        if method.to_lowercase().replace('_', "-") == "compressed-tensors" {
            entries["quant_method"] = "compressed-tensors".into();
        }
        return Ok(Some(entries.into()));
    }
    if section.require::<String>("qformat_weight")? != "fp8_e4m3" {
        return Err(section.invalid("qformat_weight", "fp8_e4m3"));
    }
    let activation_scheme = match &*section.or("qscheme_act", String::from("TENSOR"))? {
        "TENSOR" => "static",
        "NO_SCALES" | "BLOCK" => "dynamic",
        _ => return Err(section.invalid("qscheme_act", "TENSOR, NO_SCALES or BLOCK")),
    };
    let mut fp8 = json!({"quant_method": "fp8", "activation_scheme": activation_scheme});
    if section.get::<String>("qscheme_weight")?.as_deref() == Some("BLOCK") {
        let rows: u32 = section.require("block_size_out")?;
        let columns: u32 = section.require("block_size_in")?;
        fp8["weight_block_size"] = json!([rows, columns]);
    }
    if section.is_on("use_ue8m0_for_qscales") {
        fp8["scale_fmt"] = "ue8m0".into();
    }
    Ok(Some(fp8))
}
