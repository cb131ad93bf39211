//! The tools of the Responses API. A chat template knows only functions, so each tool that the
//! client runs is shown to the model as one.

use std::collections::{HashMap, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, Result, quote, required};
use crate::request::body::{IgnoredFields, JsonObject, from_field};
use crate::request::tools::{ToolChoice, ToolDefinition};

/// Its members are called by their bare names.
const DEFAULT_NAMESPACE: &str = "functions";
/// Each member's name repeats it.
const MAX_NAMESPACE_BYTES: usize = 128;
/// The types that OpenAI's servers run. Some also have dated or preview versions.
const HOSTED_TYPES: [&str; 7] = [
    "web_search",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
];

/// Which fields a tool needs depends on its type.
#[derive(Deserialize, ToSchema)]
pub struct ResponseTool {
    /// `function`, `custom`, `namespace`, `local_shell`, `shell`, `apply_patch` or `tool_search`.
    /// A hosted tool, such as `web_search`, has no effect.
    #[serde(rename = "type")]
    #[schema(examples("function"))]
    _type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[schema(value_type = Option<Object>)]
    parameters: Option<JsonObject>,
    #[serde(rename = "strict")]
    _strict: Option<bool>,
    /// Hides the tool until a `tool_search_output` lists it.
    #[serde(rename = "defer_loading")]
    _defer_loading: Option<bool>,
    format: Option<CustomToolFormat>,
    /// A namespace's members.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<JsonObject>>,
}

/// The model is shown a grammar, but is not held to it.
#[derive(Deserialize, ToSchema)]
struct CustomToolFormat {
    syntax: Option<String>,
    definition: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolKind {
    Function,
    Custom,
    LocalShell,
    Shell,
    ApplyPatch,
    ToolSearch,
}

/// What the client calls a tool.
pub struct ToolIdentity {
    pub kind: ToolKind,
    pub name: String,
    pub namespace: Option<String>,
}

/// By the names that the model calls them.
pub type ToolIdentities = HashMap<String, ToolIdentity>;

/// A request's tools, and those that its input loads.
#[derive(Default)]
pub struct Toolbox {
    tools: Vec<Tool>,
    indices: HashMap<String, usize>,
}

struct Tool {
    function_name: String,
    identity: ToolIdentity,
    definition: ToolDefinition,
    is_deferred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ToolSource {
    Request,
    /// An item of the input. It may repeat a tool, and none of its tools is deferred.
    Input,
}

struct Namespace {
    name: String,
    /// Only the first member shows it, since it may be long.
    description: Option<String>,
}

/// The name that the model calls a tool by. It is the same as in vLLM.
pub fn function_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("" | DEFAULT_NAMESPACE) => name.into(),
        Some(namespace) => format!("{namespace}__{name}"),
    }
}

impl Toolbox {
    /// Gives the names that the model calls them by.
    pub fn add(
        &mut self,
        field: &str,
        tools: Vec<JsonObject>,
        source: ToolSource,
        ignored: &mut IgnoredFields,
    ) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for (index, json) in tools.into_iter().enumerate() {
            for tool in translate_tool(format!("{field}[{index}]"), json, ignored)? {
                names.push(tool.function_name.clone());
                self.insert(tool, source)?;
            }
        }
        Ok(names)
    }

    fn insert(&mut self, mut tool: Tool, source: ToolSource) -> Result<()> {
        tool.is_deferred &= source == ToolSource::Request;
        match self.indices.get(&tool.function_name) {
            Some(&index) if source == ToolSource::Input => self.tools[index] = tool,
            Some(_) => {
                let field = format!("{}.name", tool.definition.function_field);
                let found = quote(tool.function_name);
                return Err(ApiError::bad_value(&field, "unique", found));
            }
            None => {
                let index = self.tools.len();
                self.indices.insert(tool.function_name.clone(), index);
                self.tools.push(tool);
            }
        }
        Ok(())
    }

    /// The tools that the model is shown, and what `tool_choice` asks of it.
    pub fn finish(
        self,
        mut choice: Value,
    ) -> Result<(Vec<ToolDefinition>, ToolChoice, ToolIdentities)> {
        let chosen = chosen_name(&choice);
        let allowed = rename_allowed_tools(&mut choice);
        let is_search = |tool: &Tool| tool.identity.kind == ToolKind::ToolSearch;
        let can_search = self.tools.iter().any(is_search);
        let mut definitions = Vec::new();
        let mut identities = HashMap::new();
        for tool in self.tools {
            let name = &tool.function_name;
            let is_chosen = chosen.as_ref() == Some(name) || allowed.contains(name);
            // Without a search, nothing could load a deferred tool.
            if !tool.is_deferred || !can_search || is_chosen {
                definitions.push(tool.definition);
                identities.insert(tool.function_name, tool.identity);
            }
        }
        let choice = ToolChoice::parse(&choice, chosen.as_deref())?;
        Ok((definitions, choice, identities))
    }
}

