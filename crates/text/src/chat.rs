use budget::Budget;
use checkpoint::{Config, Folder};
use ops::{Result, bail, error};
use serde_json::{Map, Value, json};

use crate::renderer::Renderer;
use crate::{CallFormat, Reasoning, Tokenizer, tools};

/// Text that no template or user writes, to find a place in the rendered prompt.
const MARK: &str = "TOKENMILL7MARK4E1F";

/// A conversation to render.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Objects with a `role`, and a `content` that is a string or a list of parts: text, or
    /// `{"type": "image"}`.
    pub messages: Vec<Value>,
    pub add_generation_prompt: bool,
    /// Leave the last message open, for the model to go on with.
    pub continue_final_message: bool,
    /// Whether `tools` must reach the model even if the template leaves them out.
    pub may_call_tools: bool,
    /// More for the template, such as `tools` and `enable_thinking`.
    pub variables: Map<String, Value>,
}

pub struct ChatTemplate {
    renderer: Renderer,
    source: String,
    special_tokens: Map<String, Value>,
    /// The forms of content that the template understands.
    takes_strings: bool,
    takes_parts: bool,
    knows_developer: bool,
    knows_tools: bool,
    /// The model's template named `tool_use`, which transformers takes for a chat with tools. If it
    /// is broken, only those chats fail.
    tool_use: Option<Box<Result<Self>>>,
}

