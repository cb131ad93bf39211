//! mistral-common's chat formats, as Jinja templates. Mistral's own tokenizer files name a version
//! and have no template.

use checkpoint::MistralChat;
use ops::{Result, bail};
use serde_json::json;

const VERSIONS: [u32; 7] = [1, 2, 3, 7, 11, 13, 15];

// A template's text tells which tool call format it has, so each version gets only its own macros.
const NO_TOOLS: &str = "\
{%- macro write_calls(calls) %}{{ raise_exception('this model has no tool calls') }}{% endmacro %}";

const LISTED_CALLS: &str = r#"
{%- macro write_calls(calls) -%}
    [TOOL_CALLS][
    {%- for call in calls -%}
        {"name": {{ call.function.name | tojson -}}
        , "arguments": {{ call.function.arguments | parse_json | tojson }}
        {%- if version >= 3 and call.id %}, "id": {{ call.id | tojson }}{% endif -%}
        }{{ '' if loop.last else ', ' }}
    {%- endfor -%}
    ]
{%- endmacro %}"#;

const NAMED_CALLS: &str = "
{%- macro write_calls(calls) %}
    {%- for call in calls -%}
        [TOOL_CALLS]{{ call.function.name }}
        {%- if version < 13 and call.id %}[CALL_ID]{{ call.id }}{% endif -%}
        [ARGS]{{ call.function.arguments | parse_json | tojson }}
    {%- endfor %}
{%- endmacro %}";

/// `has_think` says whether the vocabulary has tokens to put reasoning between.
pub fn template(chat: &MistralChat, has_think: bool) -> Result<String> {
    let version = chat.version;
    if !VERSIONS.contains(&version) {
        bail!(
            "bad-chat-template",
            "version {version} of Mistral's chat format is not known; give a template with \
             --chat-template"
        );
    }
    let write_calls = match version {
        1 => NO_TOOLS,
        ..11 => LISTED_CALLS,
        _ => NAMED_CALLS,
    };
    let constants = [
        ("version", json!(version)),
        ("has_think", json!(has_think)),
        ("efforts", json!(chat.reasoning_efforts)),
        (
            "default_effort",
            json!(chat.default_reasoning_effort.as_deref().unwrap_or("")),
        ),
    ];
    let constants = constants.map(|(name, value)| format!("{{%- set {name} = {value} %}}\n"));
    let body = include_str!("mistral_chat.jinja");
    Ok(format!("{}{write_calls}\n{body}", constants.concat()))
}
