//! Chat templates: loading one, probing what it supports, and rendering a conversation.

use budget::Budget;
use checkpoint::Folder;
use ops::{Result, bail, error};
use serde_json::{Map, Value, json};

use crate::messages::{ContentFormat, MessageSupport, fill_gaps};
use crate::renderer::Renderer;
use crate::{Formats, Tokenizer, format, mistral_chat, tools};

/// Text that no template or user writes, so that it can be found in a rendered prompt.
const MARKER: &str = "TOKENMILL7MARK4E1F";

/// A conversation to render.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Objects with a `role`, and a `content` that is a string or a list of parts: text, or
    /// `{"type": "image"}`.
    pub messages: Vec<Value>,
    pub add_generation_prompt: bool,
    /// Leave the last message open, for the model to continue.
    pub continue_final_message: bool,
    /// Whether `tools` must reach the model even if the template leaves them out.
    pub may_call_tools: bool,
    /// `chat_template_kwargs`, such as `tools` and `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Overrides the template's.
    pub content_format: Option<ContentFormat>,
    /// Whether to keep every message, and the prefix of the last turn's prompt, even where vLLM's
    /// chat completions would not.
    pub is_agent: bool,
}

pub struct ChatTemplate {
    renderer: Renderer,
    source: String,
    special_tokens: Map<String, Value>,
    messages: MessageSupport,
    supports_tools: bool,
    formats: Formats,
    /// The template named `tool_use`, which transformers uses for a chat with tools. If it is
    /// broken, only those chats fail.
    tool_use: Option<Box<Result<Self>>>,
}

impl ChatTemplate {
    /// The folder's own template, or else the one that Mistral's tokenizer file implies.
    pub fn load(folder: &Folder, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let mistral = tokenizer.mistral_chat.as_ref();
        let own = match mistral {
            Some(chat) if chat.overrides_template => None,
            _ => Self::load_default(folder, tokenizer)?,
        };
        let Some(template) = own else {
            let has_think = tokenizer.special_id("[THINK]").is_some();
            let implied = |chat| Self::new(&mistral_chat::template(chat, has_think)?, tokenizer);
            return mistral.map(implied).transpose();
        };
        let tool_use = Self::load_named(folder, tokenizer, "tool_use")
            .transpose()
            .map(Box::new);
        Ok(Some(Self {
            tool_use,
            ..template
        }))
    }

    pub fn load_named(folder: &Folder, tokenizer: &Tokenizer, name: &str) -> Result<Option<Self>> {
        if name == "default" {
            return Self::load_default(folder, tokenizer);
        }
        match crate::tokenizer_config::named_template(folder, &tokenizer.config, name)? {
            Some(source) => Self::new(&source, tokenizer).map(Some),
            None => Ok(None),
        }
    }

