//! Accepts or refuses the flags and variables in [`super::vllm`]'s tables.

use std::ffi::OsStr;

use clap::{Arg, ArgAction, ArgMatches};
use engine::Error;

use super::vllm::{
    self, Arity, IGNORED_FLAGS, REFUSED_FLAGS, REFUSED_VARIABLES, SUPPORTED_VARIABLES, VllmFlag,
};

/// Hidden `clap` arguments for all ignored and refused flags.
pub fn arguments() -> Vec<Arg> {
    let hidden = |name: &str| {
        Arg::new(name.to_owned())
            .long(name.to_owned())
            .hide(true)
            .action(ArgAction::Append)
    };
    let switch = |name: &str| hidden(name).num_args(0).default_missing_value("true");
    let mut arguments = Vec::new();
    for flag in vllm::flags() {
        arguments.push(match flag.arity {
            Arity::Switch => switch(flag.name),
            Arity::SwitchOrValue => hidden(flag.name).num_args(0..=1),
            Arity::Value => hidden(flag.name).allow_negative_numbers(true),
            Arity::List => hidden(flag.name).num_args(0..),
        });
        if let Some(negated) = flag.negated_name() {
            arguments.push(switch(&negated));
        }
    }
    arguments
}

/// Logs a notice for each flag and variable that has no effect, and fails with all that are
/// refused.
pub fn check(matches: &ArgMatches) -> Result<(), Error> {
    for group in IGNORED_FLAGS {
        for flag in group.flags {
            if let Some(negated) = given_negation(flag, matches) {
                tracing::info!("notice: --{negated} has no effect: {}", group.reason);
            } else if given_values(flag, matches).is_some() {
                tracing::info!("notice: --{} has no effect: {}", flag.name, group.reason);
            }
        }
    }
    let mut refusals = Vec::new();
    for group in REFUSED_FLAGS {
        for flag in group.flags {
            if let Err(refusal) = check_refused_flag(flag, group.reason, matches) {
                refusals.push(refusal);
            }
        }
    }
    for (name, value) in std::env::vars_os() {
        if let Some(name) = name.to_str()
            && let Err(refusal) = check_variable(name, &value)
        {
            refusals.push(refusal);
        }
    }
    if refusals.is_empty() {
        Ok(())
    } else {
        Err(Error::new("unsupported-flag", refusals.join("\nerror: ")))
    }
}

fn given_negation(flag: &VllmFlag, matches: &ArgMatches) -> Option<String> {
    flag.negated_name()
        .filter(|negated| matches.try_contains_id(negated).unwrap_or(false))
}

fn given_values<'a>(flag: &VllmFlag, matches: &'a ArgMatches) -> Option<Vec<&'a str>> {
    let values = matches.try_get_many::<String>(flag.name).ok()??;
    Some(values.map(String::as_str).collect())
}

fn check_refused_flag(flag: &VllmFlag, reason: &str, matches: &ArgMatches) -> Result<(), String> {
    if let Some(negated) = given_negation(flag, matches) {
        tracing::info!("notice: --{negated} has no effect: that is already off");
        return Ok(());
    }
    let Some(values) = given_values(flag, matches) else {
        return Ok(());
    };
    if let Some(condition) = flag.condition
        && values.iter().all(|value| (condition.holds)(value, matches))
    {
        tracing::info!(
            "notice: --{} has no effect: {}",
            flag.name,
            condition.reason
        );
        return Ok(());
    }
    let accepted = flag.accepted_values;
    if accepted.is_empty() || values.iter().any(|value| !accepted.contains(value)) {
        return Err(format!("--{} is not supported: {reason}", flag.name));
    }
    tracing::info!(
        "notice: --{} has no effect: that value is the default",
        flag.name
    );
    Ok(())
}

fn check_variable(name: &str, value: &OsStr) -> Result<(), String> {
    let is_supported = SUPPORTED_VARIABLES
        .iter()
        .any(|variable| variable.name == name);
    if is_supported || !name.starts_with("VLLM_") {
        return Ok(());
    }
    let value = value.to_string_lossy().to_lowercase();
    let is_off = matches!(value.as_str(), "" | "0" | "false");
    let refused = REFUSED_VARIABLES
        .iter()
        .find(|group| group.names.contains(&name));
    if !is_off && let Some(group) = refused {
        return Err(format!("{name} is not supported: {}", group.reason));
    }
    tracing::info!(
        "notice: {name} has no effect: it tunes a part of vLLM that has no counterpart here"
    );
    Ok(())
}
