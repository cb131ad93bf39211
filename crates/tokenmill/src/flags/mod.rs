//! Command-line parsing: vLLM's flags, in all the spellings that vLLM accepts.

mod attachments;
mod compat;
mod config_file;
mod docs_page;
mod engine;
mod frontend;
mod hub;
mod lab;
mod lora;
mod memory;
mod multimodal;
mod network;
mod normalize;
mod pooling;
mod sampling;
mod secrets;
pub mod values;
mod vllm;

use std::ffi::OsString;

pub use attachments::{Attachments, user_message};
use clap::{ArgMatches, Command, FromArgMatches};
pub use docs_page::docs_page;
pub use engine::EngineFlags;
pub use frontend::FrontendFlags;
pub use lab::{SourceFlags, TaskFlags, TuningFlags};
pub use memory::{kv_cache_dtype, weight_cache};
pub use network::NetworkFlags;
pub use sampling::SamplingFlags;

/// Parses a command line that starts with the program's name. A malformed one, and `--help`, give
/// a `clap::Error`.
pub fn parse<T: FromArgMatches>(
    command: Command,
    args: impl Iterator<Item = OsString>,
) -> Result<T, Box<dyn std::error::Error>> {
    let mut args = to_utf8(args)?;
    let mut root = with_vllm_flags(command);

    let mut subcommand = &root;
    let mut depth = 1;
    while let Some(inner) = args
        .get(depth)
        .and_then(|arg| subcommand.find_subcommand(arg))
    {
        subcommand = inner;
        depth += 1;
    }
    let has_engine_flags = has_engine_flags(subcommand);
    let subcommand_args = args.split_off(depth.min(args.len()));
    args.extend(normalize::normalize(subcommand, &subcommand_args)?);

    let matches = root
        .try_get_matches_from_mut(&args)
        .map_err(|error| secrets::redact_error(error, &args))?;
    let subcommand_matches = innermost(&matches);
    // Set first, so that the notices about flags are JSON too.
    if let Ok(Some(format)) = subcommand_matches.try_get_one::<String>("log_format")
        && format == "json"
    {
        crate::log::use_json();
    }
    if has_engine_flags {
        compat::check(subcommand_matches)?;
    }
    Ok(T::from_arg_matches(&matches)?)
}

/// The message of an error from [`parse`], without the usage text that follows it.
pub fn error_message(error: &dyn std::error::Error) -> String {
    let text = error.to_string();
    let mut paragraphs = text.trim_start_matches("error: ").split("\n\n");
    paragraphs.next().unwrap_or_default().to_owned()
}

fn to_utf8(args: impl Iterator<Item = OsString>) -> Result<Vec<String>, String> {
    args.enumerate()
        .map(|(index, arg)| {
            arg.into_string()
                .map_err(|_| format!("word {index} of the command line is not UTF-8"))
        })
        .collect()
}

fn innermost(matches: &ArgMatches) -> &ArgMatches {
    match matches.subcommand() {
        Some((_, inner)) => innermost(inner),
        None => matches,
    }
}

fn has_engine_flags(command: &Command) -> bool {
    command
        .get_arguments()
        .any(|argument| argument.get_id() == "model_tag")
}

pub fn with_vllm_flags(command: Command) -> Command {
    let command = command.mut_subcommands(with_vllm_flags);
    if has_engine_flags(&command) {
        command.args(compat::arguments())
    } else {
        command
    }
}
