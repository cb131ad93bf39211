use std::path::PathBuf;

use ops::{Result, bail};

use super::{Found, HubSettings, Kind, find};

/// Downloads the Parquet files of one split of one of a data set's configurations, and gives their paths in order.
pub fn dataset_files(name: &str, configuration: &str, split: &str, settings: &HubSettings) -> Result<Vec<PathBuf>> {
    let is_wanted = |file: &str| file.contains(split) && file.ends_with(".parquet");
    let mut paths = Vec::new();
    match find(Kind::Dataset, name, &HubSettings { revision: "main".into(), ..settings.clone() })? {
        Found::Cached(snapshot) => {
            let entries = snapshot.join(configuration).read_dir().into_iter().flatten().flatten();
            paths.extend(
                entries.filter(|entry| is_wanted(&entry.file_name().to_string_lossy())).map(|entry| entry.path()),
            );
        }
        Found::Online(repo, files) => {
            for file in
                files.iter().filter(|file| file.strip_prefix(&format!("{configuration}/")).is_some_and(is_wanted))
            {
                paths.push(repo.download(file)?);
            }
            repo.remember_revision();
        }
    }
    if paths.is_empty() {
        bail!("missing-file", "{name} has no Parquet file for the {split} split of {configuration}");
    }
    paths.sort();
    Ok(paths)
}
