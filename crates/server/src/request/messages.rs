//! Chat messages: OpenAI's content parts, the protocol-neutral message, and the JSON that a chat
//! template reads.

use checkpoint::count_json_values;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::body::{IgnoredFields, JsonObject};
use super::context::RequestContext;
use super::deserialize::StringOr;
use crate::error::{ApiError, Result, quote, required};
use crate::footprint::MAX_JSON_VALUES;

#[derive(Deserialize, ToSchema)]
pub struct ChatCompletionMessage {
    #[schema(value_type = String, examples("user"))]
    role: Option<String>,
    #[schema(inline)]
    content: Option<StringOr<Vec<ContentPartParam>>>,
    /// All else, such as `name`, `reasoning` and `tool_calls`, is for the template.
    #[serde(flatten)]
    #[schema(ignore)]
    extra: JsonObject,
}

#[derive(Deserialize, ToSchema)]
struct ChatCompletionContentPart {
    /// `text`, `image_url` or `refusal`, or the Responses API's names for them.
    #[schema(examples("text"))]
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    #[schema(inline)]
    image_url: Option<StringOr<ImageUrl>>,
    #[serde(flatten)]
    #[schema(ignore)]
    extra: JsonObject,
}

/// A part, or the text of one.
#[derive(Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(value_type = ChatCompletionContentPart)]
pub struct ContentPartParam(StringOr<Box<ChatCompletionContentPart>>);

#[derive(Deserialize, ToSchema)]
struct ImageUrl {
    #[schema(value_type = String)]
    url: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    extra: JsonObject,
}

/// A message in any protocol.
pub struct ConversationMessage {
    pub role: String,
    pub content: Content,
    /// The keys beside `role` and `content`. Templates may print them, so they keep their order.
    pub extra: JsonObject,
}

pub enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

/// It serializes as a template reads it.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentPart {
    Text {
        text: String,
    },
    Image {
        /// Where the request has it.
        #[serde(skip)]
        field: String,
        #[serde(skip)]
        url: String,
    },
}

/// An earlier tool call, as a template reads it.
#[derive(Serialize)]
struct PastToolCall {
    id: String,
    r#type: &'static str,
    function: PastFunctionCall,
}

#[derive(Serialize)]
struct PastFunctionCall {
    name: String,
    arguments: Value,
}

impl ChatCompletionMessage {
    pub fn translate(
        mut self,
        field: &str,
        ignored: &mut IgnoredFields,
    ) -> Result<ConversationMessage> {
        let role = required(self.role, field, "role", "a string")?;
        let mut content =
            Content::translate(&format!("{field}.content"), &role, self.content, ignored)?;
        if let Some(Value::String(refusal)) = self.extra.get("refusal")
            && role == "assistant"
            && content.text().is_empty()
        {
            content = Content::Text(refusal.clone());
        }
        self.extra.retain(|_, value| !value.is_null());
        Ok(ConversationMessage {
            role,
            content,
            extra: self.extra,
        })
    }
}

impl ContentPartParam {
    /// Its `text`, whatever its type.
    pub fn into_text(self) -> Option<String> {
        match self.0 {
            StringOr::String(text) => Some(text),
            StringOr::Other(part) => part.text,
        }
    }
}

impl ChatCompletionContentPart {
    fn translate(self, field: &str, ignored: &mut IgnoredFields) -> Result<ContentPart> {
        let text = match self.r#type.as_deref() {
            Some("image_url" | "input_image") => return self.translate_image(field, ignored),
            None if self.image_url.is_some() => return self.translate_image(field, ignored),
            None => None,
            Some("text" | "input_text" | "output_text") => self.text,
            Some("refusal") => self.refusal,
            Some(other) => {
                let field = format!("{field}.type");
                return Err(ApiError::bad_value(
                    &field,
                    "text or image_url",
                    quote(other),
                ));
            }
        };
        let Some(text) = text else {
            let expected = r#"a part such as {"type": "text", "text": "…"}"#;
            return Err(ApiError::bad_value(
                field,
                expected,
                "one without its type or text",
            ));
        };
        Ok(ContentPart::Text { text })
    }

    fn translate_image(self, part_field: &str, ignored: &mut IgnoredFields) -> Result<ContentPart> {
        let field = format!("{part_field}.image_url");
        let url = match self.image_url {
            None => None,
            Some(StringOr::String(url)) => Some(url),
            Some(StringOr::Other(image_url)) => {
                report_image_options(&field, image_url.extra, ignored);
                image_url.url
            }
        };
        report_image_options(part_field, self.extra, ignored);
        let url = required(url, &field, "url", "a string")?;
        Ok(ContentPart::Image { field, url })
    }
}

