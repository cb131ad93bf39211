//! The request to generate that every protocol translates into, and its processing into the
//! engine's requests.

use config::{Invalid, Params};
use engine::{Images, MAX_SEQUENCES, Prompt};
use serde::Deserialize;
use serde_json::Value;
use text::{ReasoningCounter, ReplyParser, Thinking, Tools, Truncation};
use utoipa::ToSchema;

use super::base::{BaseParams, TruncationSide, truncate};
use super::context::RequestContext;
use super::conversation::{Conversation, tokenize_with_images};
use super::fim::FimFormat;
use super::prompt::PromptInput;
use super::sampling::SamplingParams;
use super::structured_outputs::{GuidedDecodingParams, NamedConstraint};
use super::submission::Submission;
use crate::blocking::Workload;
use crate::error::{ApiError, Result, reject_unless};
use crate::footprint::{NUMBER_BYTES, text_bytes};
use crate::response::blocks::{CallIds, ContentBlocks};

const MAX_ECHO_BYTES: usize = 64 << 20;

pub struct GenerationRequest {
    pub base: BaseParams,
    pub sampling: SamplingParams,
    pub guided: GuidedDecodingParams,
    pub input: GenerationInput,
    pub options: GenerationOptions,
}

pub enum GenerationInput {
    Prompts {
        prompts: Vec<PromptInput>,
        add_special_tokens: bool,
    },
    /// The model writes what goes between each prompt and the suffix.
    FillInMiddle {
        prompts: Vec<PromptInput>,
        suffix: String,
        add_special_tokens: bool,
    },
    /// A text with a placeholder for each image.
    Multimodal {
        text: String,
        images: Images,
        add_special_tokens: bool,
    },
    Chat(Box<Conversation>, ChatOutputParams),
}

/// What each protocol spells in its own way.
#[derive(Default)]
pub struct GenerationOptions {
    pub logprobs: Option<i64>,
    /// For a caller that can take them in a stream, which no protocol can.
    pub prompt_logprobs: Option<i64>,
    pub echo: bool,
    /// Used without `max_tokens`, and lowered to what fits in the context.
    pub default_max_tokens: Option<usize>,
    /// Whether the client gave `default_max_tokens`, so that truncation must leave room for it.
    pub reserves_default_max_tokens: bool,
    pub field_names: FieldNames,
}

/// A protocol's names for the fields that errors may be about.
#[derive(Clone, Copy)]
pub struct FieldNames {
    pub prompt: &'static str,
    pub max_tokens: &'static str,
    pub stop: &'static str,
    pub thinking_token_budget: &'static str,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct ChatOutputParams {
    /// -1 is no limit.
    #[schema(minimum = -1)]
    pub thinking_token_budget: Option<i64>,
    include_reasoning: Option<bool>,
    #[schema(ignore)]
    modalities: Option<Value>,
}

pub struct ProcessedGeneration {
    pub submission: Submission,
    /// The text of a chat or a multimodal prompt.
    pub prompt_text: Option<String>,
    /// With `echo`, the text that goes before each prompt's output.
    pub echoes: Vec<String>,
    /// The parser state that each sequence of a chat starts from.
    pub blocks: ContentBlocks,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub keep_special_tokens: bool,
}

/// The state of a request while its input is tokenized.
struct Preprocessor<'a, 'b> {
    context: &'a mut RequestContext<'b>,
    options: GenerationOptions,
    params: Params,
    constraint: Option<NamedConstraint>,
    truncation: Option<Truncation>,
    prompts: Vec<Prompt>,
    prompt_text: Option<String>,
    echoes: Vec<String>,
    blocks: ContentBlocks,
}

impl Default for FieldNames {
    fn default() -> Self {
        Self {
            prompt: "prompt",
            max_tokens: "max_tokens",
            stop: "stop",
            thinking_token_budget: "thinking_token_budget",
        }
    }
}

impl FieldNames {
    /// Gives an error of the engine's, which knows only the completions API, this protocol's field.
    fn map_error(self, invalid: Invalid) -> ApiError {
        let field = match invalid.field.as_str() {
            "prompt" => return ApiError::bad_field(self.prompt, invalid.message),
            "max_tokens" => self.max_tokens,
            "stop" => self.stop,
            other => other,
        };
        if field == invalid.field {
            return invalid.into();
        }
        let message = format!(
            "{} (In this request, {} is {field}.)",
            invalid.message, invalid.field
        );
        ApiError::bad_field(field, message)
    }
}

impl GenerationRequest {
    /// It walks all messages, so it must not run on the listener's thread.
    pub fn workload(&self) -> Option<Workload> {
        if let GenerationInput::Chat(conversation, _) = &self.input
            && let Some(workload) = conversation.workload()
        {
            return Some(workload);
        }
        self.guided
            .may_compile_grammar()
            .then_some(Workload::Grammar)
    }

