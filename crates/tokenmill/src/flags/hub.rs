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
    /// The Hub cache, in place of the standard one
    #[arg(long, value_name = "DIR")]
    download_dir: Option<PathBuf>,
    /// A Hub token, in place of HF_TOKEN or the saved one
    #[arg(long, value_name = "TOKEN", num_args = 0..=1)]
    hf_token: Option<Option<String>>,
}

impl HubFlags {
    pub fn options(self, model: String) -> Options {
        if self.revision.is_some() && Path::new(&model).is_dir() {
            tracing::info!("notice: --revision has no effect: the model is a folder");
        }
        let mut options = Options::new(model);
        options.hub.revision = self.revision.unwrap_or(options.hub.revision);
        options.hub.cache = self.download_dir.unwrap_or(options.hub.cache);
        options.hub.token = match self.hf_token {
            Some(Some(token)) => HubSettings::clean_token(&token).or(options.hub.token),
            // The bare flag asks for the token that HF_HUB_DISABLE_IMPLICIT_TOKEN holds back.
            Some(None) => HubSettings::implicit_token(),
            None => options.hub.token,
        };
        options.hub.progress = Some(Arc::new(terminal::show_download));
        options
    }
}
