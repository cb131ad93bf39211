//! The pooling request that embeddings, classification, scoring and reranking translate into, and
//! its processing into the engine's requests.

use engine::MAX_SEQUENCES;
use models::Task;
use plan::pooling::{InputOptions, Pooler};
use serde::Deserialize;
use text::{EncodeOptions, Passage};
use utoipa::ToSchema;

use super::base::{BaseParams, TruncationSide, truncate};
use super::body::{JsonObject, take_struct};
use super::context::RequestContext;
use super::conversation::Conversation;
use super::messages::ConversationMessage;
use super::prompt::PromptInput;
use super::submission::Submission;
use super::tools::ToolChoice;
use crate::error::{ApiError, Result};

#[derive(Default, Deserialize, ToSchema)]
pub struct PoolingFields {
    /// Only for a Matryoshka model.
    #[schema(minimum = 1)]
    dimensions: Option<i64>,
    /// Whether an embedding is normalized, or scores become probabilities.
    use_activation: Option<bool>,
    /// An older name of `use_activation`.
    activation: Option<bool>,
    /// An older name of `use_activation`.
    normalize: Option<bool>,
    pub add_special_tokens: Option<bool>,
    /// Short for the score template's variable of this name.
    instruction: Option<String>,
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<JsonObject>,
    /// Set for a token-level task.
    #[serde(skip)]
    pub per_token: bool,
}

pub struct PoolingRequest {
    pub base: BaseParams,
    pub fields: PoolingFields,
    pub input: PoolingInput,
    /// The field that holds the texts.
    pub field: &'static str,
}

pub enum PoolingInput {
    Prompts {
        task: Task,
        prompts: Vec<PromptInput>,
    },
    Chats {
        task: Task,
        conversations: Vec<Vec<ConversationMessage>>,
        /// The fields of the `ChatTemplateParams` that they share.
        template: JsonObject,
    },
    /// Two texts that are read as one input.
    Pair {
        task: Task,
        first: String,
        second: String,
    },
    /// One query goes with every document, and several go with one each. A cross-encoder reads
    /// each pair. An embedding model embeds the queries, and then the documents.
    Score {
        queries: Vec<String>,
        documents: Vec<String>,
    },
}

/// Tokenizes a request's inputs.
struct PassageList<'a, 'b> {
    context: &'a mut RequestContext<'b>,
    pooler: &'a Pooler,
    field: &'static str,
    options: InputOptions,
    passages: Vec<Passage>,
}

impl PoolingRequest {
    pub fn process(mut self, context: &mut RequestContext) -> Result<Submission> {
        let engine = context.engine;
        let pooler = engine.pooler()?;
        let task = match self.input {
            PoolingInput::Prompts { task, .. }
            | PoolingInput::Chats { task, .. }
            | PoolingInput::Pair { task, .. } => Some(task),
            PoolingInput::Score { .. } => None,
        };
        check_task(pooler, task)?;
        let default_side = match pooler.truncation_side {
            "left" => TruncationSide::Left,
            _ => TruncationSide::Right,
        };
        let base = self.base.validate(context, default_side)?;
        let add_special_tokens = self.fields.add_special_tokens.unwrap_or(true);
        if pooler.first_pooled > 0 && !add_special_tokens {
            let expected = "true for a model that does not pool its prompt";
            return Err(ApiError::bad_value("add_special_tokens", expected, false));
        }
        let cut = base
            .truncation
            .map(|truncation| truncation.cut(engine.max_model_len()));
        let options = InputOptions {
            encoding: EncodeOptions {
                cut,
                ..context.encode_options(add_special_tokens, cut.is_none())
            },
            chat_template_kwargs: self.fields.take_variables(context, pooler, task.is_none()),
        };
        let fields = self.fields;
        let mut pooling = config::PoolingParams {
            dimensions: fields.dimensions,
            use_activation: fields
                .use_activation
                .or(fields.activation)
                .or(fields.normalize),
            per_token: fields.per_token,
        };
        if task.is_none() && pooler.task == Task::Embed {
            // The score is the cosine, so the embeddings must be normalized.
            pooling.use_activation = Some(true);
        }

        let mut list = PassageList {
            context,
            pooler,
            field: self.field,
            options,
            passages: Vec::new(),
        };
        match self.input {
            PoolingInput::Prompts { prompts, .. } => list.add_prompts(prompts)?,
            PoolingInput::Chats {
                conversations,
                template,
                ..
            } => list.add_chats(conversations, &template)?,
            PoolingInput::Pair { first, second, .. } => list.add_text(&first, Some(&second))?,
            PoolingInput::Score { queries, documents } => list.add_scored(&queries, &documents)?,
        }
        let prompt_token_ids = list
            .passages
            .iter()
            .map(|passage| passage.tokens.clone())
            .collect();
        let requests = engine.pooling_requests(self.field, list.passages, pooling, &base.params)?;
        let mut submission = Submission::new(requests, prompt_token_ids, base.params.adapter);
        submission.request_id = base.request_id;
        Ok(submission)
    }
}

fn check_task(pooler: &Pooler, task: Option<Task>) -> Result<()> {
    let message = match (pooler.task, task) {
        (Task::Classify, Some(Task::Embed)) => {
            "this model is a classifier; use /score, /v1/rerank or /classify, or start it with \
             --convert embed"
        }
        (Task::Embed, Some(Task::Classify)) => "this model has no classifier; use /v1/embeddings",
        _ => return Ok(()),
    };
    Err(ApiError::bad_field("model", message))
}

