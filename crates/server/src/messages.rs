//! A request's conversation, checked and turned into prompt tokens.

use engine::{Chat, Config, Images, Invalid, Prompt};
use serde_json::{Map, Value, json};

use crate::body::MAX_VALUES;
use crate::context::RequestContext;
use crate::fields::{Fields, shown};
use crate::tools::Offer;

pub struct Conversation {
    pub chat: Chat,
    images: Images,
    add_special_tokens: bool,
}

/// What is gathered from all of a request's messages.
#[derive(Default)]
struct Gathered {
    /// JSON values in tool calls' arguments, which the body's own count cannot see.
    values: usize,
    urls: Vec<(String, String)>,
    /// Fields of image parts that have no effect.
    unread: Vec<String>,
}

/// Those of a request in any protocol. An image that is given as data may have an empty one.
pub fn image_urls(fields: &Fields) -> impl Iterator<Item = &str> {
    fn parts(holder: &Value) -> impl Iterator<Item = &Value> {
        ["content", "output"]
            .into_iter()
            .filter_map(|key| holder[key].as_array())
            .flatten()
    }
    let messages = ["messages", "input"]
        .into_iter()
        .filter_map(|key| fields.peek(key)?.as_array())
        .flatten();
    let images = messages
        .flat_map(parts)
        .flat_map(|part| parts(part).chain([part]))
        .filter(|part| is_image(part) || part["type"] == "image");
    images.map(|part| {
        [
            &part["image_url"],
            &part["image_url"]["url"],
            &part["source"]["url"],
        ]
        .into_iter()
        .find_map(Value::as_str)
        .unwrap_or_default()
    })
}

fn is_image(part: &Value) -> bool {
    part["type"]
        .as_str()
        .map_or(part.get("image_url").is_some(), |kind| {
            kind == "image_url" || kind == "input_image"
        })
}

impl Conversation {
    pub fn read(
        context: &RequestContext,
        fields: &mut Fields,
        may_call_tools: bool,
    ) -> Result<Self, Invalid> {
        let messages = fields
            .require::<Vec<Map<String, Value>>>("messages")?
            .into_iter()
            .enumerate();
        let mut gathered = Gathered::default();
        let messages = messages.map(|(index, map)| {
            message(
                context,
                Fields::new(format!("messages[{index}]."), map),
                &mut gathered,
            )
        });
        let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
        if messages.is_empty() {
            return Err(Invalid::value("messages", "at least 1 message", 0));
        }
        let continue_final_message = fields.or("continue_final_message", false)?;
        let add_generation_prompt = fields.or("add_generation_prompt", !continue_final_message)?;
        if continue_final_message && add_generation_prompt {
            return Err(Invalid::value(
                "add_generation_prompt",
                "false when continue_final_message is true",
                true,
            ));
        }
        fields.refuse(
            "chat_template",
            &[],
            "start the server with --chat-template",
        )?;
        let mut variables = context.settings.chat_template_kwargs.clone();
        let mut given = fields.or("chat_template_kwargs", Map::new())?;
        let is_unread = |key: &str| {
            context
                .engine
                .chat_template()
                .is_some_and(|template| !template.source().contains(key))
        };
        given
            .keys()
            .filter(|key| is_unread(key))
            .for_each(|key| fields.report(format!("chat_template_kwargs.{key}")));
        for key in ["tools", "documents"] {
            let list = fields
                .get::<Vec<Map<String, Value>>>(key)?
                .filter(|list| !list.is_empty());
            given.extend(list.map(|list| (key.into(), list.into())));
        }
        given.extend(
            fields
                .get::<String>("reasoning_effort")?
                .map(|effort| ("reasoning_effort".into(), effort.into())),
        );
        let unread = ["documents", "reasoning_effort"]
            .into_iter()
            .filter(|key| given.contains_key(*key) && is_unread(key));
        unread.for_each(|key| fields.report(key.into()));
        variables.extend(given);
        let chat = Chat {
            messages,
            add_generation_prompt,
            continue_final_message,
            may_call_tools,
            variables,
        };
        gathered
            .unread
            .into_iter()
            .for_each(|name| fields.report(name));
        let settings = Config::new(
            "mm_processor_kwargs",
            fields.or("mm_processor_kwargs", Map::new())?.into(),
        )
        .unwrap_or_default();
        Ok(Self {
            chat,
            images: Images {
                urls: gathered.urls,
                settings,
            },
            add_special_tokens: fields.or("add_special_tokens", false)?,
        })
    }

