//! The fields that offer tools and say whether they must be called.

use std::collections::HashSet;

use engine::{CallFormat, ChatTemplate, Constraint, Invalid, Tool, Tools};
use serde_json::{Map, Value, json};

use crate::context::RequestContext;
use crate::fields::{Fields, shown};

const MAX_TOOLS: usize = 1024;

pub struct Offer {
    pub tools: Tools,
    must_call: bool,
}

impl Offer {
    /// Gives nothing if no tool may be called. It leaves `tools` for the template.
    pub fn read(context: &RequestContext, fields: &mut Fields) -> Result<Option<Self>, Invalid> {
        fields.refuse("functions", &[json!([])], "use tools")?;
        fields.refuse("function_call", &[json!("none")], "use tool_choice")?;
        let mut list = list(fields)?;
        let parallel = fields.or("parallel_tool_calls", true)?;
        let choice = fields.take("tool_choice").unwrap_or("auto".into());
        let named = choice["function"]["name"].as_str();
        let must_call = match (choice.as_str(), named) {
            (Some("none"), _) => return Ok(None),
            (Some("auto"), _) if list.is_empty() => return Ok(None),
            (Some("auto"), _) => false,
            (Some("required"), _) | (_, Some(_)) => true,
            _ => {
                return Err(Invalid::value(
                    "tool_choice",
                    "none, auto, required or a named function",
                    shown(&choice),
                ));
            }
        };
        list.retain(|tool| named.is_none_or(|name| tool.name == name));
        if list.is_empty() {
            return Err(Invalid::value(
                "tool_choice",
                "one that some of the tools can meet",
                shown(&choice),
            ));
        }
        let detected = context
            .engine
            .chat_template()
            .map_or(Some(CallFormat::Hermes), ChatTemplate::call_format);
        let format = match (context.settings.call_format, detected) {
            (Some(CallFormat::Mistral), Some(CallFormat::MistralNamed)) => detected,
            // A grammar makes the model write a format that is not its own.
            (chosen, detected) => chosen
                .or(detected)
                .or(must_call.then_some(CallFormat::Hermes)),
        };
        let unknown = "this model's format for tool calls is not known; start the server with \
                       --tool-call-parser, or set tool_choice to required or none";
        let format = format.ok_or(Invalid::new("tool_choice", unknown))?;
        Ok(Some(Self {
            tools: Tools {
                list: list.into(),
                format,
                parallel: parallel && named.is_none(),
            },
            must_call,
        }))
    }

    /// What the reply is held to, given what it would be without tools.
    pub fn constrain(
        &self,
        other: Option<(String, Constraint)>,
        fields: &mut Fields,
    ) -> Result<Option<(String, Constraint)>, Invalid> {
        let tools = self.tools.clone();
        let constraint = match other {
            other if self.must_call => {
                other.into_iter().for_each(|(name, _)| fields.report(name));
                Constraint::Calls(tools)
            }
            Some((name, Constraint::Json(schema, style))) => {
                return Ok(Some((
                    format!("{name} with tools"),
                    Constraint::CallsOr(tools, Some((schema, style))),
                )));
            }
            Some((name, _)) => {
                return Err(Invalid::new(
                    &name,
                    format!("{name} cannot be combined with tools; set tool_choice to none"),
                ));
            }
            None if tools.list.iter().any(|tool| tool.is_strict) => {
                Constraint::CallsOr(tools, None)
            }
            None => return Ok(None),
        };
        Ok(Some(("tools".into(), constraint)))
    }
}

fn list(fields: &Fields) -> Result<Vec<Tool>, Invalid> {
    let given = fields
        .peek("tools")
        .and_then(Value::as_array)
        .map_or(&[][..], Vec::as_slice);
    if given.len() > MAX_TOOLS {
        return Err(Invalid::value(
            "tools",
            format_args!("at most {MAX_TOOLS} tools"),
            given.len(),
        ));
    }
    let mut names = HashSet::new();
    let tool = |(index, tool): (usize, &Value)| {
        let Some(function) = tool["function"]
            .as_object()
            .filter(|_| tool.get("type").is_none_or(|kind| kind == "function"))
        else {
            return Err(Invalid::value(
                &format!("tools[{index}]"),
                r#"{"type": "function", "function": {…}}"#,
                shown(tool),
            ));
        };
        let mut function = Fields::new(format!("tools[{index}].function."), function.clone());
        let name: String = function.require("name")?;
        let is_plain = (1..=128).contains(&name.len())
            && name
                .bytes()
                .all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
        if !is_plain || !names.insert(name.clone()) {
            return Err(Invalid::value(
                &function.name("name"),
                "unique, and 1 to 128 letters, digits, _, - or .",
                shown(&name.into()),
            ));
        }
        let mut parameters: Map<String, Value> = function.or("parameters", Map::new())?;
        if parameters.is_empty() {
            parameters.insert("properties".into(), json!({}));
        }
        if *parameters.entry("type").or_insert("object".into()) != "object" {
            return Err(Invalid::value(
                &function.name("parameters.type"),
                "object",
                shown(&parameters["type"]),
            ));
        }
        Ok(Tool {
            name,
            parameters: parameters.into(),
            is_strict: function.or("strict", false)?,
        })
    };
    given.iter().enumerate().map(tool).collect()
}
