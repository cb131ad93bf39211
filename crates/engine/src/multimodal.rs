//! From a text with placeholders, and images, to a prompt. All that can be refused from their
//! headers is, before any image is decoded.

use std::time::{Duration, Instant};

use budget::Budget;
use checkpoint::Config;
use images::ImageFile;
use ops::Bytes;
use plan::MultimodalProcessor;
use text::EncodeOptions;

use crate::{Engine, Invalid, Prompt};

/// No further image of a prompt is begun after this.
const FETCH_LIMIT: Duration = Duration::from_secs(45);
/// Over all of one prompt's images.
const MAX_FILE_BYTES: u64 = 4 * images::MAX_FILE_BYTES;
const MAX_PIXELS: u64 = 1_000_000_000;

/// One prompt's images, in the order of their placeholders.
#[derive(Clone, Default)]
pub struct Images {
    /// The field that gave each, for messages, and its URL.
    pub urls: Vec<(String, String)>,
    /// Replaces keys of the image processor.
    pub settings: Config,
}

fn open_files(
    mm_processor: &MultimodalProcessor,
    field: &str,
    images: &Images,
    budget: &Budget,
) -> Result<Vec<ImageFile>, Invalid> {
    if images.urls.len() > mm_processor.limit_per_prompt {
        let count = images.urls.len();
        let most = mm_processor.limit_per_prompt;
        return Err(Invalid::new(
            field,
            format!(
                "a prompt may have at most {most} image(s), which --limit-mm-per-prompt sets, \
                     got {count}"
            ),
        ));
    }
    let mut files = Vec::new();
    let mut bytes = 0;
    let mut pixels = 0;
    let began = Instant::now();
    for (name, url) in &images.urls {
        if began.elapsed() > FETCH_LIMIT {
            return Err(Invalid::new(
                name,
                format!(
                    "fetching the prompt's images took over {FETCH_LIMIT:?}; send them as \
                         data URLs"
                ),
            ));
        }
        let file = mm_processor
            .access
            .read(url, budget)
            .and_then(ImageFile::open)
            .map_err(unusable(name))?;
        bytes = bytes + file.file_bytes();
        pixels = pixels + file.pixels();
        if bytes > MAX_FILE_BYTES || pixels > MAX_PIXELS {
            let message = format!(
                "one prompt's images may have at most {} and {MAX_PIXELS} pixels; scale them \
                     down",
                Bytes(MAX_FILE_BYTES)
            );
            return Err(Invalid::new(name, message));
        }
        files.push(file);
    }
    Ok(files)
}

fn unusable(field: &str) -> impl Fn(ops::Error) -> Invalid {
    move |error| {
        Invalid::new(
            field,
            format!("the image in {field} cannot be used: {error}"),
        )
    }
}

impl Engine {
    /// The text that stands for an image in a prompt, if the model takes images.
    pub fn image_placeholder(&self) -> Option<String> {
        Some(
            self.tokenizer("")
                .ok()?
                .name(self.setup.mm_processor.as_ref()?.image_token_id),
        )
        .filter(|name| !name.is_empty())
    }

    /// Tokenizes the text of `field`, and reads its images. Also gives the keys of their settings
    /// that have no effect.
    ///
    /// This may wait for a download or decode for a while, on the caller's thread.
    pub fn prompt(
        &self,
        field: &str,
        text: &str,
        images: &Images,
        options: &EncodeOptions,
    ) -> Result<(Prompt, Vec<String>), Invalid> {
        let Some((first, _)) = images.urls.first() else {
            let unused = images.settings.entries().keys().cloned().collect();
            return Ok((self.tokenize(field, text, options)?.into(), unused));
        };
        let Some((mm_processor, placeholder)) = self
            .setup
            .mm_processor
            .as_ref()
            .zip(self.image_placeholder())
        else {
            return Err(Invalid::new(
                first,
                format!(
                    "{first} is an image, but this model takes none, or was started without its \
                     vision tower"
                ),
            ));
        };
        let between: Vec<_> = text.split(&placeholder).collect();
        if between.len() != images.urls.len() + 1 {
            let found = between.len() - 1;
            let count = images.urls.len();
            let fix = if found > count {
                "take it out of the text"
            } else {
                "use a chat template that writes it for each image"
            };
            return Err(Invalid::new(
                field,
                format!(
                    "the prompt has {placeholder} {found} time(s), for {count} image(s); {fix}"
                ),
            ));
        }
        let (processor, unused) = mm_processor
            .processor
            .with(&images.settings)
            .map_err(|error| Invalid::new("mm_processor_kwargs", error.message))?;
        let files = open_files(mm_processor, field, images, &options.budget)?;
        let named = || images.urls.iter().map(|(name, _)| name).zip(&files);
        let layouts = named()
            .map(|(name, file)| processor.layout(file, &placeholder).map_err(unusable(name)));
        let layouts = layouts.collect::<Result<Vec<_>, _>>()?;

        let texts = layouts.iter().map(|layout| &*layout.text).chain([""]);
        let short = self.tokenize(
            field,
            &between
                .iter()
                .zip(texts)
                .flat_map(|(&own, image)| [own, image])
                .collect::<String>(),
            options,
        )?;
        let counts: Vec<_> = layouts
            .iter()
            .flat_map(|layout| layout.sizes())
            .map(|size| mm_processor.shape.tokens(size))
            .collect();
        if short
            .iter()
            .filter(|&&token| token == mm_processor.image_token_id)
            .count()
            != counts.len()
        {
            return Err(Invalid::new(
                field,
                format!(
                    "the tokenizer does not keep {placeholder} as one token; use the model's own"
                ),
            ));
        }
        self.check_image_tokens(field, mm_processor, short.len() - counts.len(), &counts)?;

        let mut images = Vec::new();
        for ((name, file), layout) in named().zip(&layouts) {
            images.extend(
                processor
                    .images(file, layout, &options.budget)
                    .map_err(unusable(name))?,
            );
        }
        options
            .budget
            .refund(files.iter().map(ImageFile::file_bytes).sum::<u64>() as usize);
        Ok((
            Prompt::expand(
                &short,
                mm_processor.image_token_id,
                mm_processor.shape,
                images,
            ),
            unused,
        ))
    }

    fn check_image_tokens(
        &self,
        field: &str,
        mm_processor: &MultimodalProcessor,
        text: usize,
        images: &[usize],
    ) -> Result<(), Invalid> {
        let limit = self.max_model_len();
        let all = images.iter().sum::<usize>();
        let most = mm_processor.max_image_tokens;
        if text + all > limit {
            // Clients recognize the first sentence.
            let message = format!(
                "This model's maximum context length is {limit} tokens. However, the prompt has \
                 {} ({all} for its images). Send fewer or smaller images, or lower their size \
                 with mm_processor_kwargs.",
                text + all
            );
            return Err(Invalid::new(field, message));
        }
        match images.iter().find(|&&tokens| tokens > most) {
            None => Ok(()),
            Some(tokens) => Err(Invalid::new(
                "mm_processor_kwargs",
                format!(
                    "an image would take {tokens} tokens, but memory is planned for {most}; lower \
                     min_pixels and max_pixels, or raise them in the server's \
                     --mm-processor-kwargs"
                ),
            )),
        }
    }
}
