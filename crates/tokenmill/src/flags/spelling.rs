//! Rewrites a command line into the one spelling that `clap` is given.

use clap::{Arg, Command};
use serde_json::{Map, Value};

use super::compat;
use super::values::read_text;

const MAX_LEVELS: usize = 128;

/// Expands short flags, underscores, prefixes, dotted keys and `--config`. `words` are those after the subcommand.
pub fn normalize(command: &Command, words: &[String]) -> Result<Vec<String>, String> {
    let (words, literal) = words.split_at(words.iter().position(|word| word == "--").unwrap_or(words.len()));
    let (mut from_file, mut plain, mut objects) = (Vec::new(), Vec::new(), Map::new());
    let mut words = words.iter().map(|word| long_form(word));
    while let Some(word) = words.next() {
        let Some(flag) =
            word.strip_prefix("--").filter(|flag| !flag.split('=').next().unwrap_or_default().contains(' '))
        else {
            plain.push(word);
            continue;
        };
        let (name, value) = flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value.to_owned())));
        let (name, keys) = name.split_once('.').map_or((name, None), |(name, keys)| (name, Some(keys)));
        let name = full_name(command, &name.replace('_', "-"))?;
        // A switch that is off by default has no negative of its own, so its negative takes it back.
        if let Some(on) = name.strip_prefix("no-").filter(|on| {
            find(command, &name).is_none() && find(command, on).is_some_and(|on| !on.get_action().takes_values())
        }) {
            [&mut plain, &mut from_file]
                .into_iter()
                .for_each(|words: &mut Vec<String>| words.retain(|word| *word != format!("--{on}")));
        } else if name == "help" {
            plain.push("--help".into());
        } else if name != "config" && keys.is_none() {
            plain.push(value.map_or(format!("--{name}"), |value| format!("--{name}={value}")));
        } else {
            let value = value.or_else(|| words.next()).ok_or(format!("--{name} needs a value"))?;
            match keys {
                Some(keys) => set_nested(objects.entry(name).or_insert(Value::Null), keys, value),
                None => from_file.extend(read_config(command, &value)?),
            }
        }
    }
    plain.extend(objects.iter().map(|(name, value)| format!("--{name}={value}")));
    // The command line wins, also for flags that gather values, and for the model.
    let name_of = |word: &String| word.split('=').next().unwrap_or_default().to_owned();
    from_file.retain(|word| plain.iter().all(|given| name_of(given) != name_of(word)));
    let from_file = from_file
        .into_iter()
        .map(|word| word.strip_prefix("--model=").map_or(word.clone(), |model| format!("--configured-model={model}")));
    Ok(from_file.chain(plain).chain(literal.iter().cloned()).collect())
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|argument| argument.get_long() == Some(name))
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
    if let Some(level) = word.strip_prefix("-O").filter(|level| level.parse::<u8>().is_ok()) {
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
    own.or_else(|| compat::flags().find(|flag| flag.short == Some(short)).map(|flag| flag.name))
        .map_or(word.into(), |name| format!("--{name}{rest}"))
}

/// The flag that a name or a prefix means. Flags that work outrank those that are only recognized.
fn full_name(command: &Command, given: &str) -> Result<String, String> {
    let spellings = || {
        command.get_arguments().flat_map(|argument| {
            let names = argument.get_long().into_iter().chain(argument.get_all_aliases().into_iter().flatten());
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

/// The flags in a YAML file, each as one word.
fn read_config(command: &Command, path: &str) -> Result<Vec<String>, String> {
    let malformed = |cause: &dyn std::fmt::Display| {
        format!("--config {path} must be YAML that maps flags to values, such as `port: 8000` ({cause})")
    };
    let text = read_text(path)?;
    // The library has the same limit, but takes quadratic time to reach it.
    let mut depth = 0usize;
    for byte in text.bytes() {
        depth = (depth + usize::from(b"[{".contains(&byte))).saturating_sub(usize::from(b"]}".contains(&byte)));
        if depth > MAX_LEVELS {
            return Err(malformed(&format_args!("it is nested past the limit of {MAX_LEVELS} levels")));
        }
    }
    let entries: Option<Map<String, Value>> = yaml_serde::from_str(&text).map_err(|cause| malformed(&cause))?;
    let mut words = Vec::new();
    for (key, value) in entries.unwrap_or_default() {
        let name = full_name(command, &key.trim_start_matches('-').replace('_', "-"))?;
        let argument = find(command, &name)
            .filter(|_| name != "config")
            .ok_or(format!("{path} sets {key:?}, which is not a flag of this command"))?;
        let is_switch = !argument.get_action().takes_values()
            || argument.get_num_args().is_some_and(|count| count.min_values() == 0);
        let word = |value: &Value| format!("--{name}={}", value.as_str().map_or(value.to_string(), String::from));
        // vLLM reads YAML 1.1, which has more words for true and false.
        let value = match value.as_str().map(str::to_lowercase).as_deref() {
            Some("yes" | "on" | "true") if is_switch => true.into(),
            Some("no" | "off" | "false") if is_switch => false.into(),
            _ => value,
        };
        match value {
            Value::Null => {}
            Value::Bool(true) if is_switch => words.push(format!("--{name}")),
            Value::Bool(false) if is_switch => {
                words.extend(find(command, &format!("no-{name}")).map(|_| format!("--no-{name}")))
            }
            Value::Array(items) => words.extend(items.iter().map(word)),
            value => words.push(word(&value)),
        }
    }
    Ok(words)
}
