//! Selects one GGUF model in a folder, and lists its shards.

use std::collections::BTreeSet;

use ops::{Error, Result, bail, error};

/// `NAME-00002-of-00003.gguf` gives `NAME` and 3.
fn parse_shard_name(file: &str) -> Option<(&str, usize)> {
    let number = |text: &str| {
        text.parse()
            .ok()
            .filter(|&number| text.len() == 5 && (1..=1024).contains(&number))
    };
    let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, index) = rest.rsplit_once('-')?;
    number(index)?;
    Some((stem, number(count)?))
}

fn stem(file: &str) -> &str {
    parse_shard_name(file).map_or(file.trim_end_matches(".gguf"), |(stem, _)| stem)
}

/// The converter writes a vision encoder, and the layers for multi-token prediction, to files of
/// their own, which end in a type as the model's does.
fn is_model(path: &str) -> bool {
    let file = path.rsplit('/').next().unwrap_or(path);
    file.ends_with(".gguf") && !path.contains("mmproj") && !file.starts_with("mtp-")
}

/// The shards of the model whose file name is `tag` or ends in it. Without a tag, the folder must
/// have only one model.
pub fn choose(folder: &str, files: &BTreeSet<String>, tag: Option<&str>) -> Result<Vec<String>> {
    let models: Vec<&str> = files
        .iter()
        .map(String::as_str)
        .filter(|file| is_model(file))
        .collect();
    let matching: Vec<&str> = match tag {
        None => models.clone(),
        Some(name) if models.contains(&name) => vec![name],
        Some(tag) => models
            .iter()
            .copied()
            .filter(|file| has_tag(file, tag))
            .collect(),
    };
    let Some(&first) = matching.first() else {
        return Err(no_single_match(folder, &models, tag, "no"));
    };
    if matching.iter().any(|file| stem(file) != stem(first)) {
        return Err(no_single_match(folder, &models, tag, "more than one"));
    }
    let shards = match parse_shard_name(first) {
        Some((stem, count)) => (1..=count)
            .map(|index| format!("{stem}-{index:05}-of-{count:05}.gguf"))
            .collect(),
        None => vec![first.to_owned()],
    };
    if let Some(shard) = shards.iter().find(|shard| !files.contains(*shard)) {
        bail!("missing-shard", "{folder} lacks {shard}; download it again");
    }
    Ok(shards)
}

fn has_tag(file: &str, tag: &str) -> bool {
    let stem = stem(file).to_lowercase();
    let prefix = stem.strip_suffix(&tag.to_lowercase());
    tag.is_empty()
        || prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with(['-', '.', '_', '/']))
}

fn no_single_match(folder: &str, models: &[&str], tag: Option<&str>, how_many: &str) -> Error {
    let stems: BTreeSet<&str> = models.iter().map(|file| stem(file)).collect();
    let Some(&example) = stems.first() else {
        return error!(
            "missing-file",
            "{folder} has no GGUF model; leave out the colon and what follows it"
        );
    };
    error!(
        "which-file",
        "{folder} has {how_many} GGUF model{}: {}. Name one by its end, as in {folder}:{}",
        tag.map_or(String::new(), |tag| format!(" that ends in {tag:?}")),
        Vec::from_iter(stems).join(", "),
        example.rsplit(['-', '.']).next().unwrap_or(example)
    )
}