fn report_image_options(field: &str, options: JsonObject, ignored: &mut IgnoredFields) {
    for (key, value) in options {
        let is_default = value.is_null() || (key == "detail" && value == "auto");
        if !is_default {
            ignored.push(format!("{field}.{key}"));
        }
    }
}

impl Content {
    pub fn append(&mut self, more: Self) {
        if matches!(self, Self::Text(text) if text.is_empty()) {
            *self = more;
            return;
        }
        let into_parts = |content| match content {
            Self::Text(text) => vec![ContentPart::Text { text }],
            Self::Parts(parts) => parts,
        };
        let mut parts = into_parts(std::mem::replace(self, Self::Parts(Vec::new())));
        parts.extend(into_parts(more));
        *self = Self::Parts(parts);
    }

    /// From OpenAI's format, in which only the assistant and tools may leave it out.
    pub fn translate(
        field: &str,
        role: &str,
        content: Option<StringOr<Vec<ContentPartParam>>>,
        ignored: &mut IgnoredFields,
    ) -> Result<Self> {
        match content {
            Some(StringOr::String(text)) => Ok(Self::Text(text)),
            Some(StringOr::Other(params)) => {
                let mut parts = Vec::with_capacity(params.len());
                for (index, ContentPartParam(param)) in params.into_iter().enumerate() {
                    parts.push(match param {
                        StringOr::String(text) => ContentPart::Text { text },
                        StringOr::Other(part) => {
                            part.translate(&format!("{field}[{index}]"), ignored)?
                        }
                    });
                }
                Ok(Self::Parts(parts))
            }
            None if role == "assistant" || role == "tool" => Ok(Self::Parts(Vec::new())),
            None => Err(ApiError::bad_value(
                field,
                "a string or a list of parts",
                "nothing",
            )),
        }
    }

    /// Its text parts, one a line.
    pub fn text(&self) -> String {
        let parts = match self {
            Self::Text(text) => return text.clone(),
            Self::Parts(parts) => parts,
        };
        let texts = parts.iter().filter_map(|part| match part {
            ContentPart::Text { text } => Some(text.as_str()),
            ContentPart::Image { .. } => None,
        });
        texts.collect::<Vec<_>>().join("\n")
    }
}

impl ConversationMessage {
    pub fn new(role: impl Into<String>, content: Content) -> Self {
        Self {
            role: role.into(),
            content,
            extra: JsonObject::new(),
        }
    }

    pub fn tool_result(tool_call_id: String, content: Content) -> Self {
        let mut message = Self::new("tool", content);
        message
            .extra
            .insert("tool_call_id".into(), tool_call_id.into());
        message
    }

    pub fn has_reasoning(&self) -> bool {
        self.extra.contains_key("reasoning")
    }

    pub fn has_tool_calls(&self) -> bool {
        self.extra.contains_key("tool_calls")
    }

    pub fn add_reasoning(&mut self, text: String) {
        match self.extra.get_mut("reasoning") {
            Some(Value::String(earlier)) => earlier.extend(["\n", &text]),
            _ => drop(self.extra.insert("reasoning".into(), text.into())),
        }
    }

    /// `arguments` is an object, or the text of one.
    pub fn add_tool_call(&mut self, id: String, name: String, arguments: Value) {
        let call = PastToolCall {
            id,
            r#type: "function",
            function: PastFunctionCall { name, arguments },
        };
        let calls = self
            .extra
            .entry("tool_calls")
            .or_insert(Value::Array(Vec::new()));
        if let Value::Array(calls) = calls {
            calls.push(serde_json::to_value(call).unwrap_or_default());
        }
    }