/// The function that stands for the tool that `choice` names.
fn chosen_name(choice: &Value) -> Option<String> {
    if let Some(kind @ ("local_shell" | "shell" | "apply_patch" | "tool_search")) =
        choice["type"].as_str()
    {
        return Some(kind.into());
    }
    let name = match choice["type"].as_str() {
        Some("function" | "custom") if choice["name"].is_string() => &choice["name"],
        _ => &choice["function"]["name"],
    };
    Some(function_name(choice["namespace"].as_str(), name.as_str()?))
}

/// Makes `allowed_tools` list the functions that stand for its tools, and gives their names.
fn rename_allowed_tools(choice: &mut Value) -> HashSet<String> {
    let mut names = HashSet::new();
    if let Some(Value::Array(tools)) = choice.get_mut("tools") {
        tools.retain(|tool| !tool["type"].as_str().is_some_and(is_hosted_type));
        for tool in tools {
            if let Some(name) = chosen_name(tool) {
                *tool = json!({"name": name});
                names.insert(name);
            }
        }
    }
    names
}

fn is_hosted_type(kind: &str) -> bool {
    HOSTED_TYPES.iter().any(|hosted| kind.starts_with(hosted))
}

fn is_hosted(json: &JsonObject) -> bool {
    let field = |key| json.get(key).unwrap_or(&Value::Null);
    match field("type").as_str() {
        Some("tool_search") => field("execution") != "client",
        Some("shell") => {
            let environment = field("environment")["type"].as_str();
            environment.is_some_and(|kind| kind != "local")
        }
        Some(kind) => is_hosted_type(kind),
        None => false,
    }
}

fn typed(field: &str, json: JsonObject) -> Result<ResponseTool> {
    from_field(field, json.into(), &mut IgnoredFields::default())
}

/// A namespace gives its members, and a hosted tool gives none.
fn translate_tool(
    field: String,
    json: JsonObject,
    ignored: &mut IgnoredFields,
) -> Result<Vec<Tool>> {
    if is_hosted(&json) {
        ignored.push(field);
        return Ok(Vec::new());
    }
    if json.get("type").is_none_or(|kind| kind != "namespace") {
        return Ok(vec![Tool::new(field, json, None, ignored)?]);
    }
    let tool = typed(&field, json)?;
    let mut namespace = Namespace {
        name: required(tool.name, &field, "name", "a string")?,
        description: tool.description.filter(|text| !text.is_empty()),
    };
    if namespace.name.len() > MAX_NAMESPACE_BYTES {
        let expected = format_args!("at most {MAX_NAMESPACE_BYTES} bytes");
        let field = format!("{field}.name");
        return Err(ApiError::bad_value(&field, expected, namespace.name.len()));
    }
    let mut members = Vec::new();
    let listed = required(tool.tools, &field, "tools", "a list")?;
    for (index, json) in listed.into_iter().enumerate() {
        let field = format!("{field}.tools[{index}]");
        members.push(Tool::new(field, json, Some(&mut namespace), ignored)?);
    }
    Ok(members)
}