    /// The rendered text, and its tokens with their images.
    pub fn prompt(
        &self,
        context: &RequestContext,
        fields: &mut Fields,
        must_fit: bool,
    ) -> Result<(String, Prompt), Invalid> {
        let text = context.engine.render(&self.chat, &context.budget)?;
        // It takes the place of the copies that rendering has dropped.
        context.budget.refund(text.len());
        let encoding = context.encode_options(self.add_special_tokens, must_fit);
        let (prompt, unused) = context
            .engine
            .prompt("messages", &text, &self.images, &encoding)?;
        unused
            .into_iter()
            .for_each(|key| fields.report(format!("mm_processor_kwargs.{key}")));
        Ok((text, prompt))
    }

    /// The tokens that a request would be answered from.
    pub fn tokens(context: &RequestContext, fields: &mut Fields) -> Result<Vec<u32>, Invalid> {
        let may_call_tools = Offer::read(context, fields)?.is_some();
        Ok(Self::read(context, fields, may_call_tools)?
            .prompt(context, fields, false)?
            .1
            .tokens()
            .into())
    }

    /// The text of the last message, if it is the assistant's.
    pub fn open_reply(&self) -> String {
        match self
            .chat
            .messages
            .last()
            .filter(|last| last["role"] == "assistant")
            .map(|last| &last["content"])
        {
            Some(Value::Array(parts)) => parts
                .iter()
                .filter_map(|part| part["text"].as_str())
                .collect::<Vec<_>>()
                .join("\n"),
            content => content.and_then(Value::as_str).unwrap_or_default().into(),
        }
    }
}

fn message(
    context: &RequestContext,
    mut fields: Fields,
    gathered: &mut Gathered,
) -> Result<Value, Invalid> {
    let role = fields.require::<String>("role")?;
    let name = fields.name("content");
    let content: Value = match fields.take("content") {
        Some(Value::String(text)) => text.into(),
        Some(Value::Array(parts)) => {
            let parts = parts
                .into_iter()
                .enumerate()
                .map(|(index, value)| part(&format!("{name}[{index}]"), value, gathered));
            parts.collect::<Result<_, _>>()?
        }
        None if role == "assistant" || role == "tool" => "".into(),
        other => {
            return Err(Invalid::value(
                &name,
                "a string or a list of parts",
                other.as_ref().map_or("nothing".into(), shown),
            ));
        }
    };
    // All else, such as `name` and `tool_calls`, is for the template.
    let mut message = fields.into_rest();
    let values = &mut gathered.values;
    for call in message
        .get_mut("tool_calls")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
    {
        *values += call
            .pointer("/function/arguments")
            .and_then(Value::as_str)
            .map_or(0, |text| engine::count_json_values(text.as_bytes()));
        if *values > MAX_VALUES {
            return Err(Invalid::value(
                "messages",
                format_args!("tool calls with at most {MAX_VALUES} JSON values"),
                values,
            ));
        }
        // Clients send arguments as text, and templates expect an object.
        if let Some(arguments) = call.pointer_mut("/function/arguments")
            && let Some(text) = arguments.as_str()
            && let Some(parsed @ Value::Object(_)) = context.parse_json("messages", text)?
        {
            *arguments = parsed;
        }
    }
    // Templates read the older name.
    if let Some(reasoning) = message.get("reasoning").cloned() {
        message.entry("reasoning_content").or_insert(reasoning);
    }
    message.extend([("role".into(), role.into()), ("content".into(), content)]);
    Ok(message.into())
}

fn image(mut fields: Fields, gathered: &mut Gathered) -> Result<Value, Invalid> {
    fields.take("type");
    let take_detail = |fields: &mut Fields| {
        fields
            .peek("detail")
            .is_some_and(|detail| detail == "auto")
            .then(|| fields.take("detail"))
    };
    take_detail(&mut fields);
    let name = fields.name("image_url");
    let url = match fields.peek("image_url") {
        Some(Value::String(_)) => fields.require("image_url")?,
        _ => {
            let mut inner = fields.object("image_url")?;
            let url = inner.require("url")?;
            take_detail(&mut inner);
            gathered.unread.extend(inner.into_unread());
            url
        }
    };
    gathered.urls.push((name, url));
    gathered.unread.extend(fields.into_unread());
    Ok(json!({"type": "image"}))
}

fn part(name: &str, mut part: Value, gathered: &mut Gathered) -> Result<Value, Invalid> {
    if is_image(&part)
        && let Some(map) = part.as_object_mut()
    {
        return image(
            Fields::new(format!("{name}."), std::mem::take(map)),
            gathered,
        );
    }
    let text = match part["type"].as_str() {
        None => part.as_str(),
        Some("text" | "input_text" | "output_text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some(_) => {
            return Err(Invalid::value(
                &format!("{name}.type"),
                "text or image_url",
                shown(&part["type"]),
            ));
        }
    };
    text.map(|text| json!({"type": "text", "text": text}))
        .ok_or_else(|| {
            Invalid::value(
                name,
                r#"a part such as {"type": "text", "text": "…"}"#,
                shown(&part),
            )
        })
}
