//! Flags for the Hugging Face Hub.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use checkpoint::HubSettings;
use clap::Args;
use engine::Options;

use crate::terminal;

#[derive(Args)]
pub struct HubFlags {
    /// A branch, tag or commit on the Hub
    #[arg(long)]
    revision: Option<String>,
    /// The folder for Hub downloads, instead of Hugging Face's default cache
    #[arg(long, value_name = "DIR")]
    download_dir: Option<PathBuf>,
    /// A Hub token, instead of HF_TOKEN or the saved token
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    hf_token: Option<Option<String>>,
}

impl HubFlags {
    pub fn options(self, model: String) -> Options {
        if self.revision.is_some() && Path::new(&model).is_dir() {
            tracing::info!("notice: --revision has no effect: the model is a folder");
        }
        let mut options = Options::new(model);
        if let Some(revision) = self.revision {
            options.hub.revision = revision;
        }
        if let Some(folder) = self.download_dir {
            options.hub.cache = folder;
        }
        options.hub.token = match self.hf_token {
            Some(Some(token)) => HubSettings::clean_token(&token).or(options.hub.token),
            // Without a value, the flag uses the saved token even if HF_HUB_DISABLE_IMPLICIT_TOKEN
            // is set.
            Some(None) => HubSettings::implicit_token(),
            None => options.hub.token,
        };
        options.hub.progress = Some(Arc::new(terminal::show_download));
        options
    }
}
