//! A model's multimodal processor: its settings, its limits and the size of its largest image.

use checkpoint::Folder;
use config::{ImageOptions, Options};
use images::{MediaAccess, Processor};
use models::{Architecture, Vision};
use ops::{ImageShape, error};

use crate::diagnostics::{Diagnostics, Severity};

const PER_PROMPT: usize = 999;

/// How a model takes images.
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
    /// Also sizes the model's tower for the largest image. Gives nothing for a model that takes no
    /// images.
    pub fn open(
        folder: &Folder,
        model: &mut Architecture,
        options: &Options,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let ImageOptions {
            per_prompt,
            access,
            processor: overrides,
        } = options.images.clone();
        let Some(Vision {
            shape,
            image_token_id: token,
            max_image_tokens: most_tokens,
            ..
        }) = model.vision.as_mut().filter(|_| per_prompt != Some(0))
        else {
            let flags = [
                (per_prompt > Some(0), "--limit-mm-per-prompt"),
                (
                    matches!(access, Some(MediaAccess::Only { .. })),
                    "allowing media domains or paths",
                ),
                (overrides.is_some(), "--mm-processor-kwargs"),
            ];
            let given = flags.into_iter().filter(|&(is_given, _)| is_given);
            diagnostics.add(
                Severity::Notice,
                given.map(|(_, flag)| {
                    error!(
                        "no-effect",
                        "{flag} has no effect: this model takes no images"
                    )
                }),
            );
            return None;
        };
        if !Processor::FILES.iter().any(|name| folder.has(name)) {
            let notice = error!(
                "no-processor",
                "{} has no preprocessor_config.json, so images get transformers' default sizes. \
                 The model's own may be larger; --mm-processor-kwargs sets them",
                folder.name
            );
            diagnostics.add(Severity::Notice, [notice]);
        }
        let own = Processor::load(folder, *shape);
        let (processor, unknown) =
            diagnostics.attempt(own.and_then(|own| own.with(&overrides.unwrap_or_default())))?;
        diagnostics.add(
            Severity::Notice,
            unknown.iter().map(|key| {
                error!(
                    "no-effect",
                    "{key:?} in --mm-processor-kwargs has no effect"
                )
            }),
        );
        *most_tokens = processor
            .most_tokens()
            .min(options.max_model_len.unwrap_or(model.context.length))
            .max(1);
        let per_prompt = per_prompt.unwrap_or(PER_PROMPT);
        let access = access.unwrap_or_default();
        Some(Self {
            processor,
            shape: *shape,
            image_token_id: *token,
            max_image_tokens: *most_tokens,
            limit_per_prompt: per_prompt,
            access,
        })
    }
}
