//! Tool calling: the functions that a request offers, and whether one must be called.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use text::{Constraint, Tool, Tools};
use utoipa::ToSchema;

use super::body::{IgnoredFields, JsonObject, from_field};
use super::context::RequestContext;
use super::structured_outputs::NamedConstraint;
use crate::error::{ApiError, Result, quote};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 128;
const UNKNOWN_FORMAT: &str = "this model's chat template does not show how it writes tool calls; \
    set tool_choice to required or none, or name the format with --tool-call-parser";

/// A tool in the chat completions format. Templates print it, so its keys keep the client's order.
pub struct ToolDefinition {
    pub json: JsonObject,
    /// Where the request has the tool's function.
    pub function_field: String,
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct FunctionDefinition {
    #[schema(pattern = "^[A-Za-z0-9_.-]{1,128}$")]
    pub name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub description: Option<Value>,
    #[schema(value_type = Option<Object>)]
    pub parameters: Option<JsonObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strict: Option<bool>,
}

/// A tool as chat completions define it, and as templates read it.
#[derive(Serialize, ToSchema)]
pub struct ChatCompletionToolsParam {
    #[schema(pattern = "^function$", required = false)]
    r#type: &'static str,
    #[schema(value_type = FunctionDefinition)]
    function: Value,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    None,
    #[default]
    Auto,
    Required,
    Function {
        name: String,
    },
    /// The prompt still lists all tools, so that its prefix stays cached.
    AllowedTools {
        names: Vec<String>,
        is_required: bool,
    },
}

/// The tools that the model may call.
pub struct CallableTools {
    pub tools: Tools,
    must_call: bool,
}

impl ToolChoice {
    /// Reads `tool_choice` in OpenAI's protocols, which differ in where a function's name is.
    pub fn parse(choice: &Value, function_name: Option<&str>) -> Result<Self> {
        match (choice.as_str(), function_name) {
            _ if choice.is_null() => Ok(Self::Auto),
            (Some("none"), _) => Ok(Self::None),
            (Some("auto"), _) => Ok(Self::Auto),
            (Some("required"), _) => Ok(Self::Required),
            _ if choice["type"] == "allowed_tools" => Self::parse_allowed_tools(choice),
            (_, Some(name)) => Ok(Self::Function { name: name.into() }),
            _ => {
                let expected = "none, auto, required, a named function or allowed_tools";
                Err(ApiError::bad_value("tool_choice", expected, quote(choice)))
            }
        }
    }

    /// Chat completions nest the list and each tool's name, and the Responses API does not.
    fn parse_allowed_tools(choice: &Value) -> Result<Self> {
        let allowed = choice.get("allowed_tools").unwrap_or(choice);
        let is_required = match allowed["mode"].as_str() {
            Some("required") => true,
            Some("auto") => false,
            None if allowed["mode"].is_null() => false,
            _ => {
                let mode = quote(&allowed["mode"]);
                return Err(ApiError::bad_value(
                    "tool_choice.mode",
                    "auto or required",
                    mode,
                ));
            }
        };
        let name = |tool: &Value| {
            let function = tool.get("function").unwrap_or(tool);
            function["name"].as_str().map(String::from)
        };
        let tools = allowed["tools"].as_array();
        let Some(names) = tools.and_then(|tools| tools.iter().map(name).collect()) else {
            let expected = "a list of functions with their names";
            return Err(ApiError::bad_value(
                "tool_choice.tools",
                expected,
                quote(&allowed["tools"]),
            ));
        };
        Ok(Self::AllowedTools { names, is_required })
    }

    fn must_call(&self) -> bool {
        match self {
            Self::None | Self::Auto => false,
            Self::Required | Self::Function { .. } => true,
            Self::AllowedTools { is_required, .. } => *is_required,
        }
    }
}

impl ToolDefinition {
    /// For a protocol whose tools are bare functions.
    pub fn from_function(index: usize, function: impl Serialize) -> Self {
        let tool = ChatCompletionToolsParam {
            r#type: "function",
            function: serde_json::to_value(function).unwrap_or_default(),
        };
        let json = match serde_json::to_value(tool) {
            Ok(Value::Object(json)) => json,
            _ => JsonObject::new(),
        };
        Self {
            json,
            function_field: format!("tools[{index}]"),
        }
    }

    pub fn is_strict(&self) -> bool {
        let function = self.json.get("function");
        function.is_some_and(|function| function["strict"] == true)
    }

