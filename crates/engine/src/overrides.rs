//! A model's config, as the flags change it.

use checkpoint::{Config, Folder};
use ops::Result;

use crate::Options;

pub fn read_config(folder: &Folder, options: &Options) -> Result<Config> {
    let mut config = folder.model_config()?;
    // Overrides are written for the decoder, whose config a vision model may nest.
    if let Some(mut text) = config.section("text_config")? {
        let is_outer = |key: &String| key.ends_with("_config") || key == "model_type" || key == "architectures";
        let flat = options.hf_overrides.entries().clone().into_iter().filter(|(key, _)| !is_outer(key));
        let mut overrides = Config::new("--hf-overrides", flat.collect())?;
        overrides.overlay(&options.hf_overrides.section("text_config")?.unwrap_or_default());
        apply_overrides(&mut text, &overrides);
        config.overlay(&options.hf_overrides);
        config.set("text_config", text.entries().clone().into());
    } else {
        apply_overrides(&mut config, &options.hf_overrides);
    }
    Ok(config)
}

fn apply_overrides(config: &mut Config, overrides: &Config) {
    config.overlay(overrides);
    // In the newer spelling the base lies inside rope_parameters, which would otherwise win.
    if let (Some(theta), Some(mut parameters)) = (overrides.raw("rope_theta"), config.raw("rope_parameters").cloned()) {
        let global = if parameters.get("full_attention").is_some() {
            parameters.get_mut("full_attention")
        } else {
            Some(&mut parameters)
        };
        global
            .and_then(|global| global.as_object_mut())
            .map(|global| global.insert("rope_theta".into(), theta.clone()));
        config.set("rope_parameters", parameters);
    }
}
