//! Flags for multimodal input.

use std::path::PathBuf;

use checkpoint::Config;
use clap::Args;
use config::ImageOptions;
use engine::Result;
use images::MediaAccess;
use serde_json::{Map, Value};

use super::values::json_object;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct MultimodalFlags {
    /// The maximum number of images in a prompt, as in {"image": 4}. With 0, the vision encoder is
    /// not loaded
    #[arg(long, value_name = "JSON", value_parser = limit_mm_per_prompt)]
    limit_mm_per_prompt: Option<Config>,
    /// Do not load the vision encoder
    #[arg(long, overrides_with = "no_language_model_only")]
    language_model_only: bool,
    #[arg(long, hide = true)]
    no_language_model_only: bool,
    /// Keys that override the image processor's config, as in {"max_pixels": 401408}
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    mm_processor_kwargs: Option<Config>,
    /// The hosts that images may be fetched from. By default no host is allowed
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// The folder that file URLs may point into. By default no file is allowed
    #[arg(long, value_name = "DIR")]
    allowed_local_media_path: Option<String>,
}

/// JSON, or the older `image=4,video=0`.
fn limit_mm_per_prompt(text: &str) -> std::result::Result<Config, String> {
    match parse_pairs(text) {
        Some(limits) => json_object(&Value::from(limits).to_string()),
        None => json_object(text),
    }
}

fn parse_pairs(text: &str) -> Option<Map<String, Value>> {
    let mut limits = Map::new();
    for pair in text.split(',') {
        let (modality, count) = pair.split_once('=')?;
        let count: u32 = count.trim().parse().ok()?;
        limits.insert(modality.trim().into(), count.into());
    }
    Some(limits)
}

impl MultimodalFlags {
    pub fn options(self) -> Result<ImageOptions> {
        let limits = self.limit_mm_per_prompt.unwrap_or_default();
        let (count, details) = match limits.raw("image") {
            Some(Value::Object(_)) => {
                let details = limits.section("image")?.unwrap_or_default();
                (details.get::<u32>("count")?, details)
            }
            _ => (limits.get("image")?, Config::default()),
        };
        for modality in limits.entries().keys().filter(|&key| key != "image") {
            tracing::info!(
                "notice: {modality:?} in --limit-mm-per-prompt has no effect: only \"image\" is \
                 supported"
            );
        }
        for key in details.entries().keys().filter(|&key| key != "count") {
            tracing::info!(
                "notice: {key:?} in --limit-mm-per-prompt has no effect: --mm-processor-kwargs \
                 sets the largest image"
            );
        }
        if self.language_model_only && count > Some(0) {
            tracing::info!(
                "notice: --limit-mm-per-prompt has no effect with --language-model-only"
            );
        }
        let folder = self
            .allowed_local_media_path
            .filter(|path| !path.is_empty())
            .map(PathBuf::from);
        let access = if folder.is_some() || !self.allowed_media_domains.is_empty() {
            Some(MediaAccess::only(
                self.allowed_media_domains,
                folder.as_deref(),
            )?)
        } else {
            None
        };
        let per_prompt = if self.language_model_only {
            Some(0)
        } else {
            count
        };
        Ok(ImageOptions {
            per_prompt: per_prompt.map(|count| count as usize),
            access,
            processor: self.mm_processor_kwargs,
        })
    }
}
