//! Gemma 3n in GGUF.

use std::f64::consts::SQRT_2;

use ops::Result;
use serde_json::Value;

use super::{GgufFamily, gemma, shared};
use crate::gguf::metadata::ArchMetadata;
use crate::gguf::names::Names;

const LAYER_NAMES: Names = &[
    ("altup_correct_scale.weight", "altup.correct_output_scale"),
    ("altup_correct_coef", "altup.correction_coefs"),
    ("altup_predict_coef", "altup.prediction_coefs"),
    ("altup_router", "altup.modality_router"),
    ("altup_router_norm", "altup.router_norm"),
    ("laurel_l", "laurel.linear_left"),
    ("laurel_r", "laurel.linear_right"),
    ("laurel_post_norm", "laurel.post_laurel_norm"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
];

pub const GEMMA3N: GgufFamily = GgufFamily {
    names: &[
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
        ("altup_proj", "model.altup_projections.#"),
        ("altup_unembd_proj", "model.altup_unembed_projections.#"),
    ],
    layer_names: &[gemma::SANDWICH_NORMS, LAYER_NAMES],
    add_to_config,
    ..GgufFamily::new("gemma3n", "gemma3n_text")
};

const SIZES: [(&str, &str); 2] = [
    ("altup.num_inputs", "altup_num_inputs"),
    (
        "embedding_length_per_layer_input",
        "hidden_size_per_layer_input",
    ),
];

fn add_to_config(config: &mut Value, keys: &ArchMetadata) -> Result<()> {
    shared::add_sizes(config, keys, &SIZES)?;
    config["altup_active_idx"] = keys.get::<u32>("altup.active_idx")?.into();
    // The first files have this count as a float.
    let sharing = keys.get::<f64>("attention.shared_kv_layers")?;
    config["num_kv_shared_layers"] = sharing
        .map_or(keys.num_layers.saturating_sub(20), |count| count as usize)
        .into();
    config["vocab_size_per_layer_input"] = keys.rows("per_layer_token_embd.weight").into();
    config["laurel_rank"] = keys.rows("laurel_l.weight").into();
    config["intermediate_size"] = keys.raw("feed_forward_length").cloned().into();
    config["rope_local_base_freq"] = keys.nonzero("rope.freq_base_swa")?.into();
    // These are quantiles of the normal distribution. That of 0 is infinite, and so null here.
    if let Some(quantiles) = keys.get::<Vec<Option<f64>>>("activation_sparsity_scale")? {
        let share = |quantile: f64| libm::erfc(-quantile / SQRT_2) / 2.0;
        config["activation_sparsity_pattern"] = quantiles
            .into_iter()
            .map(|quantile| quantile.map_or(0.0, share))
            .collect();
    }
    shared::add_sliding_layers(config, keys, 5)
}