    /// Validates and tokenizes the request. This may download images and compile a grammar.
    pub fn process(self, context: &mut RequestContext) -> Result<ProcessedGeneration> {
        let engine = context.engine;
        engine.expect_generating()?;
        let base = self.base.validate(context, TruncationSide::Left)?;
        let output_options = self.sampling.output_options(context);
        let constraint = self.guided.into_constraint(context)?;
        let mut params = self.sampling.into_params(context, base.params)?;
        params.logprobs = self.options.logprobs;
        params.prompt_logprobs = params.prompt_logprobs.or(self.options.prompt_logprobs);
        params.default_max_tokens = self.options.default_max_tokens;
        let logprobs = engine.logprob_count("logprobs", params.logprobs)?;
        let prompt_logprobs = engine.logprob_count("prompt_logprobs", params.prompt_logprobs)?;

        let max_tokens = match (params.max_tokens, params.default_max_tokens) {
            (Some(max_tokens), _) => max_tokens.max(0) as usize,
            (None, Some(max_tokens)) if self.options.reserves_default_max_tokens => max_tokens,
            (None, _) => 1,
        };
        let prompt_room = engine.max_model_len().saturating_sub(max_tokens).max(1);
        let mut state = Preprocessor {
            context,
            options: self.options,
            params,
            constraint,
            truncation: base
                .truncation
                .map(|truncation| truncation.cut(prompt_room)),
            prompts: Vec::new(),
            prompt_text: None,
            echoes: Vec::new(),
            blocks: ContentBlocks::default(),
        };
        state.add_input(self.input)?;
        let mut submission = state.submission(output_options.return_token_ids)?;
        submission.request_id = base.request_id;
        submission.output_options = output_options;
        submission.reasoning_counter = state.params.thinking.as_ref().map(ReasoningCounter::new);
        Ok(ProcessedGeneration {
            submission,
            prompt_text: state.prompt_text,
            echoes: state.echoes,
            blocks: state.blocks,
            logprobs,
            prompt_logprobs,
            keep_special_tokens: state.params.keep_special_tokens,
        })
    }
}

impl Preprocessor<'_, '_> {
    fn add_input(&mut self, input: GenerationInput) -> Result<()> {
        match input {
            GenerationInput::Prompts {
                prompts,
                add_special_tokens,
            } => self.add_prompts(prompts, add_special_tokens),
            GenerationInput::FillInMiddle {
                prompts,
                suffix,
                add_special_tokens,
            } => self.add_fim_prompts(prompts, &suffix, add_special_tokens),
            GenerationInput::Multimodal {
                text,
                images,
                add_special_tokens,
            } => {
                let options = self.context.encode_options(add_special_tokens, false);
                let prompt =
                    tokenize_with_images(self.context, "prompt", &text, &images, &options)?;
                self.prompt_text = Some(text);
                self.add_truncated(prompt)
            }
            GenerationInput::Chat(conversation, output) => self.add_chat(*conversation, output),
        }
    }

    fn add_prompts(&mut self, prompts: Vec<PromptInput>, add_special_tokens: bool) -> Result<()> {
        check_prompt_count(prompts.len())?;
        if self.options.echo {
            // The echoed tokens have logprobs too.
            self.params.prompt_logprobs = self.params.prompt_logprobs.max(self.params.logprobs);
        }
        let engine = self.context.engine;
        let options = self
            .context
            .encode_options(add_special_tokens, self.truncation.is_none());
        for prompt in prompts {
            let (mut tokens, mut text) = match prompt {
                PromptInput::Text(text) => {
                    (engine.tokenize("prompt", &text, &options)?, Some(text))
                }
                PromptInput::TokenIds(ids) => (engine.token_ids("prompt", ids)?, None),
            };
            if let Some(truncated) = self.truncate(&tokens) {
                tokens = truncated;
                text = None;
            }
            if self.options.echo {
                self.echoes.push(match text {
                    Some(text) => text,
                    None if engine.tokenizer("echo").is_ok() => {
                        self.context.decode("echo", &tokens)?
                    }
                    None => String::new(),
                });
            }
            let is_too_long = tokens.len() > engine.max_model_len();
            self.prompts.push(tokens.into());
            // The engine will reject the request, so the rest need no tokenizing.
            if is_too_long {
                break;
            }
        }
        self.charge_echoes()
    }

    fn add_fim_prompts(
        &mut self,
        prompts: Vec<PromptInput>,
        suffix: &str,
        add_special_tokens: bool,
    ) -> Result<()> {
        check_prompt_count(prompts.len())?;
        let conflict = |other| {
            let message = format!("suffix cannot be combined with {other}; leave one out");
            Err(ApiError::bad_field("suffix", message))
        };
        if self.options.echo {
            return conflict("echo");
        }
        if self.truncation.is_some() {
            return conflict("truncate_prompt_tokens");
        }
        let format = FimFormat::new(self.context, suffix, add_special_tokens)?;
        if !self.params.ignore_eos {
            self.params.stop_token_ids.extend(&format.stop_token_ids);
        }
        for prompt in prompts {
            let tokens = format.tokenize(self.context, prompt)?;
            let is_too_long = tokens.len() > self.context.engine.max_model_len();
            self.prompts.push(tokens.into());
            if is_too_long {
                break;
            }
        }
        Ok(())
    }