    fn load_default(folder: &Folder, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        if let Some(source) = folder.text("chat_template.jinja")? {
            return Self::new(&source, tokenizer).map(Some);
        }
        // A vision model's processor has its own template, and the tokenizer's may support only
        // text.
        let processor_config = folder.config("chat_template.json")?;
        let config = match &processor_config {
            Some(config) if config.raw("chat_template").is_some() => config,
            _ if tokenizer.config.raw("chat_template").is_some() => &tokenizer.config,
            _ => return Ok(None),
        };
        let source = match config.raw("chat_template") {
            Some(Value::Array(named)) => named
                .iter()
                .find(|entry| entry["name"] == "default")
                .map(|entry| &entry["template"]),
            single => single,
        };
        let source = source.and_then(Value::as_str).ok_or_else(|| {
            config.invalid("chat_template", "a template, or a list with a default")
        })?;
        Self::new(source, tokenizer).map(Some)
    }

    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let broken = |cause| {
            error!(
                "bad-chat-template",
                "the chat template does not compile ({cause}); give another with --chat-template"
            )
        };
        let special_tokens = tokenizer.special_tokens();
        let renderer = Renderer::new(source).map_err(broken)?;
        let mut template = Self {
            messages: MessageSupport::probe(source, &renderer, &special_tokens),
            renderer,
            source: source.into(),
            special_tokens,
            supports_tools: false,
            // A format would be written into the probes, and then be derived from them.
            formats: Formats {
                calls: [].into(),
                ..Formats::default()
            },
            tool_use: None,
        };
        template.probe_capabilities();
        template.formats = format::derive(
            &|chat| template.render(chat, &Budget::default()).ok(),
            source,
            template.supports_tools,
            &|text| tokenizer.token_id(text).is_some(),
        );
        Ok(template)
    }

    /// Renders test conversations to find out what the template supports.
    fn probe_capabilities(&mut self) {
        let user = |content: Value| json!({"role": "user", "content": content});
        let function = json!({
            "name": MARKER,
            "description": "a",
            "parameters": {"type": "object", "properties": {}},
        });
        let tools = json!([{"type": "function", "function": function}]);
        let chat = Chat {
            variables: Map::from_iter([("tools".into(), tools)]),
            ..Chat::default()
        };
        let messages = self.messages.adapt(vec![user("a".into())], &chat, None);
        let rendered = self.render_messages(messages, &chat, &Budget::default());
        self.supports_tools = match rendered {
            Ok(text) => text.contains(MARKER),
            Err(_) => self.source.contains("tools"),
        };
    }

    /// `--chat-template-content-format`, which is `None` for `auto`.
    pub fn set_content_format(&mut self, format: Option<ContentFormat>) {
        self.messages.given_format = format;
        if let Some(Ok(template)) = self.tool_use.as_deref_mut() {
            template.set_content_format(format);
        }
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// How the model writes reasoning and tool calls.
    pub fn formats(&self) -> &Formats {
        match self.tool_use.as_deref() {
            Some(Ok(template)) => &template.formats,
            _ => &self.formats,
        }
    }

    pub fn render(&self, chat: &Chat, budget: &Budget) -> Result<String> {
        if let Some(template) = self.tool_use.as_deref()
            && chat.variables.get("tools").is_some_and(Value::is_array)
        {
            return template
                .as_ref()
                .map_err(Clone::clone)?
                .render(chat, budget);
        }
        let messages = match chat.variables.get("tools") {
            Some(Value::Array(tools)) if chat.may_call_tools && !self.supports_tools => {
                tools::inline_tools(&chat.messages, tools)
            }
            _ => chat.messages.clone(),
        };
        let messages = self
            .messages
            .adapt(messages, chat, self.formats.calls.first());
        if chat.continue_final_message {
            self.render_continuation(messages, chat, budget)
        } else {
            self.render_messages(messages, chat, budget)
        }
    }

    /// Marks the end of the last message, and cuts the prompt there.
    fn render_continuation(
        &self,
        mut messages: Vec<Value>,
        chat: &Chat,
        budget: &Budget,
    ) -> Result<String> {
        let last_text =
            messages
                .last_mut()
                .and_then(|message| match message.get_mut("content")? {
                    Value::Array(parts) => {
                        parts.iter_mut().rev().find_map(|part| part.get_mut("text"))
                    }
                    text => Some(text),
                });
        if let Some(Value::String(text)) = last_text {
            // The space shows whether the template trims the message.
            text.push_str(&format!("{MARKER} "));
        }
        let mut prompt = self.render_messages(messages, chat, budget)?;
        let Some(end) = prompt.rfind(MARKER) else {
            bail!(
                "bad-chat",
                "continue_final_message is set, but the chat template leaves the last message out"
            );
        };
        let is_trimmed = !prompt[end + MARKER.len()..].starts_with(' ');
        let len = if is_trimmed {
            prompt[..end].trim_end().len()
        } else {
            end
        };
        prompt.truncate(len);
        Ok(prompt)
    }

    fn render_messages(
        &self,
        messages: Vec<Value>,
        chat: &Chat,
        budget: &Budget,
    ) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        // Some templates have another name for this switch, as DeepSeek-V3.1's does.
        if let Some(switch) = chat.variables.get("enable_thinking")
            && chat.is_agent
            && !self.source.contains("enable_thinking")
        {
            context.insert("thinking".into(), switch.clone());
        }
        context.extend(chat.variables.clone());
        context.insert("messages".into(), messages.into());
        context.insert(
            "add_generation_prompt".into(),
            chat.add_generation_prompt.into(),
        );
        let rendered = self.renderer.render(&context, budget);
        match rendered {
            Err(error) if error.code != "over-budget" && fill_gaps(&mut context) => {
                self.renderer.render(&context, budget).map_err(|_| error)
            }
            rendered => rendered,
        }
    }
}
