//! The input items of the Responses API, and their translation into messages.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::request::ResponseReasoningConfig;
use super::tools::{ToolSource, Toolbox, function_name};
use crate::error::{Result, reject, required};
use crate::request::body::{IgnoredFields, JsonObject, from_field};
use crate::request::messages::{Content, ContentPart, ContentPartParam, ConversationMessage};

/// Which fields an item needs depends on its type.
#[derive(Deserialize, ToSchema)]
pub struct ResponseInputItem {
    r#type: Option<ResponseInputItemType>,
    id: Option<String>,
    #[schema(examples("user"))]
    role: Option<String>,
    /// A string, or a list of parts.
    content: Option<Value>,
    summary: Option<Vec<ContentPartParam>>,
    call_id: Option<String>,
    name: Option<String>,
    namespace: Option<String>,
    /// A function's are JSON in a string.
    arguments: Option<Value>,
    input: Option<String>,
    #[schema(value_type = Option<Object>)]
    action: Option<Value>,
    #[schema(value_type = Option<Object>)]
    operation: Option<Value>,
    /// A string, or a list of parts.
    output: Option<Value>,
    status: Option<String>,
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Value>,
    reasoning: Option<ResponseReasoningConfig>,
    #[schema(ignore)]
    text: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum ResponseInputItemType {
    Message,
    Reasoning,
    ItemReference,
    FunctionCall,
    FunctionCallOutput,
    CustomToolCall,
    CustomToolCallOutput,
    LocalShellCall,
    LocalShellCallOutput,
    ShellCall,
    ShellCallOutput,
    ApplyPatchCall,
    ApplyPatchCallOutput,
    ToolSearchCall,
    ToolSearchOutput,
    AdditionalTools,
    AgentMessage,
    ConfigurationUpdate,
    WebSearchCall,
    FileSearchCall,
    CodeInterpreterCall,
    ImageGenerationCall,
    McpCall,
    McpListTools,
}

/// What one command of a `shell_call` gave.
#[derive(Deserialize)]
struct ShellOutput {
    stdout: Option<String>,
    stderr: Option<String>,
    outcome: ShellOutcome,
}

#[derive(Deserialize)]
struct ShellOutcome {
    /// Absent after a timeout.
    exit_code: Option<i64>,
}

/// A part of a message from another agent.
#[derive(Deserialize)]
struct AgentMessagePart {
    text: Option<String>,
    /// What the sender's model wrote. Only OpenAI's servers encrypt it.
    encrypted_content: Option<String>,
}

/// What the items so far add up to. Consecutive items of reasoning, text and calls merge into one
/// assistant message.
#[derive(Default)]
pub struct Transcript {
    pub messages: Vec<ConversationMessage>,
    pub tools: Toolbox,
    /// From the last `configuration_update`.
    pub reasoning_effort: Option<String>,
    /// Whether an item has given the last message its content.
    last_has_content: bool,
}

/// Clients send earlier output back with all its keys, so unknown ones are not reported.
fn typed<T: serde::de::DeserializeOwned>(
    field: &str,
    key: &str,
    value: Option<Value>,
) -> Result<T> {
    let field = format!("{field}.{key}");
    from_field(
        &field,
        value.unwrap_or_default(),
        &mut IgnoredFields::default(),
    )
}

impl Transcript {
    pub fn push(&mut self, message: ConversationMessage) {
        self.messages.push(message);
        self.last_has_content = true;
    }

    /// References must have been resolved.
    pub fn add_items(
        &mut self,
        field: &str,
        items: Vec<JsonObject>,
        ignored: &mut IgnoredFields,
    ) -> Result<()> {
        for (index, item) in items.into_iter().enumerate() {
            let field = format!("{field}[{index}]");
            let item = from_field(&field, item.into(), &mut IgnoredFields::default())?;
            self.add_item(&field, item, ignored)?;
        }
        Ok(())
    }

