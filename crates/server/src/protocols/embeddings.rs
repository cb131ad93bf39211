//! OpenAI's Embeddings API, and vLLM's Classification API.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use engine::Output;
use models::Task;
use ops::Float;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::pooling_prompts::PoolingPrompts;
use super::{Endpoint, PendingJob};
use crate::error::{Result, reject_unless};
use crate::job::{Job, JobState, ResponseWriter};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, shared_fields};
use crate::request::pooling::PoolingFields;
use crate::response::json::{LazyList, to_json};

#[derive(Deserialize, ToSchema)]
pub struct EmbeddingRequest {
    #[serde(skip)]
    encoding: EncodingParams,
    #[serde(skip)]
    prompts: PoolingPrompts,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(EmbeddingRequest {
    encoding: EncodingParams,
    prompts: PoolingPrompts,
    base: BaseParams,
    pooling: PoolingFields
});

#[derive(Default, Deserialize, ToSchema)]
pub struct EncodingParams {
    encoding_format: Option<EncodingFormat>,
    #[schema(ignore)]
    embed_dtype: Option<Value>,
    #[schema(ignore)]
    endianness: Option<Value>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum EncodingFormat {
    Float,
    Base64,
}

#[derive(Deserialize, ToSchema)]
pub struct ClassificationRequest {
    #[serde(skip)]
    prompts: PoolingPrompts,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(ClassificationRequest {
    prompts: PoolingPrompts,
    base: BaseParams,
    pooling: PoolingFields
});

/// The fields of every pooling response, apart from its data.
#[derive(Serialize, ToSchema)]
pub struct PoolingResponseHeader<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    usage: PoolingUsage,
}

#[derive(Serialize, ToSchema)]
struct PoolingUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct EmbeddingResponse<'a> {
    #[serde(flatten)]
    header: PoolingResponseHeader<'a>,
    #[schema(value_type = Vec<EmbeddingResponseData>)]
    data: LazyList<'a, EmbeddingResponseData<'a>>,
}

#[derive(Serialize, ToSchema)]
struct EmbeddingResponseData<'a> {
    index: usize,
    object: &'static str,
    embedding: Embedding<'a>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Embedding<'a> {
    Float(&'a [f32]),
    Base64(String),
}

#[derive(Serialize, ToSchema)]
pub struct ClassificationResponse<'a> {
    #[serde(flatten)]
    header: PoolingResponseHeader<'a>,
    #[schema(value_type = Vec<ClassificationData>)]
    data: LazyList<'a, ClassificationData<'a>>,
}

#[derive(Serialize, ToSchema)]
struct ClassificationData<'a> {
    index: usize,
    label: Option<&'a str>,
    probs: Vec<f64>,
    num_classes: usize,
}

struct EmbeddingWriter {
    format: EncodingFormat,
}

struct ClassificationWriter {
    labels: Vec<String>,
}

impl Endpoint for EmbeddingRequest {
    type Response = EmbeddingResponse<'static>;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let format = self.encoding.format()?;
        let request = self
            .prompts
            .translate(Task::Embed, self.base, self.pooling, ignored)?;
        Ok(PendingJob::new(None, move |context| {
            Ok(Job::run(
                request.process(context)?,
                EmbeddingWriter { format },
            ))
        }))
    }
}

impl Endpoint for ClassificationRequest {
    type Response = ClassificationResponse<'static>;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let request = self
            .prompts
            .translate(Task::Classify, self.base, self.pooling, ignored)?;
        Ok(PendingJob::new(None, |context| {
            let submission = request.process(context)?;
            let labels = context.engine.pooler()?.labels.clone();
            Ok(Job::run(submission, ClassificationWriter { labels }))
        }))
    }
}

impl<'a> PoolingResponseHeader<'a> {
    pub fn new(state: &'a JobState) -> Self {
        let prompt_tokens = state.usage().prompt;
        Self {
            id: &state.id,
            object: "list",
            created: state.created,
            model: &state.model,
            usage: PoolingUsage {
                prompt_tokens,
                completion_tokens: 0,
                total_tokens: prompt_tokens,
            },
        }
    }
}

impl EncodingParams {
    pub fn format(&self) -> Result<EncodingFormat> {
        let advice = "leave it out";
        reject_unless(
            "embed_dtype",
            &self.embed_dtype,
            |dtype| dtype == "float32",
            advice,
        )?;
        let is_little = |order: &Value| order == "little" || order == "native";
        reject_unless("endianness", &self.endianness, is_little, advice)?;
        Ok(self.encoding_format.unwrap_or(EncodingFormat::Float))
    }
}

pub fn to_base64(vector: &[f32]) -> String {
    BASE64_STANDARD.encode(Float::F32.encode_all(vector))
}

impl EncodingFormat {
    fn encode(self, vector: &[f32]) -> Embedding<'_> {
        match self {
            Self::Float => Embedding::Float(vector),
            Self::Base64 => Embedding::Base64(to_base64(vector)),
        }
    }
}

impl ResponseWriter for EmbeddingWriter {
    fn id_prefix(&self) -> &'static str {
        "embd-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let data = outputs.iter().map(|output| EmbeddingResponseData {
            index: output.index,
            object: "embedding",
            embedding: self.format.encode(&output.vector),
        });
        to_json(&EmbeddingResponse {
            header: PoolingResponseHeader::new(state),
            data: LazyList::new(data),
        })
    }
}

impl ResponseWriter for ClassificationWriter {
    fn id_prefix(&self) -> &'static str {
        "classify-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let data = outputs.iter().map(|output| {
            let labeled = self.labels.iter().zip(&output.vector);
            let best = labeled.max_by(|(_, a), (_, b)| a.total_cmp(b));
            ClassificationData {
                index: output.index,
                label: best.map(|(label, _)| label.as_str()),
                probs: output.vector.iter().copied().map(f64::from).collect(),
                num_classes: output.vector.len(),
            }
        });
        to_json(&ClassificationResponse {
            header: PoolingResponseHeader::new(state),
            data: LazyList::new(data),
        })
    }
}
