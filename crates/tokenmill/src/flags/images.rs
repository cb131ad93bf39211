use std::path::PathBuf;

use checkpoint::Config;
use clap::Args;
use config::ImageOptions;
use engine::Result;
use images::MediaAccess;
use serde_json::{Map, Value};

use super::values::object;

#[derive(Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// The most images in a prompt, as in {"image": 4}. With 0 the vision tower is not loaded
    #[arg(long, value_name = "JSON", value_parser = limits)]
    limit_mm_per_prompt: Option<Config>,
    /// Load no vision tower
    #[arg(long, overrides_with = "no_language_model_only")]
    language_model_only: bool,
    #[arg(long, hide = true)]
    no_language_model_only: bool,
    /// Keys that replace those of the image processor, as in {"max_pixels": 401408}
    #[arg(long, value_name = "JSON", value_parser = object)]
    mm_processor_kwargs: Option<Config>,
    /// The hosts that images may be fetched from. Without it, none
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// The folder that file URLs may point into. Without it, none
    #[arg(long, value_name = "DIR")]
    allowed_local_media_path: Option<String>,
}

/// JSON, or the older `image=4,video=0`.
fn limits(text: &str) -> std::result::Result<Config, String> {
    let pair = |pair: &str| {
        pair.split_once('=').and_then(|(kind, count)| {
            Some((kind.trim().into(), count.trim().parse::<u32>().ok()?.into()))
        })
    };
    match text
        .split(',')
        .map(pair)
        .collect::<Option<Map<String, Value>>>()
    {
        Some(pairs) => object(&Value::from(pairs).to_string()),
        None => object(text),
    }
}

impl ImageFlags {
    pub fn options(self) -> Result<ImageOptions> {
        let limits = self.limit_mm_per_prompt.unwrap_or_default();
        let (count, details) = match limits.raw("image") {
            Some(Value::Object(_)) => {
                let details = limits.section("image")?.unwrap_or_default();
                (details.get::<u32>("count")?, details)
            }
            _ => (limits.get("image")?, Config::default()),
        };
        for kind in limits.entries().keys().filter(|&kind| kind != "image") {
            tracing::info!(
                "notice: {kind:?} in --limit-mm-per-prompt has no effect: only \"image\" is \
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
        let is_limited = folder.is_some() || !self.allowed_media_domains.is_empty();
        Ok(ImageOptions {
            per_prompt: if self.language_model_only {
                Some(0)
            } else {
                count.map(|count| count as usize)
            },
            access: is_limited
                .then(|| MediaAccess::only(self.allowed_media_domains, folder.as_deref()))
                .transpose()?,
            processor: self.mm_processor_kwargs,
        })
    }
}