    fn add_item(
        &mut self,
        field: &str,
        mut item: ResponseInputItem,
        ignored: &mut IgnoredFields,
    ) -> Result<()> {
        use ResponseInputItemType as Type;
        match item.r#type.unwrap_or(Type::Message) {
            Type::Message | Type::ItemReference => self.add_message(field, item, ignored),
            Type::Reasoning => self.add_reasoning(field, item),
            Type::FunctionCall => {
                let arguments: String = typed(field, "arguments", item.arguments.take())?;
                self.add_named_call(field, item, arguments.into())
            }
            Type::CustomToolCall => {
                let input = required(item.input.take(), field, "input", "a string")?;
                self.add_named_call(field, item, json!({"input": input}))
            }
            Type::LocalShellCall => {
                let mut action: JsonObject = typed(field, "action", item.action.take())?;
                action.retain(|key, value| key != "type" && *value != json!({}));
                self.add_builtin_call(field, item, "local_shell", action)
            }
            Type::ShellCall => {
                let action = typed(field, "action", item.action.take())?;
                self.add_builtin_call(field, item, "shell", action)
            }
            Type::ApplyPatchCall => {
                let operation = typed(field, "operation", item.operation.take())?;
                self.add_builtin_call(field, item, "apply_patch", operation)
            }
            Type::ToolSearchCall => {
                let arguments = typed(field, "arguments", item.arguments.take())?;
                // A search that a server ran has no call_id, and no place in the messages.
                if item.call_id.is_none() {
                    return Ok(());
                }
                self.add_builtin_call(field, item, "tool_search", arguments)
            }
            Type::FunctionCallOutput | Type::CustomToolCallOutput => {
                let output = typed(field, "output", item.output)?;
                let content =
                    Content::translate(&format!("{field}.output"), "tool", output, ignored)?;
                if item.call_id.is_none() && item.name.is_some() {
                    // A tool's notice that answers no call, which templates have no place for.
                    self.push(ConversationMessage::new("user", content));
                    return Ok(());
                }
                self.add_result(field, item.call_id, content)
            }
            Type::LocalShellCallOutput => {
                let text = typed(field, "output", item.output)?;
                self.add_result(field, item.call_id.or(item.id), Content::Text(text))
            }
            Type::ShellCallOutput => {
                let outputs: Vec<ShellOutput> = typed(field, "output", item.output)?;
                let texts: Vec<String> = outputs.into_iter().map(ShellOutput::text).collect();
                self.add_result(field, item.call_id, Content::Text(texts.join("\n\n")))
            }
            Type::ApplyPatchCallOutput => {
                let output: Option<String> = typed(field, "output", item.output)?;
                let lines: Vec<String> = item.status.into_iter().chain(output).collect();
                self.add_result(field, item.call_id, Content::Text(lines.join("\n")))
            }
            Type::ToolSearchOutput => {
                let names = self.load_tools(field, item.tools, ignored)?;
                if item.call_id.is_none() {
                    return Ok(());
                }
                let text = match &names[..] {
                    [] => "No tool was found.".into(),
                    names => format!("These tools can now be called: {}", names.join(", ")),
                };
                self.add_result(field, item.call_id, Content::Text(text))
            }
            Type::AdditionalTools => self.load_tools(field, item.tools, ignored).map(drop),
            Type::AgentMessage => {
                let parts: Vec<AgentMessagePart> = typed(field, "content", item.content)?;
                let texts = parts
                    .into_iter()
                    .filter_map(|part| part.text.or(part.encrypted_content));
                let parts = texts.map(|text| ContentPart::Text { text }).collect();
                self.push(ConversationMessage::new("user", Content::Parts(parts)));
                Ok(())
            }
            Type::ConfigurationUpdate => {
                let advice = "set it in the request";
                reject(&format!("{field}.tools"), &item.tools, advice)?;
                reject(&format!("{field}.text"), &item.text, advice)?;
                let effort = item.reasoning.and_then(|reasoning| reasoning.effort);
                self.reasoning_effort = effort.or(self.reasoning_effort.take());
                Ok(())
            }
            // The work of hosted tools, in a conversation that began on another server.
            Type::WebSearchCall
            | Type::FileSearchCall
            | Type::CodeInterpreterCall
            | Type::ImageGenerationCall
            | Type::McpCall
            | Type::McpListTools => {
                ignored.push(field);
                Ok(())
            }
        }
    }