impl Tool {
    fn new(
        field: String,
        mut json: JsonObject,
        namespace: Option<&mut Namespace>,
        ignored: &mut IgnoredFields,
    ) -> Result<Self> {
        json.retain(|_, value| !value.is_null());
        let is_deferred = json.shift_remove("defer_loading") == Some(true.into());
        let kind = json.shift_remove("type").unwrap_or("function".into());
        let (kind, mut function) = match (kind.as_str(), &namespace) {
            (Some("function"), _) => (ToolKind::Function, json.into()),
            (Some("custom"), _) => (ToolKind::Custom, custom(&field, json, ignored)?),
            (Some("local_shell"), None) => (ToolKind::LocalShell, local_shell()),
            (Some("shell"), None) => (ToolKind::Shell, shell()),
            (Some("apply_patch"), None) => (ToolKind::ApplyPatch, apply_patch()),
            (Some("tool_search"), None) => {
                (ToolKind::ToolSearch, tool_search(typed(&field, json)?))
            }
            _ => {
                let advice = "describe the tool as a function";
                let field = format!("{field}.type");
                return Err(ApiError::unsupported(&field, kind, advice));
            }
        };
        let Some(name) = function["name"].as_str() else {
            let field = format!("{field}.name");
            let found = quote(&function["name"]);
            return Err(ApiError::bad_value(&field, "a string", found));
        };
        let identity = ToolIdentity {
            kind,
            name: name.into(),
            namespace: namespace.as_ref().map(|namespace| namespace.name.clone()),
        };
        let function_name = function_name(identity.namespace.as_deref(), name);
        function["name"] = function_name.as_str().into();
        if let Some(shared) = namespace.and_then(|namespace| namespace.description.take()) {
            let own = function["description"].as_str().unwrap_or_default();
            function["description"] = format!("{shared}\n\n{own}").trim_end().into();
        }
        let mut definition = ToolDefinition::from_function(0, function);
        definition.function_field = field;
        Ok(Self {
            function_name,
            identity,
            definition,
            is_deferred,
        })
    }
}

fn function(name: &str, description: &str, properties: Value, required: &[&str]) -> Value {
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    json!({"name": name, "description": description, "parameters": parameters})
}

/// Its free-form input is the function's one argument.
fn custom(field: &str, json: JsonObject, ignored: &mut IgnoredFields) -> Result<Value> {
    let tool = typed(field, json)?;
    let mut about_input = "The tool's whole input, as plain text.".to_owned();
    if let Some(format) = tool.format
        && let Some(definition) = format.definition
    {
        let syntax = format.syntax.unwrap_or("lark".into());
        about_input += &format!(" It must match this {syntax} grammar:\n{definition}");
        ignored.push(format!("{field}.format"));
    }
    let name = required(tool.name, field, "name", "a string")?;
    let description = tool.description.unwrap_or_default();
    let properties = json!({"input": {"type": "string", "description": about_input}});
    Ok(function(&name, &description, properties, &["input"]))
}

fn strings(description: &str) -> Value {
    json!({"type": "array", "items": {"type": "string"}, "description": description})
}

fn local_shell() -> Value {
    let properties = json!({
        "command": strings("The program and its arguments."),
        "working_directory": {"type": "string"},
        "timeout_ms": {"type": "integer"},
    });
    let description = "Runs a program, and returns its output.";
    function("local_shell", description, properties, &["command"])
}

fn shell() -> Value {
    let properties = json!({
        "commands": strings("Command lines, which run in order."),
        "timeout_ms": {"type": "integer"},
        "max_output_length": {"type": "integer"},
    });
    let description = "Runs shell commands, and returns their output.";
    function("shell", description, properties, &["commands"])
}

fn apply_patch() -> Value {
    let about_diff = "To create a file, its lines, each after a +. To update one, hunks that start \
        with a line @@, in which each line follows a space (kept), a - (removed) or a + (added).";
    let properties = json!({
        "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
        "path": {"type": "string"},
        "diff": {"type": "string", "description": about_diff},
    });
    let description = "Creates, updates or deletes one file.";
    function("apply_patch", description, properties, &["type", "path"])
}

fn tool_search(tool: ResponseTool) -> Value {
    let description = tool.description.as_deref();
    let description = description.unwrap_or("Finds more tools, and makes them available.");
    let properties = json!({"query": {"type": "string"}});
    let mut function = function("tool_search", description, properties, &["query"]);
    if let Some(parameters) = tool.parameters {
        function["parameters"] = parameters.into();
    }
    function
}
