use clap::Args;
use engine::{Images, Options};
use images::MediaAccess;
use serde_json::{Value, json};

/// Images that the user gives on the command line.
#[derive(Args)]
pub struct Attachments {
    /// An image file or URL to go with the first message. May be repeated
    #[arg(long = "image", value_name = "FILE")]
    images: Vec<String>,
}

impl Attachments {
    /// Lets the engine read them, unless the flags say what it may read. A missing file is found
    /// before the model loads.
    pub fn admit(self, options: &mut Options) -> Result<Images, String> {
        if let Some(missing) = self
            .images
            .iter()
            .find(|&image| !image.contains(':') && !std::path::Path::new(image).exists())
        {
            return Err(format!("--image {missing} does not exist"));
        }
        options.images.access.get_or_insert(MediaAccess::Any);
        let urls = self
            .images
            .into_iter()
            .map(|url| (format!("--image {:.60}", checkpoint::redact(&url)), url))
            .collect();
        Ok(Images {
            urls,
            ..Images::default()
        })
    }
}

/// A user's message, after `images` images.
pub fn user_message(images: usize, text: &str) -> Value {
    let parts = (0..images)
        .map(|_| json!({"type": "image"}))
        .chain([json!({"type": "text", "text": text})]);
    json!({"role": "user", "content": if images > 0 { parts.collect() } else { json!(text) }})
}
