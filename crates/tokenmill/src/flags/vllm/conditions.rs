//! The values with which a refused flag only tunes vLLM, and so gets a notice.

use clap::ArgMatches;
use serde_json::Value;

pub struct Condition {
    /// Follows "unless" in the table of flags.
    pub description: &'static str,
    /// Follows "--flag has no effect: ".
    pub reason: &'static str,
    /// Given the flag's value, and the rest of the command line.
    pub holds: fn(&str, &ArgMatches) -> bool,
}

pub const ONLY_OFFLOADS: Condition = Condition {
    description: "it only offloads the KV cache, as to LMCache",
    reason: "there are no KV connectors; --kv-cache-dir keeps evicted prefixes on disk",
    holds: |text, _| serde_json::from_str(text).is_ok_and(|config| only_offloads(&config)),
};

pub const ALL_REPLICAS_ARE_LOCAL: Condition = Condition {
    description: "1 or `--data-parallel-size`",
    reason: "all replicas run on this machine",
    holds: |text, matches| {
        let size = text.parse::<usize>().ok();
        size == Some(1) || size.as_ref() == matches.get_one("data_parallel_size")
    },
};

pub const NO_CUSTOM_MARKERS: Condition = Condition {
    description: "its strings are empty, or `<think>` and `</think>`",
    reason: "the reasoning's markers come from the chat template",
    holds: |text, _| serde_json::from_str(text).is_ok_and(|config| has_usual_markers(&config)),
};

/// The starts of the names of connectors that serve disaggregated prefill, whatever their role, or
/// that change the replies.
const TRANSFER_CONNECTORS: [&str; 9] = [
    "Nixl",
    "MooncakeConnector",
    "MooncakePull",
    "MoRIIO",
    "P2pNccl",
    "PyNccl",
    "DecodeBench",
    "PrefillBench",
    "ExampleHiddenStates",
];

fn only_offloads(config: &Value) -> bool {
    let connector = config["kv_connector"].as_str().unwrap_or_default();
    if connector == "MultiConnector" {
        let connectors = config["kv_connector_extra_config"]["connectors"].as_array();
        return connectors.is_some_and(|connectors| connectors.iter().all(only_offloads));
    }
    let is_transfer = TRANSFER_CONNECTORS
        .iter()
        .any(|start| connector.starts_with(start));
    let role = config["kv_role"].as_str();
    config.is_object() && !is_transfer && matches!(role, None | Some("kv_both"))
}

fn has_usual_markers(config: &Value) -> bool {
    let is_usual = |(key, value): (&String, &Value)| {
        key == "reasoning_parser" || matches!(value.as_str(), Some("" | "<think>" | "</think>"))
    };
    config
        .as_object()
        .is_some_and(|entries| entries.iter().all(is_usual))
}