pub fn check_input_count(field: &str, count: usize) -> Result<()> {
    if !(1..=MAX_SEQUENCES).contains(&count) {
        let expected = format_args!("from 1 to {MAX_SEQUENCES} inputs");
        return Err(ApiError::bad_value(field, expected, count));
    }
    Ok(())
}

impl PoolingFields {
    /// The score template's variables. Those that it does not read are reported as ignored.
    fn take_variables(
        &mut self,
        context: &mut RequestContext,
        pooler: &Pooler,
        is_pair: bool,
    ) -> JsonObject {
        let mut variables = context.settings.chat_template_kwargs.clone();
        if let Some(instruction) = self.instruction.take() {
            if pooler.format.reads_variable("instruction", is_pair) {
                variables.insert("instruction".into(), instruction.into());
            } else {
                context.ignored.push("instruction");
            }
        }
        for (name, value) in self.chat_template_kwargs.take().unwrap_or_default() {
            if pooler.format.reads_variable(&name, is_pair) {
                variables.insert(name, value);
            } else {
                context.ignored.push(format!("chat_template_kwargs.{name}"));
            }
        }
        variables
    }
}

impl PassageList<'_, '_> {
    /// The engine will then reject the request, so the rest need no tokenizing.
    fn has_too_long_passage(&self) -> bool {
        let max_model_len = self.context.engine.max_model_len();
        self.passages
            .last()
            .is_some_and(|passage| passage.tokens.len() > max_model_len)
    }

    fn add_text(&mut self, text: &str, second: Option<&str>) -> Result<()> {
        if self.has_too_long_passage() {
            return Ok(());
        }
        let engine = self.context.engine;
        let passage = engine.pooling_input(self.field, text, second, &self.options)?;
        self.passages.push(passage);
        Ok(())
    }

    fn add_token_ids(&mut self, ids: Vec<i64>) -> Result<()> {
        self.expect_whole_pooling("token ids")?;
        let tokens = self.context.engine.token_ids(self.field, ids)?;
        self.add_tokens(tokens)
    }

    fn add_chats(
        &mut self,
        conversations: Vec<Vec<ConversationMessage>>,
        template: &JsonObject,
    ) -> Result<()> {
        self.expect_whole_pooling("messages")?;
        let mut num_ignored = None;
        for messages in conversations {
            let conversation = Conversation {
                field: self.field,
                messages,
                tools: Vec::new(),
                tool_choice: ToolChoice::None,
                template: take_struct(&mut template.clone(), &mut self.context.ignored)?,
            };
            let tokens = conversation.tokenize(self.context)?;
            self.add_tokens(tokens)?;
            // Each conversation reports the same unused variables.
            let ignored = &mut self.context.ignored.0;
            ignored.truncate(*num_ignored.get_or_insert(ignored.len()));
            if self.has_too_long_passage() {
                break;
            }
        }
        Ok(())
    }

    /// Only a text gets the prompt that some models leave out of the pooling.
    fn expect_whole_pooling(&self, found: &str) -> Result<()> {
        if self.pooler.first_pooled > 0 {
            let expected = "text for a model that does not pool its prompt";
            return Err(ApiError::bad_value(self.field, expected, found));
        }
        Ok(())
    }

    fn add_tokens(&mut self, mut tokens: Vec<u32>) -> Result<()> {
        if let Some(truncated) = self
            .options
            .encoding
            .cut
            .and_then(|cut| truncate(&tokens, cut))
        {
            tokens = truncated;
        }
        self.context.charge(self.field, size_of_val(&*tokens))?;
        self.passages.push(Passage {
            tokens,
            second_text: None,
        });
        Ok(())
    }

    fn add_prompts(&mut self, prompts: Vec<PromptInput>) -> Result<()> {
        check_input_count(self.field, prompts.len())?;
        for prompt in prompts {
            match prompt {
                PromptInput::Text(text) => self.add_text(&text, None)?,
                PromptInput::TokenIds(ids) => self.add_token_ids(ids)?,
            }
        }
        Ok(())
    }

    fn add_scored(&mut self, queries: &[String], documents: &[String]) -> Result<()> {
        if queries.len() != 1 && queries.len() != documents.len() {
            let expected = format!("{} texts, one for each query", queries.len());
            return Err(ApiError::bad_value(self.field, expected, documents.len()));
        }
        if self.pooler.task == Task::Embed {
            for text in queries.iter().chain(documents) {
                self.add_text(text, None)?;
            }
            return Ok(());
        }
        let num_labels = self.pooler.width;
        if num_labels != 1 {
            let message =
                format!("this model has {num_labels} labels, and scoring needs one; use /classify");
            return Err(ApiError::bad_field("model", message));
        }
        if let [query] = queries {
            let max_bytes = self.context.settings.max_body_bytes;
            let repeated_bytes = query.len().saturating_mul(documents.len());
            if repeated_bytes > max_bytes {
                let expected =
                    format!("so few that the query, once for each, has at most {max_bytes} bytes");
                return Err(ApiError::bad_value(self.field, expected, repeated_bytes));
            }
        }
        for (query, document) in queries.iter().cycle().zip(documents) {
            self.add_text(query, Some(document))?;
        }
        Ok(())
    }
}
