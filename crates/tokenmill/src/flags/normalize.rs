//! Rewrites the spellings that vLLM's `FlexibleArgumentParser` accepts into the one that `clap`
//! knows.

use clap::{Arg, Command};
use serde_json::{Map, Value};

use super::config_file::read_config;
use super::vllm;

/// The short spellings of supported flags that have several letters.
const SHORT_FLAGS: [(&str, &str); 5] = [
    ("-tp", "tensor-parallel-size"),
    ("-pp", "pipeline-parallel-size"),
    ("-dp", "data-parallel-size"),
    ("-ep", "enable-expert-parallel"),
    ("-sc", "speculative-config"),
];
/// Past this depth, the rest of a dotted path is one key.
const MAX_KEY_DEPTH: usize = 32;
const MAX_CANDIDATES_SHOWN: usize = 6;

/// An argument of the form `--name[.key_path][=value]`.
struct LongFlag<'a> {
    name: &'a str,
    key_path: Option<&'a str>,
    value: Option<&'a str>,
}

impl<'a> LongFlag<'a> {
    fn parse(arg: &'a str) -> Option<Self> {
        let (flag, value) = split_optional(arg.strip_prefix("--")?, '=');
        if flag.contains(' ') {
            return None;
        }
        let (name, key_path) = split_optional(flag, '.');
        Some(Self {
            name,
            key_path,
            value,
        })
    }
}

fn split_optional(text: &str, separator: char) -> (&str, Option<&str>) {
    match text.split_once(separator) {
        Some((before, after)) => (before, Some(after)),
        None => (text, None),
    }
}

/// Expands short flags, underscores, prefixes, dotted keys and `--config`. `args` are those after
/// the subcommand.
pub fn normalize(command: &Command, args: &[String]) -> Result<Vec<String>, String> {
    let end_of_flags = args
        .iter()
        .position(|arg| arg == "--")
        .unwrap_or(args.len());
    let (args, trailing) = args.split_at(end_of_flags);
    let mut file_args: Vec<String> = Vec::new();
    let mut cli_args: Vec<String> = Vec::new();
    let mut json_flags = Map::new();

    let mut args = args.iter().map(|arg| expand_short_flag(arg));
    while let Some(arg) = args.next() {
        let Some(flag) = LongFlag::parse(&arg) else {
            cli_args.push(arg);
            continue;
        };
        let name = full_name(command, &flag.name.replace('_', "-"))?;
        if let Some(switch) = cancelled_switch(command, &name) {
            cli_args.retain(|arg| *arg != switch);
            file_args.retain(|arg| *arg != switch);
        } else if name == "help" {
            cli_args.push("--help".into());
        } else if name == "config" || flag.key_path.is_some() {
            let value = flag.value.map(String::from).or_else(|| args.next());
            let value = value.ok_or(format!("--{name} needs a value"))?;
            match flag.key_path {
                Some(path) => {
                    set_nested(json_flags.entry(name).or_insert(Value::Null), path, value)
                }
                None => file_args.extend(read_config(command, &value)?),
            }
        } else if let Some(value) = flag.value {
            cli_args.push(format!("--{name}={value}"));
        } else {
            cli_args.push(format!("--{name}"));
        }
    }
    for (name, value) in json_flags {
        cli_args.push(format!("--{name}={value}"));
    }

    let mut merged = merge(file_args, cli_args);
    merged.extend_from_slice(trailing);
    Ok(merged)
}

/// The command line overrides the config file, also for flags that accumulate values.
fn merge(file_args: Vec<String>, cli_args: Vec<String>) -> Vec<String> {
    let mut merged = Vec::new();
    for arg in file_args {
        let (name, _) = split_optional(&arg, '=');
        if cli_args
            .iter()
            .any(|given| split_optional(given, '=').0 == name)
        {
            continue;
        }
        // Under a flag of its own, the file's model can yield to a positional one.
        match arg.strip_prefix("--model=") {
            Some(model) => merged.push(format!("--configured-model={model}")),
            None => merged.push(arg),
        }
    }
    merged.extend(cli_args);
    merged
}

/// For `no-x`, where the switch `x` has no negative flag, the argument `--x` that it cancels.
fn cancelled_switch(command: &Command, name: &str) -> Option<String> {
    let positive = name.strip_prefix("no-")?;
    let is_switch = !find_argument(command, positive)?
        .get_action()
        .takes_values();
    let has_negative = find_argument(command, name).is_some();
    (is_switch && !has_negative).then(|| format!("--{positive}"))
}

pub fn find_argument<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command
        .get_arguments()
        .find(|argument| argument.get_long() == Some(name))
}

fn set_nested(root: &mut Value, key_path: &str, value: String) {
    let mut target = root;
    for key in key_path.splitn(MAX_KEY_DEPTH, '.') {
        // Indexing turns null into an object.
        if !target.is_object() {
            *target = Value::Null;
        }
        target = &mut target[key];
    }
    *target = serde_json::from_str(&value).unwrap_or(Value::String(value));
}

/// vLLM's short flags have several letters, which `clap` would read as several flags.
fn expand_short_flag(arg: &str) -> String {
    if let Some(level) = arg.strip_prefix("-O")
        && level.parse::<u8>().is_ok()
    {
        return format!("--optimization-level={level}");
    }
    let (given, rest) = arg.split_at(arg.find(['=', '.']).unwrap_or(arg.len()));
    let unsupported = vllm::flags().filter_map(|flag| Some((flag.short?, flag.name)));
    for (short, name) in SHORT_FLAGS.into_iter().chain(unsupported) {
        if short == given {
            return format!("--{name}{rest}");
        }
    }
    arg.into()
}

/// Resolves a name, an alias or a prefix. Among prefixes, supported flags come before hidden ones.
/// An unknown name is returned as it is.
pub fn full_name(command: &Command, given: &str) -> Result<String, String> {
    let exact = command
        .get_arguments()
        .filter(|argument| spellings(argument).any(|spelling| spelling == given))
        .find_map(Arg::get_long);
    if let Some(name) = exact {
        return Ok(name.into());
    }
    for is_hidden in [false, true] {
        let mut candidates: Vec<_> = command
            .get_arguments()
            .filter(|argument| argument.is_hide_set() == is_hidden)
            .filter(|argument| spellings(argument).any(|spelling| spelling.starts_with(given)))
            .filter_map(Arg::get_long)
            .collect();
        match candidates[..] {
            [] => {}
            [name] => return Ok(name.into()),
            _ => {
                candidates.truncate(MAX_CANDIDATES_SHOWN);
                let candidates = candidates.join(", --");
                return Err(format!(
                    "--{given} is ambiguous: it could be --{candidates}"
                ));
            }
        }
    }
    Ok(given.into())
}

fn spellings(argument: &Arg) -> impl Iterator<Item = &str> {
    let aliases = argument.get_all_aliases().unwrap_or_default();
    argument.get_long().into_iter().chain(aliases)
}
