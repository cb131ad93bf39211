//! Accepts or refuses the flags and variables in [`super::vllm`]'s tables, and documents them.

use std::fmt::Write;

use clap::{Arg, ArgAction, ArgMatches, Command};
use engine::{Error, Result};

use super::vllm::{FLAGS, Group, HONOURED_VARIABLES, VARIABLES};

pub struct Flag {
    pub name: &'static str,
    pub short: Option<&'static str>,
    marks: &'static str,
    harmless: Option<&'static str>,
    group: &'static Group,
}

pub fn flags() -> impl Iterator<Item = Flag> {
    FLAGS.iter().flat_map(|group| {
        group.names.split_whitespace().map(move |entry| {
            let split = |text: &'static str, at| {
                text.split_once(at)
                    .map_or((text, None), |(left, right)| (left, Some(right)))
            };
            let (entry, harmless) = split(entry, '=');
            let (entry, short) = split(entry, '/');
            let (name, marks) = entry.split_at(entry.find(['!', '?', '*']).unwrap_or(entry.len()));
            Flag {
                name,
                short,
                marks,
                harmless,
                group,
            }
        })
    })
}

impl Flag {
    /// Its own argument and, for a switch, the one that turns it off.
    pub fn arguments(&self) -> Vec<Arg> {
        let named = |name: String| {
            Arg::new(name.clone())
                .long(name)
                .hide(true)
                .action(ArgAction::Append)
        };
        let own = match self.marks {
            "!" => named(self.name.into())
                .num_args(0)
                .default_missing_value("true"),
            "*" => named(self.name.into()).num_args(0..),
            "" => named(self.name.into()).allow_negative_numbers(true),
            _ => named(self.name.into()).num_args(0..=1),
        };
        let off = self.marks.contains('!').then(|| {
            named(format!("no-{}", self.name))
                .num_args(0)
                .default_missing_value("true")
        });
        [own].into_iter().chain(off).collect()
    }

    /// Gives a notice if the flag was given, or refuses it.
    fn judge(&self, matches: &ArgMatches) -> Result<Option<String>> {
        let Self {
            name,
            group: Group {
                is_refused, reason, ..
            },
            ..
        } = self;
        let off = format!("no-{}", self.name);
        if matches.try_contains_id(&off).unwrap_or(false) {
            return Ok(Some(format!(
                "--{off} has no effect: {}",
                if *is_refused {
                    "that is already off"
                } else {
                    reason
                }
            )));
        }
        let Ok(Some(mut values)) = matches.try_get_many::<String>(name) else {
            return Ok(None);
        };
        let is_harmless = self.harmless.is_some_and(|harmless| {
            values.all(|value| harmless.split('|').any(|known| known == value))
        });
        match (is_refused, is_harmless) {
            (false, _) => Ok(Some(format!("--{name} has no effect: {reason}"))),
            (true, true) => Ok(Some(format!(
                "--{name} has no effect: that value is the default"
            ))),
            (true, false) => Err(Error::new(
                "unsupported-flag",
                format!("--{name} is not supported: {reason}"),
            )),
        }
    }
}

/// Logs a notice for each flag and variable that has no effect, and fails with all that are
/// refused.
pub fn judge(matches: &ArgMatches) -> Result<()> {
    let variables =
        std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    let variables = variables.filter(|(name, _)| {
        name.starts_with("VLLM_") && HONOURED_VARIABLES.iter().all(|(known, _)| known != name)
    });
    let variables = variables.map(|(name, value)| {
        let group = VARIABLES
            .iter()
            .find(|group| group.names.split_whitespace().any(|known| known == name));
        match group
            .filter(|_| !matches!(&*value.to_string_lossy().to_lowercase(), "" | "0" | "false"))
        {
            Some(group) => Err(Error::new(
                "unsupported-flag",
                format!("{name} is not supported: {}", group.reason),
            )),
            None => Ok(Some(format!(
                "{name} has no effect: it tunes a part of vLLM that has no counterpart here"
            ))),
        }
    });
    let mut refusals = Vec::new();
    for verdict in flags().map(|flag| flag.judge(matches)).chain(variables) {
        match verdict {
            Ok(notice) => notice
                .into_iter()
                .for_each(|notice| tracing::info!("notice: {notice}")),
            Err(refusal) => refusals.push(refusal.message),
        }
    }
    if refusals.is_empty() {
        Ok(())
    } else {
        Err(Error::new("unsupported-flag", refusals.join("\nerror: ")))
    }
}

/// The page `docs/vllm-flags.md`.
pub fn document(serve: &Command) -> String {
    let mut page = String::from(
        "# vLLM's flags and variables\n\n`tokenmill flags` writes this page from the code. It \
         covers `vllm serve` 0.35 and some older spellings.\n\nFlags take dashes or underscores, \
         and any prefix that names one flag. `--config FILE.yaml` reads them from a file, and \
         the\ncommand line wins. A JSON flag can also be set a key at a time, as in \
         `--hf-overrides.rope_theta 1e6`.\n\n## Flags that work\n\n| Flag | What it does \
         |\n|---|---|\n",
    );
    for argument in serve
        .get_arguments()
        .filter(|argument| !argument.is_hide_set())
    {
        if let (Some(name), Some(help)) = (argument.get_long(), argument.get_help()) {
            let values: Vec<_> = argument
                .get_possible_values()
                .iter()
                .map(|value| format!("`{}`", value.get_name()))
                .collect();
            let values = if values.is_empty() || !argument.get_action().takes_values() {
                String::new()
            } else {
                format!(": {}", values.join(", "))
            };
            _ = writeln!(page, "| `--{name}` | {help}{values} |");
        }
    }
    for (title, is_refused) in [
        ("Flags that get a notice and have no effect", false),
        ("Flags that are refused", true),
    ] {
        _ = write!(page, "\n## {title}\n\n| Why | Flags |\n|---|---|\n");
        for group in FLAGS.iter().filter(|group| group.is_refused == is_refused) {
            let describe = |flag: Flag| match flag.harmless {
                Some(values) => {
                    format!("`--{}` (unless {})", flag.name, values.replace('|', " or "))
                }
                None => format!("`--{}`", flag.name),
            };
            let names: Vec<_> = flags()
                .filter(|flag| flag.group.names == group.names)
                .map(describe)
                .collect();
            _ = writeln!(page, "| {} | {} |", group.reason, names.join(", "));
        }
    }
    page += "\n## Variables\n\n| Variable | What happens |\n|---|---|\n";
    HONOURED_VARIABLES
        .iter()
        .for_each(|(name, effect)| _ = writeln!(page, "| `{name}` | {effect} |"));
    for Group { reason, names, .. } in VARIABLES {
        _ = writeln!(
            page,
            "| `{}` | Refused: {reason} |",
            names.replace(' ', "`, `")
        );
    }
    page + "| Any other `VLLM_*` | A notice, and no effect |\n"
}
