//! vLLM's Score API, and the Rerank API of Jina and Cohere. A cross-encoder scores each pair of
//! texts, and an embedding model gives their cosine similarity.

use engine::Output;
use models::Task;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::embeddings::PoolingResponseHeader;
use super::{Endpoint, PendingJob};
use crate::error::{ApiError, Result};
use crate::job::{Job, JobState, ResponseWriter};
use crate::request::base::BaseParams;
use crate::request::body::{IgnoredFields, shared_fields};
use crate::request::context::RequestContext;
use crate::request::deserialize::Mismatch;
use crate::request::pooling::{PoolingFields, PoolingInput, PoolingRequest, check_input_count};
use crate::request::submission::Submission;
use crate::response::json::to_json;

const EXPECTED_TEXTS: &str = "a string or a list of strings";
const DOCUMENTS_PER_SEARCH_UNIT: usize = 100;

/// It needs queries and documents, under any of their names.
#[derive(Deserialize, ToSchema)]
pub struct ScoreRequest {
    /// One query for all documents, or one for each.
    text_1: Option<ScoreTexts>,
    queries: Option<ScoreTexts>,
    data_1: Option<ScoreTexts>,
    text_2: Option<ScoreTexts>,
    documents: Option<ScoreTexts>,
    items: Option<ScoreTexts>,
    data_2: Option<ScoreTexts>,
    #[serde(skip)]
    limits: TokenLimits,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(ScoreRequest {
    limits: TokenLimits,
    base: BaseParams,
    pooling: PoolingFields
});

#[derive(Deserialize, ToSchema)]
pub struct RerankRequest {
    query: String,
    documents: ScoreTexts,
    /// 0 returns all.
    #[schema(minimum = 0)]
    top_n: Option<i64>,
    return_documents: Option<bool>,
    #[serde(skip)]
    limits: TokenLimits,
    #[serde(skip)]
    base: BaseParams,
    #[serde(skip)]
    pooling: PoolingFields,
}

shared_fields!(RerankRequest {
    limits: TokenLimits,
    base: BaseParams,
    pooling: PoolingFields
});

/// Longer texts lose their ends, before they are paired. 0 is no limit.
#[derive(Default, Deserialize, ToSchema)]
struct TokenLimits {
    #[schema(minimum = 0)]
    max_tokens_per_query: Option<i64>,
    #[schema(minimum = 0)]
    max_tokens_per_doc: Option<i64>,
}

/// A text may also be given as an object with a `text`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Value")]
enum ScoreTexts {
    Single(String),
    List(Vec<String>),
}

#[derive(Serialize, ToSchema)]
pub struct ScoreResponse<'a> {
    #[serde(flatten)]
    header: PoolingResponseHeader<'a>,
    data: Vec<ScoreResponseData>,
}

#[derive(Serialize, ToSchema)]
struct ScoreResponseData {
    index: usize,
    object: &'static str,
    score: f64,
}

#[derive(Serialize, ToSchema)]
pub struct RerankResponse<'a> {
    #[serde(flatten)]
    header: PoolingResponseHeader<'a>,
    results: Vec<RerankResult<'a>>,
    meta: RerankMeta,
}

/// The usage, as Cohere's clients read it.
#[derive(Serialize, ToSchema)]
struct RerankMeta {
    billed_units: BilledUnits,
    tokens: MetaTokens,
}

#[derive(Serialize, ToSchema)]
struct BilledUnits {
    search_units: usize,
}

#[derive(Serialize, ToSchema)]
struct MetaTokens {
    input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct RerankResult<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<RerankDocument<'a>>,
    relevance_score: f64,
}

#[derive(Serialize, ToSchema)]
struct RerankDocument<'a> {
    text: &'a str,
}

enum Scorer {
    CrossEncoder,
    /// The queries' outputs come before the documents'.
    Cosine {
        num_queries: usize,
    },
}

struct RerankWriter {
    scorer: Scorer,
    /// With `return_documents`.
    documents: Option<Vec<String>>,
    top_n: usize,
}

impl TryFrom<Value> for ScoreTexts {
    type Error = Mismatch;

    fn try_from(value: Value) -> Result<Self, Mismatch> {
        let text = |item: Value| match item.as_str().or(item["text"].as_str()) {
            Some(text) => Ok(text.to_owned()),
            None => Err(Mismatch::new(EXPECTED_TEXTS, &item)),
        };
        match value {
            Value::Array(items) => items
                .into_iter()
                .map(text)
                .collect::<Result<_, _>>()
                .map(Self::List),
            single => text(single).map(Self::Single),
        }
    }
}

impl ScoreTexts {
    fn into_vec(self, field: &str) -> Result<Vec<String>> {
        let texts = match self {
            Self::Single(text) => vec![text],
            Self::List(texts) => texts,
        };
        check_input_count(field, texts.len())?;
        Ok(texts)
    }
}

