//! The Hugging Face Hub, and the cache that its other clients share.

mod cached;
mod client;
mod dataset;
mod download;
mod repo;
mod retry;
mod settings;
mod snapshot;

use std::path::{Component, Path};
use std::sync::Arc;
use std::time::Duration;

use ops::{Result, bail, error};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::cached::Cached;
use self::client::HubClient;
pub use self::dataset::dataset_files;
pub use self::repo::Repo;
use self::retry::with_retries;
pub use self::settings::{HubSettings, Progress, expand_home};
use self::snapshot::Snapshot;
pub use self::snapshot::has_all_shards;

pub fn is_repo_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-_.".contains(character))
    };
    name.split('/').count() <= 2 && name.split('/').all(is_part)
}

/// Whether a path stays inside the folder that it is joined to.
pub fn is_relative(name: &str) -> bool {
    !name.is_empty()
        && Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
}

fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Percent-encodes one segment of a URL's path.
fn encode_segment(text: &str) -> String {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(text, RESERVED).to_string()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepoType {
    Model,
    Dataset,
}

impl RepoType {
    fn plural(self) -> &'static str {
        if self == Self::Model {
            "models"
        } else {
            "datasets"
        }
    }
}

pub enum Resolved {
    Cached(Cached),
    Online(Arc<Repo>),
}

/// Lists the revision's files on the Hub, and falls back on the cache if that fails. If the cached
/// copy is sufficient, there is one attempt with a short timeout.
pub fn find(
    repo_type: RepoType,
    name: &str,
    settings: &HubSettings,
    is_sufficient: impl Fn(&Cached) -> bool,
) -> Result<Resolved> {
    let revision = &settings.revision;
    if !is_relative(revision) {
        bail!(
            "bad-flag",
            "--revision {revision:?} is not a branch, tag or commit"
        );
    }
    let root = settings.cache.join(format!(
        "{}--{}",
        repo_type.plural(),
        name.replace('/', "--")
    ));
    let offline = error!("hub-offline", "HF_HUB_OFFLINE is set; unset it to download");
    let cached = Snapshot::of_revision(&root, revision)
        .map(|snapshot| Cached::new(snapshot, offline.clone()));
    if settings.offline {
        let cache = settings.cache.display();
        return cached.map(Resolved::Cached).ok_or_else(|| {
            error!(
                "hub-offline",
                "{name} ({revision}) is not a folder here or in {cache}, and {offline}"
            )
        });
    }
    let client = HubClient::new(name, settings)?;
    let list = |timeout| repo::list(&client, repo_type, name, revision, timeout);
    let listed = match cached.as_ref().filter(|cached| is_sufficient(cached)) {
        Some(cached) => {
            let timeout = Duration::from_secs(if cached.has_listing { 3 } else { 10 });
            list(timeout).map_err(|failure| failure.error)
        }
        None => with_retries(|| list(Duration::from_secs(60))),
    };
    match (listed, cached) {
        (Ok(listing), _) => Ok(Resolved::Online(Arc::new(Repo::new(
            client, repo_type, name, root, listing, settings,
        )))),
        // An incomplete copy may be enough, as it is for a tokenizer. Reading a missing file is an
        // error.
        (Err(cause), Some(cached)) => {
            tracing::warn!("using the cached copy of {name}: {cause}");
            Ok(Resolved::Cached(Cached { cause, ..cached }))
        }
        (Err(error), None) => Err(error),
    }
}
