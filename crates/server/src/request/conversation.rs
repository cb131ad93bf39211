//! A conversation in any protocol, and its rendering by the chat template.

use checkpoint::Config;
use engine::{Images, Prompt};
use serde::Deserialize;
use serde_json::Value;
use text::{Chat, ContentFormat, EncodeOptions};
use utoipa::ToSchema;

use super::body::JsonObject;
use super::context::RequestContext;
use super::messages::{ConversationMessage, TemplateMessages, template_tool};
use super::tools::{CallableTools, ToolChoice, ToolDefinition};
use crate::blocking::Workload;
use crate::error::{ApiError, Result, is_empty_list, reject, reject_unless};

/// Each check searches the whole prompt.
const MAX_CHECKED_INSTRUCTIONS: usize = 8;

#[derive(Default, Deserialize, ToSchema)]
pub struct ChatTemplateParams {
    add_generation_prompt: Option<bool>,
    pub continue_final_message: Option<bool>,
    add_special_tokens: Option<bool>,
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<JsonObject>,
    #[schema(value_type = Option<Object>)]
    mm_processor_kwargs: Option<JsonObject>,
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<JsonObject>>,
    pub reasoning_effort: Option<String>,
    pub parallel_tool_calls: Option<bool>,
    /// Only Python's `chat` sets it.
    #[serde(skip)]
    pub content_format: Option<ContentFormat>,
    /// The Responses and Messages APIs set it. See [`Chat::is_agent`].
    #[serde(skip)]
    pub is_agent: bool,

    // These are not supported.
    #[schema(ignore)]
    chat_template: Option<Value>,
    #[schema(ignore)]
    functions: Option<Value>,
    #[schema(ignore)]
    function_call: Option<Value>,
}

pub struct Conversation {
    /// The field that holds the messages.
    pub field: &'static str,
    pub messages: Vec<ConversationMessage>,
    pub tools: Vec<ToolDefinition>,
    pub tool_choice: ToolChoice,
    pub template: ChatTemplateParams,
}

pub struct RenderedChat {
    pub text: String,
    pub continues_final_message: bool,
    pub disables_thinking: bool,
    field: &'static str,
    images: Images,
    add_special_tokens: bool,
}

impl Conversation {
    pub fn workload(&self) -> Option<Workload> {
        let is_remote = |url: &str| {
            let scheme = url.trim_start().get(..4);
            scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("http"))
        };
        let image_urls = || {
            self.messages
                .iter()
                .flat_map(ConversationMessage::image_urls)
        };
        if image_urls().any(is_remote) {
            return Some(Workload::Download);
        }
        if image_urls().next().is_some() {
            return Some(Workload::Image);
        }
        let has_grammar = match self.tool_choice {
            ToolChoice::None => false,
            ToolChoice::Auto => self.tools.iter().any(ToolDefinition::is_strict),
            ToolChoice::Required
            | ToolChoice::Function { .. }
            | ToolChoice::AllowedTools { .. } => true,
        };
        has_grammar.then_some(Workload::Grammar)
    }

    pub fn callable_tools(&self, context: &RequestContext) -> Result<Option<CallableTools>> {
        let template = &self.template;
        reject_unless("functions", &template.functions, is_empty_list, "use tools")?;
        let is_none = |value: &Value| value == "none";
        reject_unless(
            "function_call",
            &template.function_call,
            is_none,
            "use tool_choice",
        )?;
        let parallel = template.parallel_tool_calls.unwrap_or(true);
        CallableTools::new(context, &self.tools, &self.tool_choice, parallel)
    }

    pub fn num_tool_calls(&self) -> usize {
        let messages = self.messages.iter();
        let calls = messages.filter_map(|message| message.extra.get("tool_calls")?.as_array());
        calls.map(Vec::len).sum()
    }

    /// The text of the last message, if it is the assistant's.
    pub fn assistant_prefill(&self) -> String {
        match self.messages.last() {
            Some(last) if last.role == "assistant" => last.content.text(),
            _ => String::new(),
        }
    }

    /// The prompt that a generation would start from, however long it is.
    pub fn tokenize(self, context: &mut RequestContext) -> Result<Vec<u32>> {
        let may_call_tools = self.callable_tools(context)?.is_some();
        let rendered = self.render(context, may_call_tools)?;
        Ok(rendered.tokenize(context, false)?.tokens().to_vec())
    }

    pub fn render(
        mut self,
        context: &mut RequestContext,
        may_call_tools: bool,
    ) -> Result<RenderedChat> {
        if context.settings.exclude_tools_when_tool_choice_none
            && matches!(self.tool_choice, ToolChoice::None)
        {
            self.tools.clear();
        }
        let field = self.field;
        let mut template = self.template;
        if self.messages.is_empty() {
            return Err(ApiError::bad_value(field, "at least 1 message", 0));
        }
        let mut messages = TemplateMessages::new(field);
        for message in self.messages {
            messages.push(context, message)?;
        }
        let continue_final_message = template.continue_final_message.unwrap_or(false);
        let add_generation_prompt = template
            .add_generation_prompt
            .unwrap_or(!continue_final_message);
        if continue_final_message && add_generation_prompt {
            let expected = "false when continue_final_message is true";
            return Err(ApiError::bad_value("add_generation_prompt", expected, true));
        }
        let advice = "start the server with --chat-template";
        reject("chat_template", &template.chat_template, advice)?;

        let variables = template.take_variables(context, self.tools);
        let disables_thinking = variables.get("enable_thinking") == Some(&Value::Bool(false));
        let chat = Chat {
            messages: messages.messages,
            add_generation_prompt,
            continue_final_message,
            may_call_tools,
            variables,
            content_format: template.content_format,
            is_agent: template.is_agent,
        };
        let text = context.engine.render(&chat, &context.budget);
        let text = text.map_err(|invalid| ApiError::bad_field(field, invalid.message))?;
        if !chat.is_agent {
            report_dropped_instructions(context, &chat.messages, &text);
        }
        // The text takes the place of the copies that rendering has dropped.
        context.budget.refund(text.len());
        Ok(RenderedChat {
            text,
            continues_final_message: continue_final_message,
            disables_thinking,
            field,
            images: images(messages.image_urls, template.mm_processor_kwargs),
            add_special_tokens: template.add_special_tokens.unwrap_or(false),
        })
    }
}