    fn validate(&self, index: usize, names: &mut HashSet<String>) -> Result<Tool> {
        let is_function = self.json.get("type").is_none_or(|kind| kind == "function");
        let function = match self.json.get("function") {
            Some(function) if is_function && function.is_object() => function.clone(),
            _ => {
                let field = format!("tools[{index}]");
                let expected = r#"{"type": "function", "function": {…}}"#;
                return Err(ApiError::bad_value(&field, expected, quote(&self.json)));
            }
        };
        let field = &self.function_field;
        // Its other keys are for the template.
        let function: FunctionDefinition =
            from_field(field, function, &mut IgnoredFields::default())?;

        let name = function.name;
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
        let is_valid = (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed);
        if !is_valid || !names.insert(name.clone()) {
            let expected = format!("unique, and 1 to {MAX_NAME_BYTES} letters, digits, _, - or .");
            return Err(ApiError::bad_value(
                &format!("{field}.name"),
                expected,
                quote(name),
            ));
        }
        let mut parameters = function.parameters.unwrap_or_default();
        if parameters.is_empty() {
            parameters.insert("properties".into(), JsonObject::new().into());
        }
        let kind = parameters.entry("type").or_insert("object".into());
        if *kind != "object" {
            let field = format!("{field}.parameters.type");
            return Err(ApiError::bad_value(&field, "object", quote(kind)));
        }
        Ok(Tool {
            name,
            parameters: parameters.into(),
            is_strict: function.strict.unwrap_or(false),
        })
    }
}

impl CallableTools {
    /// Gives `None` if no tool may be called.
    pub fn new(
        context: &RequestContext,
        definitions: &[ToolDefinition],
        choice: &ToolChoice,
        parallel_tool_calls: bool,
    ) -> Result<Option<Self>> {
        if definitions.len() > MAX_TOOLS {
            let expected = format_args!("at most {MAX_TOOLS} tools");
            return Err(ApiError::bad_value("tools", expected, definitions.len()));
        }
        let mut names = HashSet::new();
        let mut list = Vec::new();
        for (index, definition) in definitions.iter().enumerate() {
            list.push(definition.validate(index, &mut names)?);
        }
        let mut parallel = parallel_tool_calls;
        match choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto if list.is_empty() => return Ok(None),
            ToolChoice::Auto | ToolChoice::Required => {}
            ToolChoice::Function { name } => {
                list.retain(|tool| tool.name == *name);
                parallel = false;
            }
            ToolChoice::AllowedTools { names: allowed, .. } => {
                if let Some(unknown) = allowed.iter().find(|name| !names.contains(*name)) {
                    let expected = "functions that are among the tools";
                    return Err(ApiError::bad_value(
                        "tool_choice.tools",
                        expected,
                        quote(unknown),
                    ));
                }
                let allowed: HashSet<&String> = allowed.iter().collect();
                list.retain(|tool| allowed.contains(&tool.name));
                if list.is_empty() && !choice.must_call() {
                    return Ok(None);
                }
            }
        }
        if list.is_empty() {
            let expected = "one that some of the tools can meet";
            return Err(ApiError::bad_value("tool_choice", expected, quote(choice)));
        }
        let must_call = choice.must_call();
        // A required call needs no known format: its grammar has the model write Hermes'.
        if context.formats.calls.is_empty() && !must_call {
            return Err(ApiError::bad_field("tool_choice", UNKNOWN_FORMAT));
        }
        let is_subset = list.len() < definitions.len();
        let has_strict = list.iter().any(|tool| tool.is_strict);
        let mut tools = Tools::new(list.into(), context.formats.calls.clone());
        tools.parallel = parallel;
        tools.is_constrained = must_call || is_subset || has_strict;
        tools.answer_prefix = context.formats.reply.answer_prefix();
        Ok(Some(Self { tools, must_call }))
    }

    /// Combines the tools' grammar with the request's other constraint.
    pub fn constrain(
        &mut self,
        other: Option<NamedConstraint>,
        ignored: &mut IgnoredFields,
    ) -> Result<Option<NamedConstraint>> {
        self.tools.is_constrained |= other.is_some();
        let tools = self.tools.clone();
        let named = |field: String, constraint| Ok(Some(NamedConstraint { field, constraint }));
        if self.must_call {
            if let Some(other) = other {
                ignored.push(other.field);
            }
            return named("tools".into(), Constraint::Calls(tools));
        }
        let Some(NamedConstraint { field, constraint }) = other else {
            if tools.is_constrained {
                return named("tools".into(), Constraint::CallsOr(tools, None));
            }
            return Ok(None);
        };
        let Constraint::Json(schema, style) = constraint else {
            let message = format!("{field} cannot be combined with tools; set tool_choice to none");
            return Err(ApiError::bad_field(&field, message));
        };
        let constraint = Constraint::CallsOr(tools, Some((schema, style)));
        named(format!("{field} with tools"), constraint)
    }
}
