//! vLLM's flags, in all the spellings that it takes.

mod adapters;
mod attachments;
mod compat;
mod config_file;
mod engine;
mod hub;
mod images;
mod lab;
mod memory;
mod network;
mod pooling;
mod replies;
mod sampling;
mod secrets;
mod spelling;
pub mod values;
mod vllm;

pub use attachments::{Attachments, user_message};
use clap::{Command, FromArgMatches};
pub use compat::document;
pub use engine::EngineFlags;
pub use lab::{SourceFlags, TaskFlags, TuningFlags};
pub use memory::weight_cache;
pub use network::NetworkFlags;
pub use replies::ReplyFlags;
pub use sampling::SamplingFlags;

/// A malformed command line, and a call for help, give a `clap::Error`.
pub fn parse<T: FromArgMatches>(
    command: Command,
    words: impl Iterator<Item = std::ffi::OsString>,
) -> Result<T, Box<dyn std::error::Error>> {
    let words = words.enumerate().map(|(at, word)| {
        word.into_string()
            .map_err(|_| format!("word {at} of the command line is not UTF-8"))
    });
    let mut words = words.collect::<Result<Vec<_>, _>>()?;
    let mut root = with_vllm_flags(command);
    let mut command = &root;
    let mut depth = 1;
    while let Some(inner) = words
        .get(depth)
        .and_then(|word| command.find_subcommand(word))
    {
        command = inner;
        depth = depth + 1;
    }
    let runs_a_model = runs_a_model(command);
    let rest = words.split_off(depth.min(words.len()));
    words.extend(spelling::normalize(command, &rest)?);
    let matches = root
        .try_get_matches_from_mut(&words)
        .map_err(|error| secrets::hide(error, &words))?;
    let own = std::iter::successors(Some(&matches), |outer| Some(outer.subcommand()?.1))
        .last()
        .unwrap_or(&matches);
    if own
        .try_get_one::<String>("log_format")
        .is_ok_and(|format| format.is_some_and(|format| format == "json"))
    {
        crate::log::use_json();
    }
    if runs_a_model {
        compat::judge(own)?;
    }
    Ok(T::from_arg_matches(&matches)?)
}

/// What `parse` found wrong, without the usage that follows it.
pub fn cause(error: &dyn std::error::Error) -> String {
    error
        .to_string()
        .trim_start_matches("error: ")
        .split("\n\n")
        .next()
        .unwrap_or_default()
        .to_owned()
}

fn runs_a_model(command: &Command) -> bool {
    command
        .get_arguments()
        .any(|argument| argument.get_id() == "model_tag")
}

fn with_vllm_flags(command: Command) -> Command {
    let command = command.mut_subcommands(with_vllm_flags);
    if runs_a_model(&command) {
        command.args(compat::flags().flat_map(|flag| flag.arguments()))
    } else {
        command
    }
}

/// Whether one of vLLM's switches is on in the environment.
fn is_set(variable: &str) -> bool {
    std::env::var(variable)
        .is_ok_and(|value| matches!(value.trim().to_lowercase().as_str(), "1" | "true"))
}
