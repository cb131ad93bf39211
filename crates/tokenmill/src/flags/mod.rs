//! vLLM's flags, in all the spellings that it takes.

mod engine;
mod sampling;
pub mod values;

use std::ffi::OsString;

use clap::Parser;
pub use engine::EngineFlags;
pub use sampling::SamplingFlags;

/// Exits on a malformed command line, as `clap` does.
pub fn parse<T: Parser>(words: Vec<OsString>) -> ::engine::Result<T> {
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    Ok(T::parse_from(words.into_iter().enumerate().map(|(at, word)| if at < end { respell(word) } else { word })))
}

fn respell(word: OsString) -> OsString {
    let Some(text) = word.to_str().filter(|text| text.starts_with("--")) else {
        return word;
    };
    let (name, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    format!("{}{value}", name.replace('_', "-")).into()
}