    pub fn image_urls(&self) -> impl Iterator<Item = &str> {
        let parts = match &self.content {
            Content::Text(_) => &[][..],
            Content::Parts(parts) => parts,
        };
        parts.iter().filter_map(|part| match part {
            ContentPart::Image { url, .. } => Some(url.as_str()),
            ContentPart::Text { .. } => None,
        })
    }
}

/// A tool as vLLM gives it to a template, which may print it: these keys, in this order.
pub fn template_tool(mut tool: JsonObject) -> Value {
    let mut given = match tool.remove("function") {
        Some(Value::Object(function)) => function,
        _ => return tool.into(),
    };
    let defers = tool
        .remove("defer_loading")
        .filter(|value| !value.is_null());
    if let Some(defers) = &defers {
        given.entry("defer_loading").or_insert(defers.clone());
    }
    let mut function = JsonObject::new();
    for key in [
        "name",
        "description",
        "parameters",
        "strict",
        "defer_loading",
    ] {
        let value = given.remove(key).unwrap_or_default();
        if !value.is_null() || matches!(key, "description" | "parameters") {
            function.insert(key.into(), value);
        }
    }
    let mut tool = json!({"type": "function"});
    tool["function"] = function.into();
    if let Some(defers) = defers {
        tool["defer_loading"] = defers;
    }
    tool
}

/// Writes messages as a template reads them, and collects their images.
pub struct TemplateMessages {
    /// The field that holds the messages.
    field: &'static str,
    pub messages: Vec<Value>,
    /// Each image's field and URL.
    pub image_urls: Vec<(String, String)>,
    /// JSON values within the text of tool calls' arguments, which the body's count cannot see.
    argument_values: usize,
}

impl TemplateMessages {
    pub fn new(field: &'static str) -> Self {
        Self {
            field,
            messages: Vec::new(),
            image_urls: Vec::new(),
            argument_values: 0,
        }
    }

    pub fn push(&mut self, context: &RequestContext, message: ConversationMessage) -> Result<()> {
        let content = match message.content {
            Content::Text(text) => text.into(),
            Content::Parts(parts) => parts.into_iter().map(|part| self.part(part)).collect(),
        };
        let mut json = JsonObject::new();
        json.insert("role".into(), message.role.into());
        json.insert("content".into(), content);
        json.extend(message.extra);
        if let Some(Value::Array(calls)) = json.get_mut("tool_calls") {
            for call in calls {
                if let Some(Value::Object(function)) = call.get_mut("function") {
                    self.parse_arguments(
                        context,
                        function.entry("arguments").or_insert(Value::Null),
                    )?;
                }
            }
        }
        self.messages.push(json.into());
        Ok(())
    }

    fn part(&mut self, part: ContentPart) -> Value {
        let json = serde_json::to_value(&part).unwrap_or_default();
        if let ContentPart::Image { field, url } = part {
            self.image_urls.push((field, url));
        }
        json
    }

    /// Clients send arguments as text, and templates expect an object. Anything else becomes an
    /// empty one, as in vLLM: an error would repeat on every later turn.
    fn parse_arguments(&mut self, context: &RequestContext, arguments: &mut Value) -> Result<()> {
        if arguments.is_object() {
            return Ok(());
        }
        let text = arguments.as_str().unwrap_or_default();
        self.argument_values += count_json_values(text.as_bytes());
        if self.argument_values > MAX_JSON_VALUES {
            let expected = format_args!("tool calls with at most {MAX_JSON_VALUES} JSON values");
            return Err(ApiError::bad_value(
                self.field,
                expected,
                self.argument_values,
            ));
        }
        let parsed = context
            .parse_json(self.field, text)?
            .filter(Value::is_object);
        *arguments = parsed.unwrap_or_else(|| json!({}));
        Ok(())
    }
}
