//! Downloads data sets from the Hub.

use std::path::PathBuf;

use ops::{Result, bail};

use super::snapshot::has_all_shards;
use super::{Cached, HubSettings, RepoType, Resolved, find};

/// Downloads the Parquet files of one split of one of a data set's configurations, and gives their
/// paths in order.
pub fn dataset_files(
    name: &str,
    configuration: &str,
    split: &str,
    settings: &HubSettings,
) -> Result<Vec<PathBuf>> {
    let folder = format!("{configuration}/");
    let is_wanted = |file: &&String| {
        file.strip_prefix(&folder)
            .is_some_and(|file| file.contains(split) && file.ends_with(".parquet"))
    };
    let is_sufficient = |cached: &Cached| {
        let mut downloaded = cached.files.iter().filter(is_wanted).peekable();
        downloaded.peek().is_some()
            && downloaded.all(|file| has_all_shards(&cached.files, file))
            && !cached.unfetched.iter().any(|file| is_wanted(&file))
    };
    let settings = HubSettings {
        revision: "main".into(),
        ..settings.clone()
    };
    match find(RepoType::Dataset, name, &settings, is_sufficient)? {
        Resolved::Cached(cached) if is_sufficient(&cached) => Ok(cached
            .files
            .iter()
            .filter(is_wanted)
            .map(|file| cached.snapshot.path().join(file))
            .collect()),
        Resolved::Cached(cached) => Err(cached.missing_file(
            name,
            &format!("files of the {split} split of {configuration}"),
        )),
        Resolved::Online(repo) => {
            let paths: Vec<_> = repo
                .files
                .iter()
                .filter(is_wanted)
                .map(|file| repo.download(file))
                .collect::<Result<_>>()?;
            if paths.is_empty() {
                bail!(
                    "missing-file",
                    "{name} has no Parquet file for the {split} split of {configuration}"
                );
            }
            repo.remember_revision();
            Ok(paths)
        }
    }
}
