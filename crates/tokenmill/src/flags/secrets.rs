//! Checks API keys, and keeps them and other secrets out of the errors of a command line.

use std::ffi::OsStr;

use clap::builder::TypedValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command};

const SECRET_FLAGS: [&str; 3] = ["--api-key", "--hf-token", "--header"];
const HIDDEN: &str = "***";

/// A key without the newline that a file ends with, or what is wrong with it.
pub fn api_key(text: &str) -> Result<String, &'static str> {
    let key = text.trim_end_matches(['\r', '\n']);
    let is_blank_list = key.starts_with('[') && key.chars().all(|mark| "[]\"', ".contains(mark));
    if key.trim().is_empty() || is_blank_list {
        return Err("is blank; give a key, or leave it out for a server that needs none");
    }
    if key.trim() != key || key.contains(char::is_control) {
        return Err(
            "has a control character, or a space at one end, which no client can send; take that \
             out",
        );
    }
    Ok(key.into())
}

/// Unlike a plain function as a parser, it does not repeat the value that it refuses.
#[derive(Clone)]
pub struct ApiKeyParser;

impl TypedValueParser for ApiKeyParser {
    type Value = String;

    fn parse_ref(
        &self,
        _: &Command,
        _: Option<&Arg>,
        value: &OsStr,
    ) -> Result<String, clap::Error> {
        value
            .to_str()
            .ok_or("is not UTF-8")
            .and_then(api_key)
            .map_err(|cause| {
                clap::Error::raw(
                    ErrorKind::InvalidValue,
                    format!("the key in --api-key or VLLM_API_KEY {cause}\n"),
                )
            })
    }
}

/// Takes the secrets out of what `clap` quotes. `words` are the command line, with flags under
/// their full names.
pub fn hide(mut error: clap::Error, words: &[String]) -> clap::Error {
    let quoted = |error: &clap::Error, kind| match error.get(kind) {
        Some(ContextValue::String(text)) => Some(text.clone()),
        _ => None,
    };
    let argument = quoted(&error, ContextKind::InvalidArg).unwrap_or_default();
    if let Some(value) = quoted(&error, ContextKind::InvalidValue).filter(|value| !value.is_empty())
    {
        let shown = if secret_flag(&argument).is_some() {
            HIDDEN.into()
        } else {
            checkpoint::redact(&value)
        };
        error.insert(ContextKind::InvalidValue, ContextValue::String(shown));
    }
    if error.kind() == ErrorKind::UnknownArgument {
        let shown = match secret_flag(&argument) {
            Some(flag) if argument.len() > flag.len() => format!("{flag} {HIDDEN}"),
            None if follows_secret_flag(&argument, words) => HIDDEN.into(),
            _ => checkpoint::redact(&argument),
        };
        if shown != argument {
            error.insert(ContextKind::InvalidArg, ContextValue::String(shown));
            let tip = "a flag and its value are two words, or one with `=` between them, as a \
                       value that begins with `-` needs";
            error.insert(
                ContextKind::Suggested,
                ContextValue::StyledStrs(vec![tip.into()]),
            );
        }
    }
    error
}

/// The secret flag that a word begins with.
fn secret_flag(word: &str) -> Option<&'static str> {
    let word = word.replace('_', "-");
    SECRET_FLAGS.into_iter().find(|flag| word.starts_with(flag))
}

/// Whether this stands where a secret flag's value would. `clap` may quote only a word's start.
fn follows_secret_flag(argument: &str, words: &[String]) -> bool {
    words
        .iter()
        .enumerate()
        .filter(|(_, word)| secret_flag(word).is_some())
        .any(|(at, flag)| {
            let is_value = |&(index, word): &(usize, &String)| {
                !word.starts_with('-') || (index == 0 && !flag.contains('='))
            };
            words[at + 1..]
                .iter()
                .enumerate()
                .take_while(is_value)
                .any(|(_, word)| word.starts_with(argument))
        })
}
