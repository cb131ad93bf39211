//! The `prompt` of a completion and the `input` of an embedding: one prompt, or a batch.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::coerce::as_integer;
use super::deserialize::Mismatch;

const EXPECTED: &str = "a string, a list of token ids, or a list of either";

#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Value")]
pub enum PromptInput {
    Text(String),
    TokenIds(Vec<i64>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Value")]
pub enum PromptBatch {
    Single(PromptInput),
    Batch(Vec<PromptInput>),
}

impl TryFrom<Value> for PromptInput {
    type Error = Mismatch;

    fn try_from(value: Value) -> Result<Self, Mismatch> {
        match value {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(items) => {
                let token_id =
                    |item| as_integer(&item).ok_or_else(|| Mismatch::new(EXPECTED, &item));
                let token_ids = items.into_iter().map(token_id).collect::<Result<_, _>>()?;
                Ok(Self::TokenIds(token_ids))
            }
            other => Err(Mismatch::new(EXPECTED, &other)),
        }
    }
}

impl TryFrom<Value> for PromptBatch {
    type Error = Mismatch;

    fn try_from(value: Value) -> Result<Self, Mismatch> {
        match value {
            Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
                let prompts = items.into_iter().map(PromptInput::try_from);
                Ok(Self::Batch(prompts.collect::<Result<_, _>>()?))
            }
            single => single.try_into().map(Self::Single),
        }
    }
}

impl PromptBatch {
    pub fn into_vec(self) -> Vec<PromptInput> {
        match self {
            Self::Single(prompt) => vec![prompt],
            Self::Batch(prompts) => prompts,
        }
    }
}
