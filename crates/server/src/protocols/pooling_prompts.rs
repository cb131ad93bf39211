//! What embeddings, classification and `/pooling` read: texts, token ids or conversations.

use models::Task;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::Result;
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, JsonObject, from_field};
use crate::request::messages::{ChatCompletionMessage, ConversationMessage};
use crate::request::pooling::{PoolingFields, PoolingInput, PoolingRequest, check_input_count};
use crate::request::prompt::PromptBatch;

/// It needs `input` or `messages`.
#[derive(Default, Deserialize, ToSchema)]
pub struct PoolingPrompts {
    /// It may also hold what `messages` does.
    #[schema(value_type = Option<PromptBatch>)]
    input: Option<Value>,
    /// A conversation for the chat template, or a list of them.
    #[schema(value_type = Option<Vec<ChatCompletionMessage>>)]
    messages: Option<Vec<Value>>,
    /// False by default.
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
    #[schema(ignore)]
    chat_template: Option<Value>,
}

impl PoolingPrompts {
    pub fn translate(
        self,
        task: Task,
        base: BaseParams,
        mut fields: PoolingFields,
        ignored: &mut IgnoredFields,
    ) -> Result<PoolingRequest> {
        let mut template = JsonObject::from_iter([
            (
                "add_generation_prompt".into(),
                self.add_generation_prompt.into(),
            ),
            (
                "continue_final_message".into(),
                self.continue_final_message.into(),
            ),
            ("chat_template".into(), self.chat_template.into()),
        ]);
        template.retain(|_, value| !value.is_null());
        let (field, items) = match (self.messages, self.input) {
            (Some(items), input) => {
                if input.is_some() {
                    ignored.push("input");
                }
                ("messages", items)
            }
            (None, Some(Value::Array(items))) if has_messages(&items) => ("input", items),
            (None, input) => {
                ignored.0.extend(template.into_iter().map(|(key, _)| key));
                let prompts = from_field::<PromptBatch>("input", input.into(), ignored)?.into_vec();
                let input = PoolingInput::Prompts { task, prompts };
                return Ok(PoolingRequest {
                    base,
                    fields,
                    input,
                    field: "input",
                });
            }
        };
        template
            .entry("add_generation_prompt")
            .or_insert(false.into());
        template.insert(
            "add_special_tokens".into(),
            fields.add_special_tokens.take().into(),
        );
        template.insert(
            "chat_template_kwargs".into(),
            fields.chat_template_kwargs.take().into(),
        );
        let input = PoolingInput::Chats {
            task,
            conversations: conversations(field, items, ignored)?,
            template,
        };
        Ok(PoolingRequest {
            base,
            fields,
            input,
            field,
        })
    }
}

fn has_messages(items: &[Value]) -> bool {
    items
        .first()
        .is_some_and(|first| first.is_object() || first[0].is_object())
}

/// `items` are the messages of one conversation, or several conversations.
fn conversations(
    field: &str,
    items: Vec<Value>,
    ignored: &mut IgnoredFields,
) -> Result<Vec<Vec<ConversationMessage>>> {
    if !items.first().is_some_and(Value::is_array) {
        return Ok(vec![conversation(field, items.into(), ignored)?]);
    }
    check_input_count(field, items.len())?;
    let translate =
        |(index, messages)| conversation(&format!("{field}[{index}]"), messages, ignored);
    items.into_iter().enumerate().map(translate).collect()
}

fn conversation(
    field: &str,
    messages: Value,
    ignored: &mut IgnoredFields,
) -> Result<Vec<ConversationMessage>> {
    let messages: Vec<ChatCompletionMessage> = from_field(field, messages, ignored)?;
    let messages = messages.into_iter().enumerate();
    messages
        .map(|(index, message)| message.translate(&format!("{field}[{index}]"), ignored))
        .collect()
}