    /// The last message, if it is the assistant's and `can_merge`, or else a new one. One with calls
    /// always merges, since their results must come right after it.
    fn assistant_message(&mut self, can_merge: bool) -> &mut ConversationMessage {
        let merges = |last: &ConversationMessage| {
            last.role == "assistant" && (can_merge || last.has_tool_calls())
        };
        if !self.messages.last().is_some_and(merges) {
            self.push(ConversationMessage::new(
                "assistant",
                Content::Text(String::new()),
            ));
            self.last_has_content = false;
        }
        let last = self.messages.len() - 1;
        &mut self.messages[last]
    }

    fn add_message(
        &mut self,
        field: &str,
        item: ResponseInputItem,
        ignored: &mut IgnoredFields,
    ) -> Result<()> {
        let role = required(item.role, field, "role", "a string")?;
        let is_assistant_text = role == "assistant" && item.content.is_some();
        let content = typed(field, "content", item.content)?;
        let content = Content::translate(&format!("{field}.content"), &role, content, ignored)?;
        if is_assistant_text {
            let message = self.assistant_message(!self.last_has_content);
            message.content.append(content);
            self.last_has_content = true;
        } else {
            self.push(ConversationMessage::new(role, content));
        }
        Ok(())
    }

    /// Its text is the parts of its content, or else of its summary, one a line.
    fn add_reasoning(&mut self, field: &str, item: ResponseInputItem) -> Result<()> {
        let content: Option<Vec<ContentPartParam>> = typed(field, "content", item.content)?;
        let (key, parts) = match content.filter(|parts| !parts.is_empty()) {
            Some(parts) => ("content", parts),
            None => ("summary", item.summary.unwrap_or_default()),
        };
        let mut texts = Vec::new();
        for (index, part) in parts.into_iter().enumerate() {
            let field = format!("{field}.{key}[{index}]");
            texts.push(required(part.into_text(), &field, "text", "a string")?);
        }
        let has_reasoning = self
            .messages
            .last()
            .is_some_and(ConversationMessage::has_reasoning);
        self.assistant_message(!self.last_has_content && !has_reasoning)
            .add_reasoning(texts.join("\n"));
        Ok(())
    }

    fn add_named_call(
        &mut self,
        field: &str,
        item: ResponseInputItem,
        arguments: Value,
    ) -> Result<()> {
        let name = required(item.name, field, "name", "a string")?;
        let id = required(item.call_id, field, "call_id", "a string")?;
        let name = function_name(item.namespace.as_deref(), &name);
        self.assistant_message(true)
            .add_tool_call(id, name, arguments);
        Ok(())
    }

    fn add_builtin_call(
        &mut self,
        field: &str,
        mut item: ResponseInputItem,
        name: &str,
        mut arguments: JsonObject,
    ) -> Result<()> {
        arguments.retain(|_, value| !value.is_null());
        item.name = Some(name.into());
        self.add_named_call(field, item, arguments.into())
    }

    fn add_result(&mut self, field: &str, call_id: Option<String>, content: Content) -> Result<()> {
        let id = required(call_id, field, "call_id", "a string")?;
        self.push(ConversationMessage::tool_result(id, content));
        Ok(())
    }

    fn load_tools(
        &mut self,
        field: &str,
        tools: Option<Value>,
        ignored: &mut IgnoredFields,
    ) -> Result<Vec<String>> {
        let tools = typed(field, "tools", tools)?;
        self.tools
            .add(&format!("{field}.tools"), tools, ToolSource::Input, ignored)
    }
}

impl ShellOutput {
    fn text(self) -> String {
        let outcome = match self.outcome.exit_code {
            Some(code) => format!("Exit code: {code}"),
            None => "Timed out".into(),
        };
        let streams = [self.stdout, self.stderr].into_iter().flatten();
        let mut lines: Vec<String> = streams.filter(|text| !text.is_empty()).collect();
        lines.push(outcome);
        lines.join("\n")
    }
}
