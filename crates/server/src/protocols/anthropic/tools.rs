//! The tools of the Messages API, and which of them the model is shown.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::{ApiError, Result, required};
use crate::request::body::{IgnoredFields, JsonObject};
use crate::request::tools::{FunctionDefinition, ToolChoice, ToolDefinition};

const SERVER_SEARCH_TYPE: &str = "tool_search_tool_";
/// How the types start of the tools that Anthropic's servers run. Most end in a date.
const SERVER_TYPES: [&str; 6] = [
    "web_search_",
    "web_fetch_",
    "code_execution_",
    "advisor_",
    "mcp_toolset",
    SERVER_SEARCH_TYPE,
];

#[derive(Deserialize, ToSchema)]
pub struct AnthropicTool {
    /// A server tool, such as `web_search_20250305`, has no effect.
    #[schema(examples("custom"))]
    r#type: Option<String>,
    #[schema(value_type = String, pattern = "^[A-Za-z0-9_.-]{1,128}$")]
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Object)]
    input_schema: Option<JsonObject>,
    strict: Option<bool>,
    /// Hides the tool until a message refers to it.
    defer_loading: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct AnthropicToolChoice {
    r#type: Option<AnthropicToolChoiceType>,
    name: Option<String>,
    pub disable_parallel_tool_use: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum AnthropicToolChoiceType {
    Auto,
    Any,
    Tool,
    None,
}

/// A template takes one list of tools, so this gives those in effect after the last message.
#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    indices: HashMap<String, usize>,
    loaded: HashSet<String>,
    removed: HashSet<String>,
    /// The search cannot run here, so no tool is deferred.
    has_server_search: bool,
}

struct Tool {
    name: String,
    definition: ToolDefinition,
    is_deferred: bool,
}

impl Toolbox {
    pub fn new(declared: Vec<AnthropicTool>, ignored: &mut IgnoredFields) -> Result<Self> {
        let mut toolbox = Self::default();
        for (index, tool) in declared.into_iter().enumerate() {
            if let Some(tool) = toolbox.translate(format!("tools[{index}]"), tool, ignored)? {
                toolbox.push(tool);
            }
        }
        Ok(toolbox)
    }

    fn push(&mut self, tool: Tool) {
        self.indices.insert(tool.name.clone(), self.tools.len());
        self.tools.push(tool);
    }

    /// Gives `None` for a server tool.
    fn translate(
        &mut self,
        field: String,
        tool: AnthropicTool,
        ignored: &mut IgnoredFields,
    ) -> Result<Option<Tool>> {
        let kind = tool.r#type.as_deref().unwrap_or("custom");
        if SERVER_TYPES.iter().any(|server| kind.starts_with(server)) {
            self.has_server_search |= kind.starts_with(SERVER_SEARCH_TYPE);
            ignored.push(field);
            return Ok(None);
        }
        if kind != "custom" {
            let advice = "describe the tool with an input_schema, and leave out its type";
            let field = format!("{field}.type");
            return Err(ApiError::unsupported(&field, kind, advice));
        }
        let name = required(tool.name, &field, "name", "a string")?;
        let parameters = required(tool.input_schema, &field, "input_schema", "an object")?;
        let function = FunctionDefinition {
            name: name.clone(),
            description: tool.description.map(Value::String),
            parameters: Some(parameters),
            strict: tool.strict,
        };
        let mut definition = ToolDefinition::from_function(0, function);
        definition.function_field = field;
        Ok(Some(Tool {
            name,
            definition,
            is_deferred: tool.defer_loading == Some(true),
        }))
    }

    /// Shows a deferred tool.
    pub fn load(&mut self, name: String) {
        self.loaded.insert(name);
    }

    /// Shows a deferred or removed tool.
    pub fn add(&mut self, name: String) {
        self.removed.remove(&name);
        self.load(name);
    }

    /// Adds a tool, or replaces the one of its name.
    pub fn define(
        &mut self,
        field: String,
        tool: AnthropicTool,
        ignored: &mut IgnoredFields,
    ) -> Result<()> {
        if let Some(tool) = self.translate(field, tool, ignored)? {
            self.add(tool.name.clone());
            match self.indices.get(&tool.name) {
                Some(&index) => self.tools[index] = tool,
                None => self.push(tool),
            }
        }
        Ok(())
    }

    pub fn remove(&mut self, name: String) {
        self.removed.insert(name);
    }

    pub fn finish(mut self, choice: &ToolChoice) -> Vec<ToolDefinition> {
        if let ToolChoice::Function { name } = choice {
            self.load(name.clone());
        }
        let can_search = !self.has_server_search && self.tools.iter().any(|tool| !tool.is_deferred);
        let is_shown = |tool: &Tool| {
            let is_hidden = tool.is_deferred && can_search && !self.loaded.contains(&tool.name);
            !is_hidden && !self.removed.contains(&tool.name)
        };
        let shown = self.tools.into_iter().filter(is_shown);
        shown.map(|tool| tool.definition).collect()
    }
}

impl AnthropicToolChoice {
    pub fn translate(self, ignored: &mut IgnoredFields) -> Result<ToolChoice> {
        if self.name.is_some() && self.r#type != Some(AnthropicToolChoiceType::Tool) {
            ignored.push("tool_choice.name");
        }
        Ok(match self.r#type {
            None | Some(AnthropicToolChoiceType::Auto) => ToolChoice::Auto,
            Some(AnthropicToolChoiceType::Any) => ToolChoice::Required,
            Some(AnthropicToolChoiceType::None) => ToolChoice::None,
            Some(AnthropicToolChoiceType::Tool) => ToolChoice::Function {
                name: required(self.name, "tool_choice", "name", "a string")?,
            },
        })
    }
}
