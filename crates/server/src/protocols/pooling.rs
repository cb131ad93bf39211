//! vLLM's Pooling API: the model's raw output, for a whole prompt or for each of its tokens.

use engine::Output;
use models::Task;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::embeddings::{EncodingFormat, EncodingParams, PoolingResponseHeader, to_base64};
use super::pooling_prompts::PoolingPrompts;
use super::{Endpoint, PendingJob};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobState, ResponseWriter};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, shared_fields};
use crate::request::pooling::PoolingFields;
use crate::response::json::{LazyList, to_json};

#[derive(Deserialize, ToSchema)]
pub struct PoolingApiRequest {
    /// By default the model's own, or the one in `--pooler-config`.
    task: Option<PoolingTask>,
    #[serde(skip)]
    encoding: EncodingParams,
    #[serde(skip)]
    prompts: PoolingPrompts,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(PoolingApiRequest {
    encoding: EncodingParams,
    prompts: PoolingPrompts,
    base: BaseParams,
    pooling: PoolingFields
});

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PoolingTask {
    Embed,
    Classify,
    TokenEmbed,
    TokenClassify,
}

#[derive(Serialize, ToSchema)]
pub struct PoolingResponse<'a> {
    #[serde(flatten)]
    header: PoolingResponseHeader<'a>,
    #[schema(value_type = Vec<PoolingResponseData>)]
    data: LazyList<'a, PoolingResponseData<'a>>,
}

#[derive(Serialize, ToSchema)]
struct PoolingResponseData<'a> {
    index: usize,
    object: &'static str,
    data: PoolingData<'a>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum PoolingData<'a> {
    Vector(&'a [f32]),
    PerToken(Vec<&'a [f32]>),
    /// The vectors of all tokens are joined.
    Base64(String),
}

struct PoolingWriter {
    format: EncodingFormat,
    per_token: bool,
}

impl Endpoint for PoolingApiRequest {
    type Response = PoolingResponse<'static>;

    fn translate(mut self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let format = self.encoding.format()?;
        Ok(PendingJob::new(None, move |context| {
            let pooler = context.engine.pooler()?;
            let (task, per_token) = match self.task {
                None => (pooler.task, pooler.per_token),
                Some(PoolingTask::Embed) => (Task::Embed, false),
                Some(PoolingTask::Classify) => (Task::Classify, false),
                Some(PoolingTask::TokenEmbed) => (Task::Embed, true),
                Some(PoolingTask::TokenClassify) => (Task::Classify, true),
            };
            if task != pooler.task {
                let tasks = match pooler.task {
                    Task::Classify => "classify or token_classify",
                    _ => "embed or token_embed",
                };
                let message = format!("task must be {tasks} for this model");
                return Err(ApiError::bad_field("task", message));
            }
            self.pooling.per_token = per_token;
            let request =
                self.prompts
                    .translate(task, self.base, self.pooling, &mut context.ignored)?;
            Ok(Job::run(
                request.process(context)?,
                PoolingWriter { format, per_token },
            ))
        }))
    }
}

impl PoolingWriter {
    fn data<'a>(&self, vector: &'a [f32], num_tokens: usize) -> PoolingData<'a> {
        match self.format {
            EncodingFormat::Base64 => PoolingData::Base64(to_base64(vector)),
            EncodingFormat::Float if self.per_token => {
                PoolingData::PerToken(vector.chunks(vector.len() / num_tokens).collect())
            }
            EncodingFormat::Float => PoolingData::Vector(vector),
        }
    }
}

impl ResponseWriter for PoolingWriter {
    fn id_prefix(&self) -> &'static str {
        "pooling-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let data = outputs.iter().map(|output| PoolingResponseData {
            index: output.index,
            object: "pooling",
            data: self.data(&output.vector, state.prompt(output).len()),
        });
        to_json(&PoolingResponse {
            header: PoolingResponseHeader::new(state),
            data: LazyList::new(data),
        })
    }
}
