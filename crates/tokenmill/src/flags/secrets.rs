//! Checks API keys, and keeps them and other secrets out of command-line errors.

use std::ffi::OsStr;

use clap::builder::TypedValueParser;
use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command};

const SECRET_FLAGS: [&str; 3] = ["--api-key", "--hf-token", "--header"];
const REDACTED: &str = "***";

/// Validates a key, and strips the trailing newline that it has if it came from a file.
pub fn api_key(text: &str) -> Result<String, &'static str> {
    let key = text.trim_end_matches(['\r', '\n']);
    let is_blank_list = key.starts_with('[') && key.chars().all(|c| "[]\"', ".contains(c));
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

/// `clap` would quote the rejected value if the parser were a plain function.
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

/// Removes secrets from what a `clap` error quotes. `args` is the normalized command line.
pub fn redact_error(mut error: clap::Error, args: &[String]) -> clap::Error {
    let argument = quoted(&error, ContextKind::InvalidArg);
    let value = quoted(&error, ContextKind::InvalidValue);
    if !value.is_empty() {
        let shown = match secret_flag(&argument) {
            Some(_) => REDACTED.into(),
            None => checkpoint::redact(&value),
        };
        error.insert(ContextKind::InvalidValue, ContextValue::String(shown));
    }
    if error.kind() == ErrorKind::UnknownArgument {
        let shown = match secret_flag(&argument) {
            Some(flag) if argument.len() > flag.len() => format!("{flag} {REDACTED}"),
            None if follows_secret_flag(&argument, args) => REDACTED.into(),
            _ => checkpoint::redact(&argument),
        };
        if shown != argument {
            error.insert(ContextKind::InvalidArg, ContextValue::String(shown));
            let tip = "write a flag and its value as two words or as --flag=value; a value that \
                       begins with `-` needs the second form";
            error.insert(
                ContextKind::Suggested,
                ContextValue::StyledStrs(vec![tip.into()]),
            );
        }
    }
    error
}

/// Empty if the error has no such part.
fn quoted(error: &clap::Error, kind: ContextKind) -> String {
    match error.get(kind) {
        Some(ContextValue::String(text)) => text.clone(),
        _ => String::new(),
    }
}

/// The secret flag that `arg` begins with.
fn secret_flag(arg: &str) -> Option<&'static str> {
    let arg = arg.replace('_', "-");
    SECRET_FLAGS.into_iter().find(|flag| arg.starts_with(flag))
}

/// Whether `quoted` is in the position of a secret flag's value. `clap` may quote only the start of
/// an argument.
fn follows_secret_flag(quoted: &str, args: &[String]) -> bool {
    for (position, flag) in args.iter().enumerate() {
        if secret_flag(flag).is_none() {
            continue;
        }
        for (index, arg) in args[position + 1..].iter().enumerate() {
            let is_first_value = index == 0 && !flag.contains('=');
            if arg.starts_with('-') && !is_first_value {
                break;
            }
            if arg.starts_with(quoted) {
                return true;
            }
        }
    }
    false
}
