//! Multimodal input: makes a prompt from a text with placeholders and its images. All that their
//! headers can show to be invalid is refused before any image is decoded.

use std::time::{Duration, Instant};

use budget::Budget;
use config::Invalid;
use images::{ImageFile, Layout};
use ops::Bytes;
use plan::MultimodalProcessor;
use text::EncodeOptions;

use super::InputProcessor;
use crate::prompt::{Images, Prompt};

/// No further image of a prompt is fetched after this.
const FETCH_TIMEOUT: Duration = Duration::from_secs(45);
/// Both are over all of one prompt's images.
const MAX_FILE_BYTES: u64 = 4 * images::MAX_FILE_BYTES;
const MAX_PIXELS: u64 = 1_000_000_000;

/// An image of which only the header has been decoded.
struct FetchedImage<'a> {
    field: &'a str,
    file: ImageFile,
}

impl InputProcessor {
    pub fn image_placeholder(&self) -> Option<String> {
        let image_token_id = self.mm_processor.as_ref()?.image_token_id;
        let placeholder = self.tokenizer.as_ref()?.name(image_token_id);
        (!placeholder.is_empty()).then_some(placeholder)
    }

    /// Also gives the keys of the images' settings that have no effect.
    pub fn process_prompt(
        &self,
        field: &str,
        text: &str,
        images: &Images,
        options: &EncodeOptions,
    ) -> Result<(Prompt, Vec<String>), Invalid> {
        let Some((first_field, _)) = images.urls.first() else {
            let unused_keys = images.settings.entries().keys().cloned().collect();
            return Ok((self.tokenize(field, text, options)?.into(), unused_keys));
        };
        let (Some(mm_processor), Some(placeholder)) =
            (&self.mm_processor, self.image_placeholder())
        else {
            let message = format!(
                "{first_field} is an image, but this model takes none, or was started without its \
                 vision tower"
            );
            return Err(Invalid::new(first_field, message));
        };
        validate_placeholders(field, text, &placeholder, images.urls.len())?;
        let (processor, unused_keys) = mm_processor
            .processor
            .with(&images.settings)
            .map_err(|error| Invalid::new("mm_processor_kwargs", error.message))?;

        let fetched = fetch_images(mm_processor, field, images, &options.budget)?;
        let mut layouts = Vec::new();
        for image in &fetched {
            let layout = processor.layout(&image.file, &placeholder);
            layouts.push(layout.map_err(unusable(image.field))?);
        }
        let text = replace_placeholders(text, &placeholder, &layouts);
        let tokens = self.tokenize(field, &text, options)?;
        self.validate_image_tokens(field, mm_processor, &placeholder, &tokens, &layouts)?;

        let mut decoded = Vec::new();
        for (image, layout) in fetched.iter().zip(&layouts) {
            let tiles = processor.crops(&image.file, layout, &options.budget);
            decoded.extend(tiles.map_err(unusable(image.field))?);
        }
        let file_bytes: u64 = fetched.iter().map(|image| image.file.file_bytes()).sum();
        options.budget.refund(file_bytes as usize);
        let prompt = Prompt::expand_placeholders(
            &tokens,
            mm_processor.image_token_id,
            mm_processor.shape,
            decoded,
        );
        Ok((prompt, unused_keys))
    }

    /// `tokens` should have one placeholder for each tile of the layouts.
    fn validate_image_tokens(
        &self,
        field: &str,
        mm_processor: &MultimodalProcessor,
        placeholder: &str,
        tokens: &[u32],
        layouts: &[Layout],
    ) -> Result<(), Invalid> {
        let tile_lens: Vec<usize> = layouts
            .iter()
            .flat_map(|layout| layout.sizes())
            .map(|size| mm_processor.shape.tokens(size))
            .collect();
        let num_placeholders = tokens
            .iter()
            .filter(|&&token| token == mm_processor.image_token_id)
            .count();
        if num_placeholders != tile_lens.len() {
            let message = format!(
                "the tokenizer does not keep {placeholder} as one token; use the model's own"
            );
            return Err(Invalid::new(field, message));
        }
        let num_image_tokens: usize = tile_lens.iter().sum();
        let total = tokens.len() - num_placeholders + num_image_tokens;
        if total > self.max_model_len {
            let details = format!(
                "However, the prompt has {total} ({num_image_tokens} for its images). Send fewer \
                 or smaller images, or lower their size with mm_processor_kwargs."
            );
            return Err(self.context_length_error(field, details));
        }
        let max_len = mm_processor.max_image_tokens;
        if let Some(len) = tile_lens.iter().find(|&&len| len > max_len) {
            let message = format!(
                "an image would take {len} tokens, but memory is planned for {max_len}; lower \
                 min_pixels and max_pixels, or raise them in the server's --mm-processor-kwargs"
            );
            return Err(Invalid::new("mm_processor_kwargs", message));
        }
        Ok(())
    }
}

fn validate_placeholders(
    field: &str,
    text: &str,
    placeholder: &str,
    num_images: usize,
) -> Result<(), Invalid> {
    let found = text.matches(placeholder).count();
    if found == num_images {
        return Ok(());
    }
    let fix = if found > num_images {
        "take it out of the text"
    } else {
        "use a chat template that writes it for each image"
    };
    let message =
        format!("the prompt has {placeholder} {found} time(s), for {num_images} image(s); {fix}");
    Err(Invalid::new(field, message))
}

/// Puts each image's layout, which may have several tiles, in place of its placeholder.
fn replace_placeholders(text: &str, placeholder: &str, layouts: &[Layout]) -> String {
    let mut replaced = String::new();
    for (index, segment) in text.split(placeholder).enumerate() {
        replaced += segment;
        if let Some(layout) = layouts.get(index) {
            replaced += &layout.text;
        }
    }
    replaced
}

fn fetch_images<'a>(
    mm_processor: &MultimodalProcessor,
    field: &str,
    images: &'a Images,
    budget: &Budget,
) -> Result<Vec<FetchedImage<'a>>, Invalid> {
    let max_images = mm_processor.limit_per_prompt;
    if images.urls.len() > max_images {
        let message = format!(
            "a prompt may have at most {max_images} image(s), which --limit-mm-per-prompt sets, \
             got {}",
            images.urls.len()
        );
        return Err(Invalid::new(field, message));
    }
    let mut fetched = Vec::new();
    let mut total_bytes = 0;
    let mut total_pixels = 0;
    let started = Instant::now();
    for (field, url) in &images.urls {
        if started.elapsed() > FETCH_TIMEOUT {
            let message = format!(
                "fetching the prompt's images took over {FETCH_TIMEOUT:?}; send them as data URLs"
            );
            return Err(Invalid::new(field, message));
        }
        let file = mm_processor
            .access
            .read(url, budget)
            .and_then(ImageFile::open)
            .map_err(unusable(field))?;
        total_bytes += file.file_bytes();
        total_pixels += file.pixels();
        if total_bytes > MAX_FILE_BYTES || total_pixels > MAX_PIXELS {
            let message = format!(
                "one prompt's images may have at most {} and {MAX_PIXELS} pixels; scale them down",
                Bytes(MAX_FILE_BYTES)
            );
            return Err(Invalid::new(field, message));
        }
        fetched.push(FetchedImage { field, file });
    }
    Ok(fetched)
}

fn unusable(field: &str) -> impl Fn(ops::Error) -> Invalid {
    move |error| {
        Invalid::new(
            field,
            format!("the image in {field} cannot be used: {error}"),
        )
    }
}
