//! OpenAI's Completions API.

use std::collections::HashMap;
use std::iter::once;

use axum::response::sse::Event;
use engine::Output;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::choices::{ChoiceInfo, ResponseHeader, UsageInfo, choice_event, final_events};
use super::{Endpoint, PendingJob};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobState, ResponseWriter};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, shared_fields};
use crate::request::generation::{GenerationInput, GenerationOptions, GenerationRequest};
use crate::request::prompt::{PromptBatch, PromptInput};
use crate::request::sampling::SamplingParams;
use crate::request::structured_outputs::GuidedDecodingParams;
use crate::response::json::{LazyList, to_json};
use crate::response::logprobs::{CompletionLogProbs, PromptLogprobs};

/// OpenAI's default for this route.
const DEFAULT_MAX_TOKENS: usize = 16;
const OBJECT: &str = "text_completion";

#[derive(Deserialize, ToSchema)]
pub struct CompletionRequest {
    prompt: PromptBatch,
    #[schema(minimum = 0)]
    logprobs: Option<i64>,
    echo: Option<bool>,
    add_special_tokens: Option<bool>,
    /// The text after the completion, for a model that can fill in the middle.
    suffix: Option<String>,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    sampling: SamplingParams,
    #[serde(skip)]
    guided: GuidedDecodingParams,
}

shared_fields!(CompletionRequest {
    base: BaseParams,
    sampling: SamplingParams,
    guided: GuidedDecodingParams,
});

#[derive(Serialize, ToSchema)]
pub struct CompletionResponse<'a> {
    #[serde(flatten)]
    header: ResponseHeader<'a>,
    #[schema(value_type = Vec<CompletionResponseChoice>)]
    choices: LazyList<'a, CompletionResponseChoice<'a>>,
    usage: UsageInfo,
}

#[derive(Serialize, ToSchema)]
struct CompletionResponseChoice<'a> {
    text: String,
    logprobs: Option<CompletionLogProbs<'a>>,
    #[schema(value_type = Option<Vec<Option<Object>>>)]
    prompt_logprobs: Option<PromptLogprobs<'a>>,
    #[schema(value_type = Option<Vec<u32>>)]
    prompt_token_ids: Option<&'a [u32]>,
    #[serde(flatten)]
    info: ChoiceInfo<'a>,
}

struct CompletionWriter {
    /// With `echo`, each prompt's text.
    echoes: Vec<String>,
    logprobs: Option<usize>,
    prompt_logprobs: Option<usize>,
    keep_special_tokens: bool,
    /// The characters of each choice so far.
    text_offsets: HashMap<usize, usize>,
}

impl Endpoint for CompletionRequest {
    type Response = CompletionResponse<'static>;
    const CAN_STREAM: bool = true;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let mut prompts = self.prompt.into_vec();
        if prompts.is_empty() {
            // `[]` is one prompt without tokens, which the engine rejects.
            prompts.push(PromptInput::TokenIds(Vec::new()));
        }
        let add_special_tokens = self.add_special_tokens.unwrap_or(true);
        let input = match self.suffix.filter(|suffix| !suffix.is_empty()) {
            Some(suffix) => GenerationInput::FillInMiddle {
                prompts,
                suffix,
                add_special_tokens,
            },
            None => GenerationInput::Prompts {
                prompts,
                add_special_tokens,
            },
        };
        let request = GenerationRequest {
            base: self.base,
            sampling: self.sampling,
            guided: self.guided,
            input,
            options: GenerationOptions {
                logprobs: self.logprobs,
                echo: self.echo.unwrap_or(false),
                default_max_tokens: Some(DEFAULT_MAX_TOKENS),
                ..GenerationOptions::default()
            },
        };
        Ok(PendingJob::new(request.workload(), |context| {
            let processed = request.process(context)?;
            let writer = CompletionWriter {
                echoes: processed.echoes,
                logprobs: processed.logprobs,
                prompt_logprobs: processed.prompt_logprobs,
                keep_special_tokens: processed.keep_special_tokens,
                text_offsets: HashMap::new(),
            };
            Ok(Job::run(processed.submission, writer))
        }))
    }
}

impl CompletionWriter {
    fn choice<'a>(
        &mut self,
        state: &'a JobState,
        output: &'a Output,
        is_first: bool,
    ) -> CompletionResponseChoice<'a> {
        let formatter = state.logprob_formatter();
        let prompt = state.prompt(output);
        let echo = self
            .echoes
            .get(state.prompt_index(output))
            .filter(|_| is_first);
        let logprobs = self.logprobs.map(|count| {
            let offset = self.text_offsets.entry(output.index).or_default();
            let mut offsets = Vec::new();
            let mut echoed_tokens: &[u32] = &[];
            if let Some(text) = echo {
                offsets = formatter.prompt_offsets(text, prompt);
                *offset = text.chars().count();
                echoed_tokens = prompt;
            }
            for &token in &output.tokens {
                offsets.push(*offset);
                *offset += formatter.num_chars(token, self.keep_special_tokens);
            }
            // A prompt's first token has no logprob.
            let prompt_logprobs = once(None).chain(output.prompt_logprobs.iter().map(Some));
            let echoed = echoed_tokens.iter().copied().zip(prompt_logprobs);
            let generated = output
                .logprobs
                .iter()
                .map(|logprobs| (logprobs.chosen.token, Some(logprobs)));
            formatter.completion(echoed.chain(generated), count, offsets)
        });
        CompletionResponseChoice {
            text: format!("{}{}", echo.map_or("", String::as_str), output.text),
            logprobs,
            prompt_logprobs: self
                .prompt_logprobs
                .map(|count| formatter.prompt(&output.prompt_logprobs, count)),
            prompt_token_ids: (state.options.return_token_ids && is_first).then_some(prompt),
            info: ChoiceInfo::new(state, output),
        }
    }
}

impl ResponseWriter for CompletionWriter {
    fn id_prefix(&self) -> &'static str {
        "cmpl-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let choices = outputs
            .iter()
            .map(|output| self.choice(state, output, true));
        to_json(&CompletionResponse {
            header: ResponseHeader::new(state, OBJECT),
            choices: LazyList::new(choices),
            usage: state.usage().into(),
        })
    }

    fn stream_output(&mut self, state: &JobState, output: &Output, is_first: bool) -> Vec<Event> {
        let choice = self.choice(state, output, is_first);
        vec![choice_event(state, OBJECT, output, choice)]
    }

    fn stream_end(&mut self, state: &JobState, error: Option<ApiError>) -> Vec<Event> {
        final_events(state, OBJECT, error)
    }
}
