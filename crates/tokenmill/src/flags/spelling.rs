//! Rewrites a command line into the one spelling that `clap` is given.

use clap::{Arg, Command};
use serde_json::{Map, Value};

use super::compat;
use super::config_file::read_config;

/// Expands short flags, underscores, prefixes, dotted keys and `--config`. `words` are those after
/// the subcommand.
pub fn normalize(command: &Command, words: &[String]) -> Result<Vec<String>, String> {
    let (words, literal) = words.split_at(
        words
            .iter()
            .position(|word| word == "--")
            .unwrap_or(words.len()),
    );
    let mut from_file = Vec::new();
    let mut plain = Vec::new();
    let mut objects = Map::new();
    let mut words = words.iter().map(|word| long_form(word));
    while let Some(word) = words.next() {
        let Some(flag) = word
            .strip_prefix("--")
            .filter(|flag| !flag.split('=').next().unwrap_or_default().contains(' '))
        else {
            plain.push(word);
            continue;
        };
        let (name, value) = flag
            .split_once('=')
            .map_or((flag, None), |(name, value)| (name, Some(value.to_owned())));
        let (name, keys) = name
            .split_once('.')
            .map_or((name, None), |(name, keys)| (name, Some(keys)));
        let name = full_name(command, &name.replace('_', "-"))?;
        // A switch that is off by default has no negative of its own, so its negative takes it
        // back.
        if let Some(on) = name.strip_prefix("no-").filter(|on| {
            find(command, &name).is_none()
                && find(command, on).is_some_and(|on| !on.get_action().takes_values())
        }) {
            [&mut plain, &mut from_file]
                .into_iter()
                .for_each(|words: &mut Vec<String>| {
                    words.retain(|word| *word != format!("--{on}"))
                });
        } else if name == "help" {
            plain.push("--help".into());
        } else if name != "config" && keys.is_none() {
            plain.push(value.map_or(format!("--{name}"), |value| format!("--{name}={value}")));
        } else {
            let value = value
                .or_else(|| words.next())
                .ok_or(format!("--{name} needs a value"))?;
            match keys {
                Some(keys) => set_nested(objects.entry(name).or_insert(Value::Null), keys, value),
                None => from_file.extend(read_config(command, &value)?),
            }
        }
    }
    plain.extend(
        objects
            .iter()
            .map(|(name, value)| format!("--{name}={value}")),
    );
    // The command line wins, also for flags that gather values, and for the model.
    let name_of = |word: &String| word.split('=').next().unwrap_or_default().to_owned();
    from_file.retain(|word| plain.iter().all(|given| name_of(given) != name_of(word)));
    let from_file = from_file.into_iter().map(|word| {
        word.strip_prefix("--model=")
            .map_or(word.clone(), |model| format!("--configured-model={model}"))
    });
    Ok(from_file
        .chain(plain)
        .chain(literal.iter().cloned())
        .collect())
}

pub fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command
        .get_arguments()
        .find(|argument| argument.get_long() == Some(name))
}

fn set_nested(object: &mut Value, keys: &str, value: String) {
    let place = keys.splitn(32, '.').fold(object, |place, key| {
        if !place.is_object() {
            *place = Value::Null;
        }
        &mut place[key]
    });
    *place = serde_json::from_str(&value).unwrap_or(Value::String(value));
}

/// vLLM's short flags have several letters, which `clap` would take apart.
fn long_form(word: &str) -> String {
    let (short, rest) = word.split_at(word.find(['=', '.']).unwrap_or(word.len()));
    if let Some(level) = word
        .strip_prefix("-O")
        .filter(|level| level.parse::<u8>().is_ok())
    {
        return format!("--optimization-level={level}");
    }
    let own = [
        ("-tp", "tensor-parallel-size"),
        ("-pp", "pipeline-parallel-size"),
        ("-dp", "data-parallel-size"),
        ("-sc", "speculative-config"),
    ]
    .into_iter()
    .find(|own| own.0 == short)
    .map(|own| own.1);
    own.or_else(|| {
        compat::flags()
            .find(|flag| flag.short == Some(short))
            .map(|flag| flag.name)
    })
    .map_or(word.into(), |name| format!("--{name}{rest}"))
}

/// The flag that a name or a prefix means. Flags that work outrank those that are only recognized.
pub fn full_name(command: &Command, given: &str) -> Result<String, String> {
    let spellings = || {
        command.get_arguments().flat_map(|argument| {
            let names = argument
                .get_long()
                .into_iter()
                .chain(argument.get_all_aliases().into_iter().flatten());
            names.filter_map(move |name| Some((name, argument.get_long()?, argument.is_hide_set())))
        })
    };
    if let Some((_, name, _)) = spellings().find(|&(name, ..)| name == given) {
        return Ok(name.into());
    }
    for is_hidden in [false, true] {
        let mut names: Vec<_> = spellings()
            .filter(|&(name, _, hidden)| hidden == is_hidden && name.starts_with(given))
            .map(|found| found.1)
            .collect();
        names.dedup();
        match names[..] {
            [] => {}
            [name] => return Ok(name.into()),
            _ => {
                return Err(format!(
                    "--{given} is ambiguous: it could be --{}",
                    names[..names.len().min(6)].join(", --")
                ));
            }
        }
    }
    Ok(given.into())
}
