//! Requests for vectors, and their checks.

use std::borrow::Cow;
use std::sync::Arc;

use config::PoolingParams;
use plan::pooling::Pooler;
use text::{EncodeOptions, Passage};

use crate::request::{charge_call, limit_call};
use crate::rules::Rules;
use crate::{Engine, Invalid, Params, Request};

/// In the vectors of one call: OpenAI's 2,048 inputs, at a width of 4,096.
const MAX_NUMBERS: usize = 1 << 23;

impl Engine {
    /// How the model pools, or why it does not.
    pub fn pooler(&self) -> Result<&Pooler, Invalid> {
        let message =
            "this model generates text; for its embeddings, start it with --runner pooling";
        self.setup
            .pooler
            .as_deref()
            .ok_or_else(|| Invalid::new("model", message))
    }

    /// Tokenizes the text of `field`, or a pair of texts.
    pub fn passage(
        &self,
        field: &str,
        (text, second): (&str, Option<&str>),
        options: &EncodeOptions,
    ) -> Result<Passage, Invalid> {
        let tokenizer = self.tokenizer_for(field, text.len() + second.map_or(0, str::len))?;
        let lowercases = self.pooler()?.lowercases;
        let cased = |text| {
            if lowercases {
                Cow::Owned(str::to_lowercase(text))
            } else {
                Cow::Borrowed(text)
            }
        };
        let passage = tokenizer.passage(&cased(text), second.map(cased).as_deref(), options);
        passage.map_err(|error| self.not_tokenized(field, error))
    }

    /// One request for each passage, whose output has its vector. Of `params`, only those that
    /// choose where it runs count.
    pub fn pooling_requests(
        &self,
        field: &str,
        passages: Vec<Passage>,
        pooling: PoolingParams,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        let pooler = self.pooler()?;
        let limit = self.max_model_len();
        let pooling = pooler.rules(pooling)?;
        let width = pooling.width;
        let tokens = passages.iter().map(|passage| passage.tokens.len()).sum();
        limit_call(field, passages.len(), tokens)?;
        if passages.len() * width > MAX_NUMBERS {
            let most = format!(
                "at most {} inputs, for a reply of {MAX_NUMBERS} numbers",
                MAX_NUMBERS / width
            );
            return Err(Invalid::value(field, most, passages.len()));
        }
        let rules = Arc::new(Rules {
            pooling: Some(pooling),
            ..self.rules(params)?
        });
        charge_call(field, &rules, passages.len(), tokens)?;
        let request = |(
            index,
            Passage {
                tokens,
                second_text,
            },
        ): (usize, Passage)| {
            self.token_ids(field, tokens.iter().map(|&id| id.into()))?;
            match tokens.len() {
                0 => Err(Invalid::value(
                    field,
                    "at least 1 token",
                    format_args!("none in input {index}"),
                )),
                // Clients recognize the first sentence.
                len if len > limit => Err(Invalid::new(
                    field,
                    format!(
                        "This model's maximum context length is {limit} tokens. However, input \
                         {index} has {len}. Shorten it, or set truncate_prompt_tokens to -1."
                    ),
                )),
                _ => Ok(Request {
                    prompt: tokens.into(),
                    second_text,
                    max_tokens: 0,
                    seed: None,
                    rules: rules.clone(),
                }),
            }
        };
        passages.into_iter().enumerate().map(request).collect()
    }
}
