//! Turns the model's call of a function into the item for the tool that the function stands for.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::tools::{ToolIdentity, ToolKind};

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum ResponseToolCall<'a> {
    #[serde(rename = "function_call")]
    Function {
        name: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        arguments: &'a str,
    },
    #[serde(rename = "custom_tool_call")]
    Custom {
        name: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        input: String,
    },
    #[serde(rename = "local_shell_call")]
    LocalShell { action: LocalShellAction },
    #[serde(rename = "shell_call")]
    Shell { action: ShellAction },
    #[serde(rename = "apply_patch_call")]
    ApplyPatch { operation: ApplyPatchOperation },
    #[serde(rename = "tool_search_call")]
    ToolSearch {
        execution: &'static str,
        arguments: Value,
    },
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct LocalShellAction {
    #[serde(skip_deserializing, default = "exec")]
    r#type: String,
    command: Vec<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    working_directory: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timeout_ms: Option<u64>,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct ShellAction {
    commands: Vec<String>,
    timeout_ms: Option<u64>,
    max_output_length: Option<u64>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum ApplyPatchOperation {
    #[serde(rename = "create_file")]
    Create { path: String, diff: String },
    #[serde(rename = "update_file")]
    Update { path: String, diff: String },
    #[serde(rename = "delete_file")]
    Delete { path: String },
}

fn exec() -> String {
    "exec".into()
}

impl ToolKind {
    pub fn item_id_prefix(self) -> &'static str {
        match self {
            Self::Function => "fc",
            Self::Custom => "ctc",
            Self::LocalShell => "lsh",
            Self::Shell => "sh",
            Self::ApplyPatch => "apc",
            Self::ToolSearch => "tsc",
        }
    }

    /// Whether its item cannot be written before its arguments are known.
    pub fn needs_arguments(self) -> bool {
        !matches!(self, Self::Function | Self::Custom)
    }
}

impl<'a> ResponseToolCall<'a> {
    /// A call whose arguments do not fit its tool stays a function call, so that the client can
    /// tell the model what is wrong.
    pub fn new(function_name: &'a str, tool: Option<&'a ToolIdentity>, arguments: &'a str) -> Self {
        let name = tool.map_or(function_name, |tool| &tool.name);
        let namespace = tool.and_then(|tool| tool.namespace.as_deref());
        let function = Self::Function {
            name,
            namespace,
            arguments,
        };
        let typed = match tool.map_or(ToolKind::Function, |tool| tool.kind) {
            ToolKind::Function => return function,
            ToolKind::Custom => Ok(Self::Custom {
                name,
                namespace,
                input: custom_input(arguments),
            }),
            ToolKind::LocalShell => {
                serde_json::from_str(arguments).map(|action| Self::LocalShell { action })
            }
            ToolKind::Shell => serde_json::from_str(arguments).map(|action| Self::Shell { action }),
            ToolKind::ApplyPatch => {
                serde_json::from_str(arguments).map(|operation| Self::ApplyPatch { operation })
            }
            ToolKind::ToolSearch => arguments.parse().map(|arguments| Self::ToolSearch {
                execution: "client",
                arguments,
            }),
        };
        typed.unwrap_or(function)
    }
}

/// An unfinished call has no input, since a client might run part of one.
fn custom_input(arguments: &str) -> String {
    let Ok(Value::Object(mut object)) = arguments.parse() else {
        return String::new();
    };
    // Models often give the only argument a name of their own.
    let input = match object.len() {
        1 => object.values_mut().next(),
        _ => object.get_mut("input"),
    };
    match input {
        Some(Value::String(text)) => std::mem::take(text),
        Some(other) => other.to_string(),
        None => arguments.into(),
    }
}
