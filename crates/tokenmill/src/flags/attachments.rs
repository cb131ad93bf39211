//! `--image`: images for `chat` and `complete`.

use std::path::Path;

use clap::Args;
use engine::{Images, Options};
use images::MediaAccess;
use serde_json::{Value, json};

#[derive(Args)]
pub struct Attachments {
    /// An image file or URL to attach to the first message. May be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<String>,
}

impl Attachments {
    /// Lets the engine read any file or URL, unless a flag restricts that. A missing file is
    /// reported here, before the model loads.
    pub fn prepare(self, options: &mut Options) -> Result<Images, String> {
        let mut urls = Vec::new();
        for url in self.images {
            let is_path = !url.contains(':');
            if is_path && !Path::new(&url).exists() {
                return Err(format!("--image {url} does not exist"));
            }
            let label = format!("--image {:.60}", checkpoint::redact(&url));
            urls.push((label, url));
        }
        options.images.access.get_or_insert(MediaAccess::Any);
        Ok(Images {
            urls,
            ..Images::default()
        })
    }
}

/// A user message with `num_images` image parts before its text.
pub fn user_message(num_images: usize, text: &str) -> Value {
    if num_images == 0 {
        return json!({"role": "user", "content": text});
    }
    let mut parts = vec![json!({"type": "image"}); num_images];
    parts.push(json!({"type": "text", "text": text}));
    json!({"role": "user", "content": parts})
}