/// The first of a field's names that is set, and its texts.
fn first_set<const N: usize>(
    names: [(&'static str, Option<ScoreTexts>); N],
    ignored: &mut IgnoredFields,
) -> Result<(&'static str, Vec<String>)> {
    let (usual_name, _) = names[0];
    let mut set = names
        .into_iter()
        .filter_map(|(field, texts)| Some((field, texts?)));
    let Some((field, texts)) = set.next() else {
        return Err(ApiError::bad_value(usual_name, EXPECTED_TEXTS, "nothing"));
    };
    for (other, _) in set {
        ignored.push(other);
    }
    Ok((field, texts.into_vec(field)?))
}

impl Endpoint for ScoreRequest {
    type Response = ScoreResponse<'static>;

    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let queries = [
            ("text_1", self.text_1),
            ("queries", self.queries),
            ("data_1", self.data_1),
        ];
        let documents = [
            ("text_2", self.text_2),
            ("documents", self.documents),
            ("items", self.items),
            ("data_2", self.data_2),
        ];
        let (_, queries) = first_set(queries, ignored)?;
        let (field, documents) = first_set(documents, ignored)?;
        let num_queries = queries.len();
        let request = PoolingRequest {
            base: self.base,
            fields: self.pooling,
            input: PoolingInput::Score { queries, documents },
            field,
        };
        Ok(PendingJob::new(None, move |context| {
            let (submission, scorer) = process(context, request, &self.limits, num_queries)?;
            Ok(Job::run(submission, scorer))
        }))
    }
}

impl Endpoint for RerankRequest {
    type Response = RerankResponse<'static>;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        let documents = self.documents.into_vec("documents")?;
        let top_n = match self.top_n.unwrap_or(0) {
            0 => usize::MAX,
            count @ 1.. => count as usize,
            count => return Err(ApiError::bad_value("top_n", "at least 0", count)),
        };
        let returned = self
            .return_documents
            .unwrap_or(true)
            .then(|| documents.clone());
        let request = PoolingRequest {
            base: self.base,
            fields: self.pooling,
            input: PoolingInput::Score {
                queries: vec![self.query],
                documents,
            },
            field: "documents",
        };
        Ok(PendingJob::new(None, move |context| {
            let (submission, scorer) = process(context, request, &self.limits, 1)?;
            let writer = RerankWriter {
                scorer,
                documents: returned,
                top_n,
            };
            Ok(Job::run(submission, writer))
        }))
    }
}

fn process(
    context: &mut RequestContext,
    mut request: PoolingRequest,
    limits: &TokenLimits,
    num_queries: usize,
) -> Result<(Submission, Scorer)> {
    let task = context.engine.pooler()?.task;
    if let PoolingInput::Score { queries, documents } = &mut request.input {
        truncate(
            context,
            "max_tokens_per_query",
            limits.max_tokens_per_query,
            queries,
        )?;
        truncate(
            context,
            "max_tokens_per_doc",
            limits.max_tokens_per_doc,
            documents,
        )?;
    }
    let submission = request.process(context)?;
    let scorer = if task == Task::Embed {
        Scorer::Cosine { num_queries }
    } else {
        Scorer::CrossEncoder
    };
    Ok((submission, scorer))
}

fn truncate(
    context: &RequestContext,
    field: &str,
    limit: Option<i64>,
    texts: &mut [String],
) -> Result<()> {
    let max_tokens = match limit.unwrap_or(0) {
        0 => return Ok(()),
        count @ 1.. => count as usize,
        count => return Err(ApiError::bad_value(field, "at least 0", count)),
    };
    let tokenizer = context.engine.tokenizer(field)?;
    for text in texts {
        let kept = tokenizer.truncate_text(text, max_tokens, &context.budget);
        let len = kept
            .map_err(|error| ApiError::bad_field(field, error.message))?
            .len();
        text.truncate(len);
    }
    Ok(())
}

impl Scorer {
    /// One for each document.
    fn scores(&self, outputs: &[Output]) -> Vec<f64> {
        let &Self::Cosine { num_queries } = self else {
            return outputs
                .iter()
                .map(|output| output.vector[0].into())
                .collect();
        };
        let (queries, documents) = outputs.split_at(num_queries);
        let pairs = queries.iter().cycle().zip(documents);
        pairs
            .map(|(query, document)| dot(&query.vector, &document.vector).into())
            .collect()
    }
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl ResponseWriter for Scorer {
    fn id_prefix(&self) -> &'static str {
        "score-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let scores = self.scores(outputs).into_iter().enumerate();
        let data = scores.map(|(index, score)| ScoreResponseData {
            index,
            object: "score",
            score,
        });
        to_json(&ScoreResponse {
            header: PoolingResponseHeader::new(state),
            data: data.collect(),
        })
    }
}

impl ResponseWriter for RerankWriter {
    fn id_prefix(&self) -> &'static str {
        "rerank-"
    }

    fn full_response(&mut self, state: &JobState, outputs: &[Output]) -> String {
        let mut results = Vec::new();
        for (index, relevance_score) in self.scorer.scores(outputs).into_iter().enumerate() {
            let document = self.documents.as_ref().map(|documents| RerankDocument {
                text: &documents[index],
            });
            results.push(RerankResult {
                index,
                document,
                relevance_score,
            });
        }
        let meta = RerankMeta {
            billed_units: BilledUnits {
                search_units: results.len().div_ceil(DOCUMENTS_PER_SEARCH_UNIT),
            },
            tokens: MetaTokens {
                input_tokens: state.usage().prompt,
                output_tokens: 0,
            },
        };
        results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
        results.truncate(self.top_n);
        to_json(&RerankResponse {
            header: PoolingResponseHeader::new(state),
            results,
            meta,
        })
    }
}
