//! The checked request for vectors, which embeddings, scores and rankings are all made from.

use engine::{
    EncodeOptions, InputOptions, Invalid, MAX_SEQUENCES, Passage, PoolingParams, Request, Task,
};
use serde_json::{Map, Value};

use crate::context::RequestContext;
use crate::fields::{Fields, FromJson, shown};
use crate::params::Common;

pub struct PoolingRequest {
    pub common: Common,
    pub params: PoolingParams,
    pub passages: Vec<Passage>,
    /// The one that holds its texts.
    field: &'static str,
    options: InputOptions,
}

impl PoolingRequest {
    /// With no passages yet. Given a `task`, the model must be for that.
    pub fn read(
        context: &RequestContext,
        fields: &mut Fields,
        field: &'static str,
        task: Option<Task>,
    ) -> Result<Self, Invalid> {
        let pooler = context.engine.pooler()?;
        match (pooler.task, task) {
            (Task::Classify, Some(Task::Embed)) => {
                return Err(Invalid::new(
                    "model",
                    "this model is a classifier; use /score, /v1/rerank or /classify, or start it \
                     with --convert embed",
                ));
            }
            (Task::Embed, Some(Task::Classify)) => {
                return Err(Invalid::new(
                    "model",
                    "this model has no classifier; use /v1/embeddings",
                ));
            }
            _ => {}
        }
        fields.refuse("messages", &[], "send text, in the model's own format")?;
        let common = Common::placement(context, fields, pooler.truncation_side)?;
        let mut use_activation = None;
        for key in ["normalize", "activation", "use_activation"] {
            use_activation = fields.get(key)?.or(use_activation);
        }
        let cut = common.cut(context.engine.max_model_len());
        let encoding =
            context.encode_options(fields.or("add_special_tokens", true)?, cut.is_none());
        let options = InputOptions {
            encoding: EncodeOptions { cut, ..encoding },
            chat_template_kwargs: template_variables(context, fields, task.is_none())?,
        };
        if pooler.first_pooled > 0 && !options.encoding.add_special_tokens {
            return Err(Invalid::value(
                "add_special_tokens",
                "true for a model that does not pool its prompt",
                false,
            ));
        }
        Ok(Self {
            common,
            params: PoolingParams {
                dimensions: fields.get("dimensions")?,
                use_activation,
            },
            passages: Vec::new(),
            field,
            options,
        })
    }

    pub fn add_text(
        &mut self,
        context: &RequestContext,
        text: &str,
        second: Option<&str>,
    ) -> Result<(), Invalid> {
        // After one that is too long the request will be refused, so the rest need no tokenizing.
        if self
            .passages
            .last()
            .is_none_or(|last| last.tokens.len() <= context.engine.max_model_len())
        {
            self.passages.push(context.engine.pooling_input(
                self.field,
                text,
                second,
                &self.options,
            )?);
        }
        Ok(())
    }

    /// Adds a text or a list of token ids, or a list of those.
    pub fn add_inputs(
        &mut self,
        context: &RequestContext,
        fields: &mut Fields,
    ) -> Result<(), Invalid> {
        let field = self.field;
        let malformed = |found: String| {
            Invalid::value(
                field,
                "a string, a list of token ids, or a list of either",
                found,
            )
        };
        let inputs = match fields
            .take(field)
            .ok_or_else(|| malformed("nothing".into()))?
        {
            Value::Array(items) if items.first().is_none_or(|first| !first.is_number()) => items,
            single => vec![single],
        };
        limit_count(field, inputs.len())?;
        for input in inputs {
            if let Value::String(text) = &input {
                self.add_text(context, text, None)?;
                continue;
            }
            if context.engine.pooler()?.first_pooled > 0 {
                return Err(Invalid::value(
                    field,
                    "text for a model that does not pool its prompt",
                    shown(&input),
                ));
            }
            let tokens = context.engine.token_ids(
                field,
                Vec::from_json(input).map_err(|found| malformed(shown(&found)))?,
            )?;
            let tokens = self
                .options
                .encoding
                .cut
                .and_then(|cut| crate::params::kept(&tokens, cut))
                .unwrap_or(tokens);
            context.charge(field, size_of_val(&*tokens))?;
            self.passages.push(Passage {
                tokens,
                second_text: None,
            });
        }
        Ok(())
    }

    pub fn requests(&self, context: &RequestContext) -> Result<Vec<Request>, Invalid> {
        context.engine.pooling_requests(
            self.field,
            self.passages.clone(),
            self.params,
            &self.common.params,
        )
    }
}

/// The variables of a score template. `instruction` is short for the one of that name.
fn template_variables(
    context: &RequestContext,
    fields: &mut Fields,
    is_pair: bool,
) -> Result<Map<String, Value>, Invalid> {
    let format = &context.engine.pooler()?.format;
    let mut variables = context.settings.chat_template_kwargs.clone();
    if format.reads_variable("instruction", is_pair)
        && let Some(instruction) = fields.get::<String>("instruction")?
    {
        variables.insert("instruction".into(), instruction.into());
    }
    for (name, value) in fields.or("chat_template_kwargs", Map::new())? {
        if format.reads_variable(&name, is_pair) {
            variables.insert(name, value);
        } else {
            fields.report(format!("chat_template_kwargs.{name}"));
        }
    }
    Ok(variables)
}

pub fn limit_count(field: &str, count: usize) -> Result<(), Invalid> {
    match count {
        1..=MAX_SEQUENCES => Ok(()),
        _ => Err(Invalid::value(
            field,
            format_args!("from 1 to {MAX_SEQUENCES} inputs"),
            count,
        )),
    }
}
