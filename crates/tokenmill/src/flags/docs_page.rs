//! Generates `docs/vllm-flags.md`, which `tokenmill flags` prints.

use clap::Command;

use super::vllm::substitutes::SUBSTITUTES;
use super::vllm::{
    FlagGroup, IGNORED_FLAGS, REFUSED_FLAGS, REFUSED_VARIABLES, SUPPORTED_VARIABLES, VllmFlag,
};

const INTRODUCTION: &str = "\
# vLLM's flags and variables

`tokenmill flags` writes this page from the code. It covers `vllm serve` 0.36 and the flags of
older releases.

A flag may be written with dashes or underscores, or shortened to any unambiguous prefix.
`--config FILE.yaml` reads flags from a file, and the command line overrides it. A JSON flag can
also be set one key at a time, as in `--hf-overrides.rope_theta 1e6`.
";

pub fn docs_page(serve: &Command) -> String {
    [
        INTRODUCTION.to_owned(),
        supported_flags(serve),
        substitutes(),
        flag_groups("Flags that get a notice and have no effect", IGNORED_FLAGS),
        flag_groups("Flags that are refused", REFUSED_FLAGS),
        variables(),
    ]
    .join("\n")
}

fn supported_flags(serve: &Command) -> String {
    let mut section = String::from("## Flags that work\n\n| Flag | What it does |\n|---|---|\n");
    for argument in serve
        .get_arguments()
        .filter(|argument| !argument.is_hide_set())
    {
        let (Some(name), Some(help)) = (argument.get_long(), argument.get_help()) else {
            continue;
        };
        let choices: Vec<_> = argument
            .get_possible_values()
            .iter()
            .filter(|value| !value.is_hide_set())
            .map(|value| format!("`{}`", value.get_name()))
            .collect();
        section += &format!("| `--{name}` | {help}");
        if !choices.is_empty() && argument.get_action().takes_values() {
            section += &format!(". Values: {}", choices.join(", "));
        }
        section += " |\n";
    }
    section
}

fn substitutes() -> String {
    let mut section = String::from(
        "## Values that run as another, with a notice\n\n\
         | Flag | Values | Runs as | Why |\n|---|---|---|---|\n",
    );
    for substitutes in SUBSTITUTES {
        for group in substitutes.groups {
            section += &format!(
                "| `--{}` | `{}` | `{}` | {} |\n",
                substitutes.flag,
                group.values.join("`, `"),
                group.runs_as,
                group.reason
            );
        }
    }
    section
}

fn flag_groups(title: &str, groups: &[FlagGroup]) -> String {
    let mut section = format!("## {title}\n\n| Why | Flags |\n|---|---|\n");
    for group in groups {
        let flags: Vec<_> = group.flags.iter().map(describe_flag).collect();
        section += &format!("| {} | {} |\n", group.reason, flags.join(", "));
    }
    section
}

fn describe_flag(flag: &VllmFlag) -> String {
    if let Some(condition) = flag.condition {
        return format!("`--{}` (unless {})", flag.name, condition.description);
    }
    match flag.accepted_values {
        [] => format!("`--{}`", flag.name),
        values => format!("`--{}` (unless {})", flag.name, values.join(" or ")),
    }
}

fn variables() -> String {
    let mut section = String::from("## Variables\n\n| Variable | What happens |\n|---|---|\n");
    for variable in SUPPORTED_VARIABLES {
        section += &format!("| `{}` | {} |\n", variable.name, variable.effect);
    }
    for group in REFUSED_VARIABLES {
        let names = group.names.join("`, `");
        section += &format!("| `{names}` | Refused: {} |\n", group.reason);
    }
    section + "| Any other `VLLM_*` | A notice, and no effect |\n"
}