impl ChatTemplate {
    /// The folder's own template, if it has one.
    pub fn load(folder: &Folder, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(template) = Self::load_default(folder, tokenizer)? else {
            return Ok(None);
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
        let source = crate::as_transformers::named_template(folder, &tokenizer.config, name)?;
        source
            .map(|source| Self::new(&source, tokenizer))
            .transpose()
    }

    fn load_default(folder: &Folder, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        if let Some(source) = folder.text("chat_template.jinja")? {
            return Self::new(&source, tokenizer).map(Some);
        }
        // A vision model's processor has this one, and its tokenizer's may know only text.
        let older = folder.config("chat_template.json")?;
        let configs = [older.as_ref(), Some(&tokenizer.config)];
        let Some(config) = configs
            .into_iter()
            .flatten()
            .find(|config: &&Config| config.raw("chat_template").is_some())
        else {
            return Ok(None);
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
        let mut template = Self {
            renderer: Renderer::new(source).map_err(broken)?,
            source: source.into(),
            special_tokens,
            takes_strings: true,
            takes_parts: false,
            knows_developer: false,
            knows_tools: false,
            tool_use: None,
        };
        let shows = |first: Option<Value>, content: Value| {
            let rendered = template.run(
                first
                    .into_iter()
                    .chain([json!({"role": "user", "content": content})])
                    .collect(),
                &Chat::default(),
                &Budget::default(),
            );
            rendered.is_ok_and(|text| {
                text.contains(MARK)
                    && !text.contains(&format!("{MARK}'"))
                    && !text.contains(&format!("{MARK}\""))
            })
        };
        let names_developer = source.contains("'developer'") || source.contains("\"developer\"");
        let takes_strings = shows(None, MARK.into());
        let takes_parts = shows(None, json!([{"type": "text", "text": MARK}]));
        let knows_developer = names_developer
            && shows(
                Some(json!({"role": "developer", "content": MARK})),
                "a".into(),
            );
        template.takes_strings = takes_strings;
        template.takes_parts = takes_parts;
        template.knows_developer = knows_developer;
        let tool = json!({"type": "function", "function": {"name": MARK, "description": "a", "parameters": {"type": "object", "properties": {}}}});
        let offer = Chat {
            variables: Map::from_iter([("tools".into(), json!([tool]))]),
            ..Chat::default()
        };
        let rendered = template.run(
            vec![template.adapt(json!({"role": "user", "content": "a"}))],
            &offer,
            &Budget::default(),
        );
        template.knows_tools = rendered.is_ok_and(|text| text.contains(MARK))
            || CallFormat::of_template(source).is_some();
        Ok(template)
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// How the model writes calls. Absent if its template has tools in a format that is not known.
    pub fn call_format(&self) -> Option<CallFormat> {
        if let Some(Ok(template)) = self.tool_use.as_deref() {
            return template.call_format();
        }
        if self.knows_tools {
            CallFormat::of_template(&self.source)
        } else {
            Some(CallFormat::Hermes)
        }
    }

    pub fn reasoning(&self) -> Option<Reasoning> {
        Reasoning::of_template(&self.source)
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
        let offered = chat
            .variables
            .get("tools")
            .and_then(Value::as_array)
            .filter(|_| chat.may_call_tools);
        let messages = match offered.filter(|_| !self.knows_tools) {
            Some(offered) => tools::spell_out(&chat.messages, offered),
            None => chat.messages.clone(),
        };
        let mut messages: Vec<Value> = messages
            .into_iter()
            .map(|message| self.adapt(message))
            .collect();
        if !chat.continue_final_message {
            return self.run(messages, chat, budget);
        }
        let last_text =
            messages
                .last_mut()
                .and_then(|message| match message.get_mut("content")? {
                    Value::Array(parts) => parts.last_mut()?.get_mut("text"),
                    text => Some(text),
                });
        if let Some(Value::String(text)) = last_text {
            // The space shows whether the template trims the message.
            text.push_str(&format!("{MARK} "));
        }
        let mut prompt = self.run(messages, chat, budget)?;
        let Some(end) = prompt.rfind(MARK) else {
            bail!(
                "bad-chat",
                "continue_final_message is set, but the chat template leaves the last message out"
            );
        };
        let is_trimmed = !prompt[end + MARK.len()..].starts_with(' ');
        prompt.truncate(if is_trimmed {
            prompt[..end].trim_end().len()
        } else {
            end
        });
        Ok(prompt)
    }

    fn adapt(&self, mut message: Value) -> Value {
        if message["role"] == "developer" && !self.knows_developer {
            message["role"] = "system".into();
        }
        if let Some(fields) = message.as_object_mut() {
            // Templates take the key to mean that there is a call.
            fields.retain(|key, calls| {
                key != "tool_calls" || calls.as_array().is_some_and(|calls| !calls.is_empty())
            });
        }
        // Harmony's template has its own name for reasoning, and refuses it together with text
        // before a call.
        if message["reasoning_content"].is_string()
            && message["content"].as_str().is_none_or(str::is_empty)
            && self.reasoning() == Some(Reasoning::Harmony)
        {
            message["thinking"] = message["reasoning_content"].clone();
        }
        // Many templates take parts from the user alone.
        let has_image = message["content"]
            .as_array()
            .is_some_and(|parts| parts.iter().any(|part| part["type"] == "image"));
        let keeps_parts =
            self.takes_parts && (message["role"] == "user" || !self.takes_strings || has_image);
        if let Some(content) = message.get_mut("content") {
            *content = match content.take() {
                Value::Array(parts) if !keeps_parts => parts
                    .iter()
                    .filter_map(|part| part["text"].as_str())
                    .collect::<Vec<_>>()
                    .join("\n")
                    .into(),
                Value::String(text) if self.takes_parts && !self.takes_strings => {
                    json!([{"type": "text", "text": text}])
                }
                content => content,
            };
        }
        message
    }

    fn run(&self, messages: Vec<Value>, chat: &Chat, budget: &Budget) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        context.extend(chat.variables.clone());
        if self.reasoning() == Some(Reasoning::Harmony) {
            // Its template fails on a tool that has none.
            let functions = context["tools"]
                .as_array_mut()
                .into_iter()
                .flatten()
                .filter_map(|tool| tool.get_mut("function")?.as_object_mut());
            functions.for_each(|function| _ = function.entry("description").or_insert("".into()));
        }
        context.insert("messages".into(), messages.into());
        context.insert(
            "add_generation_prompt".into(),
            chat.add_generation_prompt.into(),
        );
        self.renderer.render(&context, budget)
    }
}