    fn add_chat(&mut self, conversation: Conversation, output: ChatOutputParams) -> Result<()> {
        let is_text = |value: &Value| value.as_array().is_some_and(|list| *list == ["text"]);
        reject_unless(
            "modalities",
            &output.modalities,
            is_text,
            "only text is generated",
        )?;
        let mut callable = conversation.callable_tools(self.context)?;
        let num_earlier_calls = conversation.num_tool_calls();
        let prefill = conversation.assistant_prefill();
        if self.options.echo {
            self.echoes.push(prefill.clone());
        }
        self.charge_echoes()?;
        let rendered = conversation.render(self.context, callable.is_some())?;
        let prompt = rendered.tokenize(self.context, self.truncation.is_none())?;

        let format = &self.context.formats.reply;
        let budget_field = self.options.field_names.thinking_token_budget;
        if format.has_reasoning() {
            let mut budget = thinking_budget(budget_field, output.thinking_token_budget)?;
            // This also turns reasoning off for a template that has no switch for it.
            if rendered.disables_thinking {
                budget = Some(0);
            }
            let prefill = if rendered.continues_final_message {
                prefill.as_str()
            } else {
                ""
            };
            self.params.thinking = Thinking::after(format, &rendered.text, prefill, budget);
        } else if output.thinking_token_budget.is_some() {
            self.context.ignored.push(budget_field);
        }
        if let Some(callable) = &mut callable {
            self.constraint =
                callable.constrain(self.constraint.take(), &mut self.context.ignored)?;
        }

        let tools = callable.map(|callable| callable.tools);
        self.params.markers = format.markers();
        self.params
            .markers
            .extend(tools.as_ref().map(Tools::markers));
        let call_ids = tools.as_ref().map(|tools| CallIds {
            tools: tools.clone(),
            num_earlier_calls,
        });
        let thinking = self.params.thinking.as_ref();
        let parser = ReplyParser::new(format.clone(), thinking, tools, self.params.stream);
        let include_reasoning = output.include_reasoning.unwrap_or(true);
        self.blocks = ContentBlocks::new(parser, call_ids, include_reasoning);
        self.prompt_text = Some(rendered.text);
        self.add_truncated(prompt)
    }

    fn truncate(&self, tokens: &[u32]) -> Option<Vec<u32>> {
        truncate(tokens, self.truncation?)
    }

    fn add_truncated(&mut self, prompt: Prompt) -> Result<()> {
        match self.truncate(prompt.tokens()) {
            None => self.prompts.push(prompt),
            Some(_) if prompt.has_images() => {
                let message = "a prompt with images cannot be truncated; send less";
                return Err(ApiError::bad_field("truncate_prompt_tokens", message));
            }
            Some(tokens) => self.prompts.push(tokens.into()),
        }
        Ok(())
    }

    fn charge_echoes(&self) -> Result<()> {
        let n = self.params.n.unwrap_or(1).max(1) as usize;
        let total = n.saturating_mul(self.echoes.iter().map(String::len).sum());
        if total > MAX_ECHO_BYTES {
            let expected = format_args!("of at most {MAX_ECHO_BYTES} bytes, counting each n times");
            return Err(ApiError::bad_value("echo", expected, total));
        }
        let bytes: usize = self.echoes.iter().map(|echo| text_bytes(echo)).sum();
        self.context.charge("echo", n * bytes)
    }

    fn submission(&mut self, return_token_ids: bool) -> Result<Submission> {
        let names = self.options.field_names;
        let constraint = self.constraint.take();
        self.params.constraint = constraint.map(|named| (named.field, named.constraint));
        let prompts = std::mem::take(&mut self.prompts);
        let prompt_token_ids: Vec<_> = prompts
            .iter()
            .map(|prompt| prompt.tokens().to_vec())
            .collect();
        let requests = self.context.engine.requests(prompts, &self.params);
        let requests = requests.map_err(|invalid| names.map_error(invalid))?;
        let submission = Submission::new(requests, prompt_token_ids, self.params.adapter.take());

        let mut bytes_per_token = size_of::<u32>();
        if return_token_ids {
            bytes_per_token += submission.sequences_per_prompt() * NUMBER_BYTES;
        }
        self.context.charge(
            names.prompt,
            submission.num_prompt_tokens() * bytes_per_token,
        )?;
        Ok(submission)
    }
}

fn check_prompt_count(count: usize) -> Result<()> {
    if count > MAX_SEQUENCES {
        let expected = format_args!("at most {MAX_SEQUENCES} prompts");
        return Err(ApiError::bad_value("prompt", expected, count));
    }
    Ok(())
}

fn thinking_budget(field: &str, budget: Option<i64>) -> Result<Option<usize>> {
    match budget {
        None | Some(-1) => Ok(None),
        Some(budget @ 0..) => Ok(Some(budget as usize)),
        Some(budget) => Err(ApiError::bad_value(
            field,
            "at least 0, or -1 for none",
            budget,
        )),
    }
}
