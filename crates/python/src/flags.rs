//! The engine's flags, from which Python derives the fields of `EngineArgs`.

use pyo3::prelude::*;

#[derive(IntoPyObject)]
pub struct Flag {
    /// With dashes between its words, and none before them.
    name: String,
    /// The most values that it takes at once.
    max_values: usize,
    /// `None` for those of vLLM's that are ignored or refused.
    help: Option<String>,
}

#[pyfunction]
pub fn engine_flags() -> Vec<Flag> {
    let mut flags = Vec::new();
    for argument in tokenmill::embed_command().get_arguments() {
        let aliases = argument.get_all_aliases().unwrap_or_default();
        for name in argument.get_long().into_iter().chain(aliases) {
            flags.push(Flag {
                name: name.into(),
                max_values: argument
                    .get_num_args()
                    .map_or(1, |range| range.max_values()),
                help: argument.get_help().map(ToString::to_string),
            });
        }
    }
    flags
}