/// Chat completions give vLLM's prompt even where the template leaves out an opening instruction.
fn report_dropped_instructions(context: &mut RequestContext, messages: &[Value], prompt: &str) {
    let is_instruction =
        |message: &&Value| message["role"] == "system" || message["role"] == "developer";
    let opening = messages
        .iter()
        .take(MAX_CHECKED_INSTRUCTIONS)
        .take_while(is_instruction);
    for (index, message) in opening.enumerate() {
        let content = &message["content"];
        let text = content.as_str().or(content[0]["text"].as_str());
        // Templates trim and escape, but leave plain words as they are.
        let is_plain = |character: char| character.is_alphanumeric() || character == ' ';
        let words = text.and_then(|text| text.split(|character| !is_plain(character)).next());
        if words.is_some_and(|words| !prompt.contains(words.trim())) {
            context.ignored.push(format!("messages[{index}]"));
        }
    }
}

impl ChatTemplateParams {
    /// The template's variables. Those that its source does not mention are reported as ignored.
    fn take_variables(
        &mut self,
        context: &mut RequestContext,
        tools: Vec<ToolDefinition>,
    ) -> JsonObject {
        let template = context.engine.chat_template();
        let is_unused =
            |key: &str| template.is_some_and(|template| !template.source().contains(key));
        let mut given = self.chat_template_kwargs.take().unwrap_or_default();
        for key in given.keys().filter(|key| is_unused(key)) {
            context.ignored.push(format!("chat_template_kwargs.{key}"));
        }
        if !tools.is_empty() {
            given.insert(
                "tools".into(),
                tools
                    .into_iter()
                    .map(|tool| template_tool(tool.json))
                    .collect(),
            );
        }
        if let Some(documents) = self.documents.take().filter(|list| !list.is_empty()) {
            given.insert("documents".into(), documents.into());
        }
        if given.contains_key("documents") && is_unused("documents") {
            context.ignored.push("documents");
        }
        if let Some(effort) = self.reasoning_effort.take() {
            // An effort of `none` turns reasoning off whatever the template reads.
            if effort != "none" && is_unused("reasoning_effort") {
                context.ignored.push("reasoning_effort");
            }
            given
                .entry("enable_thinking")
                .or_insert((effort != "none").into());
            given.insert("reasoning_effort".into(), effort.into());
        }
        let mut variables = context.settings.chat_template_kwargs.clone();
        variables.extend(given);
        variables
    }
}

impl RenderedChat {
    pub fn tokenize(&self, context: &mut RequestContext, must_fit: bool) -> Result<Prompt> {
        let options = context.encode_options(self.add_special_tokens, must_fit);
        tokenize_with_images(context, self.field, &self.text, &self.images, &options)
    }
}

/// `urls` has each image's field and URL.
pub fn images(urls: Vec<(String, String)>, mm_processor_kwargs: Option<JsonObject>) -> Images {
    let kwargs = mm_processor_kwargs.unwrap_or_default();
    let settings = Config::new("mm_processor_kwargs", kwargs.into()).unwrap_or_default();
    Images { urls, settings }
}

pub fn tokenize_with_images(
    context: &mut RequestContext,
    field: &str,
    text: &str,
    images: &Images,
    options: &EncodeOptions,
) -> Result<Prompt> {
    let (prompt, unused_kwargs) = context.engine.prompt(field, text, images, options)?;
    for key in unused_kwargs {
        context.ignored.push(format!("mm_processor_kwargs.{key}"));
    }
    Ok(prompt)
}
