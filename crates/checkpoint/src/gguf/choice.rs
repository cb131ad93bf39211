//! Which of a folder's GGUF files is meant, and what its parts are called.

use std::collections::BTreeSet;

use ops::{Result, bail};

/// `NAME-00002-of-00003.gguf` gives `NAME` and 3.
fn split(file: &str) -> Option<(&str, usize)> {
    let number = |text: &str| {
        text.parse()
            .ok()
            .filter(|&number| text.len() == 5 && (1..=1024).contains(&number))
    };
    let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index).and(Some(stem).zip(number(count)))
}

fn stem(file: &str) -> &str {
    split(file).map_or(file.trim_end_matches(".gguf"), |(stem, _)| stem)
}

/// The parts of the model that `tag` names, as a whole file name or as the end of one. Without it
/// there must be only one.
pub fn choose(folder: &str, files: &BTreeSet<String>, tag: Option<&str>) -> Result<Vec<String>> {
    let models = || {
        files
            .iter()
            .filter(|file| file.ends_with(".gguf") && !file.contains("mmproj"))
    };
    let is_meant = |file: &&String| {
        let stem = stem(file).to_lowercase();
        let tag = tag.unwrap_or_default().to_lowercase();
        tag.is_empty()
            || stem
                .strip_suffix(&tag)
                .is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
    };
    let meant: Vec<_> = models()
        .find(|file| Some(file.as_str()) == tag)
        .map_or_else(|| models().filter(is_meant).collect(), |file| vec![file]);
    let Some(first) = meant
        .first()
        .filter(|first| meant.iter().all(|file| stem(file) == stem(first)))
    else {
        let stems = Vec::from_iter(BTreeSet::from_iter(models().map(|file| stem(file))));
        match (stems.first(), tag) {
            (None, _) => bail!(
                "missing-file",
                "{folder} has no GGUF model; leave out the colon and what follows it"
            ),
            (Some(example), tag) => bail!(
                "which-file",
                "{folder} has {} GGUF model{}: {}. Name one by its end, as in {folder}:{}",
                if meant.is_empty() {
                    "no"
                } else {
                    "more than one"
                },
                tag.map_or(String::new(), |tag| format!(" that ends in {tag:?}")),
                stems.join(", "),
                example.rsplit(['-', '.']).next().unwrap_or(example)
            ),
        }
    };
    let parts = split(first).map_or(vec![(*first).clone()], |(stem, count)| {
        (1..=count)
            .map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf"))
            .collect()
    });
    match parts.iter().find(|part| !files.contains(*part)) {
        Some(part) => bail!("missing-shard", "{folder} lacks {part}; download it again"),
        None => Ok(parts),
    }
}
