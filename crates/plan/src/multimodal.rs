//! A model's multimodal processor: its settings, its limits and the size of its largest image.

use checkpoint::Folder;
use config::{ImageOptions, Options};
use images::{MediaAccess, Processor};
use models::Architecture;
use ops::{ImageShape, error};

use crate::diagnostics::{Diagnostics, Severity};

const DEFAULT_LIMIT_PER_PROMPT: usize = 999;

#[derive(Clone)]
pub struct MultimodalProcessor {
    pub processor: Processor,
    pub shape: ImageShape,
    pub image_token_id: u32,
    pub max_image_tokens: usize,
    pub limit_per_prompt: usize,
    pub access: MediaAccess,
}

impl MultimodalProcessor {
    /// Also sizes the vision encoder for the largest image. Returns `None` for a model that takes
    /// no images.
    pub fn open(
        folder: &Folder,
        model: &mut Architecture,
        options: &Options,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let images = &options.images;
        let is_enabled = images.per_prompt != Some(0);
        let Some(vision) = model.vision.as_mut().filter(|_| is_enabled) else {
            report_ignored_flags(images, diagnostics);
            return None;
        };
        if !Processor::FILES.iter().any(|name| folder.has(name)) {
            diagnostics.notice(error!(
                "no-processor",
                "{} has no preprocessor_config.json, so images get transformers' default sizes. \
                 The model's own may be larger; --mm-processor-kwargs sets them",
                folder.name
            ));
        }
        let kwargs = images.processor.clone().unwrap_or_default();
        let processor = diagnostics.attempt(Processor::load(folder, vision.shape))?;
        let (processor, unknown_keys) = diagnostics.attempt(processor.with(&kwargs))?;
        let notices = unknown_keys.iter().map(|key| {
            error!(
                "no-effect",
                "{key:?} in --mm-processor-kwargs has no effect"
            )
        });
        diagnostics.add(Severity::Notice, notices);
        let max_model_len = options.max_model_len.unwrap_or(model.context.length);
        vision.max_image_tokens = processor.max_crop_tokens().min(max_model_len).max(1);
        Some(Self {
            processor,
            shape: vision.shape,
            image_token_id: vision.image_token_id,
            max_image_tokens: vision.max_image_tokens,
            limit_per_prompt: images.per_prompt.unwrap_or(DEFAULT_LIMIT_PER_PROMPT),
            access: images.access.clone().unwrap_or_default(),
        })
    }
}

fn report_ignored_flags(images: &ImageOptions, diagnostics: &mut Diagnostics) {
    let mut notice = |flag: &str| {
        diagnostics.notice(error!(
            "no-effect",
            "{flag} has no effect: this model takes no images"
        ));
    };
    if images.per_prompt.is_some_and(|limit| limit > 0) {
        notice("--limit-mm-per-prompt");
    }
    if let Some(MediaAccess::Only { .. }) = images.access {
        notice("allowing media domains or paths");
    }
    if images.processor.is_some() {
        notice("--mm-processor-kwargs");
    }
}
