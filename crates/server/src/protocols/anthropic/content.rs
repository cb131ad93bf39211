//! The content blocks of the Messages API, and their translation into messages.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::tools::{AnthropicTool, Toolbox};
use crate::error::{ApiError, Result, quote, required};
use crate::request::body::{IgnoredFields, JsonObject, from_field};
use crate::request::deserialize::StringOr;
use crate::request::messages::{Content, ContentPart, ConversationMessage};

/// Claude Code starts its system prompt with a line that changes from request to request. It is
/// not meant for the model, and no prefix after it could be cached.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
const UNREADABLE_DOCUMENT: &str =
    "[This model cannot read the document. Extract its text with another tool.]";

type AnthropicContent = StringOr<Vec<AnthropicContentBlock>>;

/// Which fields a block needs depends on its type.
#[derive(Deserialize, ToSchema)]
pub struct AnthropicContentBlock {
    /// `text`, `image`, `document`, `search_result`, `thinking`, `tool_use`, `tool_result`,
    /// `tool_reference`, `tool_addition` or `tool_removal`.
    #[schema(examples("text"))]
    r#type: String,
    text: Option<String>,
    /// A search result has a string here.
    #[schema(value_type = Option<AnthropicSource>)]
    source: Option<StringOr<Box<AnthropicSource>>>,
    title: Option<String>,
    context: Option<String>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    #[schema(value_type = Option<Object>)]
    input: Option<Box<JsonObject>>,
    tool_use_id: Option<String>,
    /// A string, or a list of blocks.
    #[schema(value_type = Option<Value>)]
    content: Option<Box<Value>>,
    is_error: Option<bool>,
    tool_name: Option<String>,
    tool: Option<Box<AnthropicToolChange>>,
}

#[derive(Default, Deserialize, ToSchema)]
struct AnthropicSource {
    /// `base64`, `url`, or for a document `text` or `content`.
    r#type: Option<String>,
    url: Option<String>,
    media_type: Option<String>,
    data: Option<String>,
    content: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct AnthropicToolChange {
    name: Option<String>,
    definition: Option<AnthropicTool>,
}

/// What the messages so far add up to.
pub struct Transcript<'a> {
    pub messages: Vec<ConversationMessage>,
    pub tools: Toolbox,
    ignored: &'a mut IgnoredFields,
    /// Whether the message that is being read has had a tool result.
    has_tool_result: bool,
}

/// Gives the one text part of a string, or the blocks of a list.
fn split_content(
    content: Option<AnthropicContent>,
) -> (Vec<ContentPart>, Vec<AnthropicContentBlock>) {
    match content {
        None => (Vec::new(), Vec::new()),
        Some(StringOr::String(text)) => (vec![ContentPart::Text { text }], Vec::new()),
        Some(StringOr::Other(blocks)) => (Vec::new(), blocks),
    }
}

fn remove_billing_lines(parts: &mut Vec<ContentPart>) {
    parts.retain_mut(|part| match part {
        ContentPart::Text { text } if text.starts_with(BILLING_LINE) => {
            text.drain(..text.find('\n').map_or(text.len(), |end| end + 1));
            !text.is_empty()
        }
        _ => true,
    });
}

fn labelled(label: &str, value: Option<String>) -> Option<ContentPart> {
    let text = format!("{label}: {}", value?);
    Some(ContentPart::Text { text })
}

/// The work of a server tool, in a conversation that began on another server.
fn is_server_block(kind: &str) -> bool {
    kind.ends_with("_tool_use") || kind.ends_with("_tool_result") || kind == "mcp_tool_listing"
}

impl<'a> Transcript<'a> {
    pub fn new(tools: Toolbox, ignored: &'a mut IgnoredFields) -> Self {
        Self {
            messages: Vec::new(),
            tools,
            ignored,
            has_tool_result: false,
        }
    }

    /// Each tool result becomes a message of its own, before the message with the other blocks.
    /// Without `shows_text`, only the blocks that change the tools count.
    pub fn add_message(
        &mut self,
        role: String,
        field: &str,
        content: Option<AnthropicContent>,
        shows_text: bool,
    ) -> Result<()> {
        let (mut parts, blocks) = split_content(content);
        let mut thoughts = Vec::new();
        let mut tool_calls = Vec::new();
        self.has_tool_result = false;
        for (index, block) in blocks.into_iter().enumerate() {
            let field = &format!("{field}[{index}]");
            match block.r#type.as_str() {
                "thinking" => {
                    thoughts.push(required(block.thinking, field, "thinking", "a string")?)
                }
                "redacted_thinking" => {}
                "tool_use" => tool_calls.push((field.clone(), block)),
                "tool_result" => self.add_tool_result(field, block)?,
                "tool_addition" | "tool_removal" => self.change_tools(field, block)?,
                kind if is_server_block(kind) => self.ignored.push(field),
                _ => self.add_parts(&mut parts, field, block)?,
            }
        }
        let is_system = role == "system";
        if is_system {
            remove_billing_lines(&mut parts);
        }
        if !shows_text || (parts.is_empty() && (is_system || self.has_tool_result)) {
            return Ok(());
        }
        let mut message = ConversationMessage::new(role, Content::Parts(parts));
        for thought in thoughts {
            message.add_reasoning(thought);
        }
        // Templates may print a message's keys, so the calls always follow the reasoning.
        for (field, block) in tool_calls {
            let name = required(block.name, &field, "name", "a string")?;
            let input = required(block.input, &field, "input", "an object")?;
            let id = required(block.id, &field, "id", "a string")?;
            self.tools.load(name.clone());
            message.add_tool_call(id, name, Value::Object(*input));
        }
        self.messages.push(message);
        Ok(())
    }

    fn add_tool_result(&mut self, field: &str, block: AnthropicContentBlock) -> Result<()> {
        self.has_tool_result = true;
        let mut parts = Vec::new();
        if block.is_error == Some(true) {
            let text = "Error:".into();
            parts.push(ContentPart::Text { text });
        }
        self.add_nested(&mut parts, field, block.content.map(|content| *content))?;
        let id = required(block.tool_use_id, field, "tool_use_id", "a string")?;
        let message = ConversationMessage::tool_result(id, Content::Parts(parts));
        self.messages.push(message);
        Ok(())
    }

    fn change_tools(&mut self, field: &str, block: AnthropicContentBlock) -> Result<()> {
        let change = required(block.tool, field, "tool", "an object")?;
        let field = format!("{field}.tool");
        match (
            block.r#type == "tool_addition",
            change.definition,
            change.name,
        ) {
            (true, Some(tool), _) => {
                let field = format!("{field}.definition");
                self.tools.define(field, tool, self.ignored)?;
            }
            (true, None, Some(name)) => self.tools.add(name),
            (false, _, Some(name)) => self.tools.remove(name),
            // It names a toolset that a server runs.
            _ => self.ignored.push(field),
        }
        Ok(())
    }

    /// Adds the `content` of a block or a source.
    fn add_nested(
        &mut self,
        parts: &mut Vec<ContentPart>,
        parent: &str,
        content: Option<Value>,
    ) -> Result<()> {
        let field = format!("{parent}.content");
        let content = from_field(&field, content.unwrap_or_default(), self.ignored)?;
        let (text, blocks) = split_content(content);
        parts.extend(text);
        for (index, block) in blocks.into_iter().enumerate() {
            self.add_parts(parts, &format!("{field}[{index}]"), block)?;
        }
        Ok(())
    }

    fn add_parts(
        &mut self,
        parts: &mut Vec<ContentPart>,
        field: &str,
        block: AnthropicContentBlock,
    ) -> Result<()> {
        match block.r#type.as_str() {
            "text" => {
                let text = required(block.text, field, "text", "a string")?;
                parts.push(ContentPart::Text { text });
            }
            "image" => {
                let field = format!("{field}.source");
                let url = AnthropicSource::expect(&field, block.source)?.into_url(&field)?;
                parts.push(ContentPart::Image { field, url });
            }
            "document" => {
                parts.extend(labelled("Document", block.title));
                parts.extend(labelled("Context", block.context));
                let field = format!("{field}.source");
                let source = AnthropicSource::expect(&field, block.source)?;
                self.add_document(parts, &field, source)?;
            }
            "search_result" => {
                parts.extend(labelled("Search result", block.title));
                if let Some(StringOr::String(source)) = block.source {
                    parts.extend(labelled("Source", Some(source)));
                }
                self.add_nested(parts, field, block.content.map(|content| *content))?;
            }
            "tool_reference" => {
                let name = required(block.tool_name, field, "tool_name", "a string")?;
                let text = format!("The tool {name} can now be called.");
                parts.push(ContentPart::Text { text });
                self.tools.load(name);
            }
            other => {
                let expected =
                    "text, image, document, search_result, thinking, tool_use or tool_result";
                let field = format!("{field}.type");
                return Err(ApiError::bad_value(&field, expected, quote(other)));
            }
        }
        Ok(())
    }

    fn add_document(
        &mut self,
        parts: &mut Vec<ContentPart>,
        field: &str,
        source: AnthropicSource,
    ) -> Result<()> {
        let text = match source.r#type.as_deref() {
            Some("content") => return self.add_nested(parts, field, source.content),
            Some("text") => required(source.data, field, "data", "a string")?,
            // An agent sends a tool's result with every later request, so an error would end its
            // session.
            _ if self.has_tool_result => {
                self.ignored.push(field);
                UNREADABLE_DOCUMENT.into()
            }
            other => {
                let advice = "send the document's text, or its pages as images";
                let field = format!("{field}.type");
                return Err(ApiError::unsupported(&field, other, advice));
            }
        };
        parts.push(ContentPart::Text { text });
        Ok(())
    }
}

impl AnthropicSource {
    fn expect(field: &str, source: Option<StringOr<Box<Self>>>) -> Result<Self> {
        match source {
            Some(StringOr::Other(source)) => Ok(*source),
            Some(StringOr::String(text)) => {
                Err(ApiError::bad_value(field, "an object", quote(text)))
            }
            None => Ok(Self::default()),
        }
    }

    fn into_url(self, field: &str) -> Result<String> {
        if let Some(url) = self.url {
            return Ok(url);
        }
        let media_type = required(self.media_type, field, "media_type", "a string")?;
        let data = required(self.data, field, "data", "a string")?;
        Ok(format!("data:{media_type};base64,{data}"))
    }
}
