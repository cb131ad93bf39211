//! Scores of pairs of texts, and rankings by them. A cross-encoder reads each pair, and an embedder
//! gives their cosine.

use engine::{Invalid, Output, Task};
use serde_json::{Value, json};

use super::embeddings::envelope;
use crate::context::RequestContext;
use crate::fields::{Fields, shown};
use crate::job::{Job, Protocol, Turn};
use crate::pooling::{PoolingRequest, limit_count};

pub struct Scores {
    /// For an embedder: how many of the outputs, which come first, are the queries'.
    queries: Option<usize>,
}

pub struct Ranking {
    scores: Scores,
    documents: Option<Vec<String>>,
    most: usize,
}

/// From the first of these keys that is there: a text, or a list of texts or of objects that hold
/// one.
fn texts(
    fields: &mut Fields,
    keys: &[&'static str],
) -> Result<(&'static str, Vec<String>), Invalid> {
    let key = keys
        .iter()
        .copied()
        .find(|key| fields.peek(key).is_some())
        .unwrap_or(keys[0]);
    let items = match fields.take(key).unwrap_or_default() {
        Value::Array(items) => items,
        single => vec![single],
    };
    limit_count(key, items.len())?;
    let text = |item: &Value| {
        let text = item.as_str().or(item["text"].as_str()).map(String::from);
        text.ok_or_else(|| Invalid::value(key, "a string or a list of strings", shown(item)))
    };
    Ok((key, items.iter().map(text).collect::<Result<_, _>>()?))
}

/// One query goes with every document, and several go with one each.
fn pairs(
    context: &RequestContext,
    fields: &mut Fields,
    queries: &[String],
    (key, documents): (&'static str, &[String]),
) -> Result<(PoolingRequest, Scores), Invalid> {
    let mut request = PoolingRequest::read(context, fields, key, None)?;
    let pooler = context.engine.pooler()?;
    if queries.len() != 1 && queries.len() != documents.len() {
        return Err(Invalid::value(
            key,
            format_args!("{} texts, one for each query", queries.len()),
            documents.len(),
        ));
    }
    if pooler.task == Task::Embed {
        request.params.use_activation = Some(true);
        queries
            .iter()
            .chain(documents)
            .try_for_each(|text| request.add_text(context, text, None))?;
        return Ok((
            request,
            Scores {
                queries: Some(queries.len()),
            },
        ));
    }
    if pooler.width != 1 {
        return Err(Invalid::new(
            "model",
            format!(
                "this model has {} labels, and scoring needs one; use /classify",
                pooler.width
            ),
        ));
    }
    let repeated = queries[0].len().saturating_mul(documents.len());
    if queries.len() == 1 && repeated > context.settings.max_body_bytes {
        return Err(Invalid::value(
            key,
            format_args!(
                "so few that the query, once for each, has at most {} bytes",
                context.settings.max_body_bytes
            ),
            repeated,
        ));
    }
    queries
        .iter()
        .cycle()
        .zip(documents)
        .try_for_each(|(query, document)| request.add_text(context, query, Some(document)))?;
    Ok((request, Scores { queries: None }))
}

pub fn score(context: &RequestContext, fields: &mut Fields) -> Result<Job<Scores>, Invalid> {
    let (_, queries) = texts(fields, &["text_1", "queries", "data_1"])?;
    let (key, documents) = texts(fields, &["text_2", "documents", "items", "data_2"])?;
    let (request, scores) = pairs(context, fields, &queries, (key, &documents))?;
    Job::pooling(context, request, scores)
}

pub fn rerank(context: &RequestContext, fields: &mut Fields) -> Result<Job<Ranking>, Invalid> {
    let query = fields.require::<String>("query")?;
    let (key, documents) = texts(fields, &["documents"])?;
    fields.refuse("max_tokens_per_doc", &[], "use truncate_prompt_tokens")?;
    let most = match fields.or::<i64>("top_n", 0)? {
        0 => usize::MAX,
        count => count
            .try_into()
            .map_err(|_| Invalid::value("top_n", "at least 0", count))?,
    };
    let (request, scores) = pairs(context, fields, &[query], (key, &documents))?;
    Job::pooling(
        context,
        request,
        Ranking {
            scores,
            documents: fields.or("return_documents", true)?.then_some(documents),
            most,
        },
    )
}

impl Scores {
    fn of(&self, outputs: &[Output]) -> Vec<f32> {
        let Some((queries, documents)) = self.queries.map(|count| outputs.split_at(count)) else {
            return outputs.iter().map(|output| output.vector[0]).collect();
        };
        let cosine =
            |(a, b): (&Output, &Output)| a.vector.iter().zip(&b.vector).map(|(a, b)| a * b).sum();
        queries.iter().cycle().zip(documents).map(cosine).collect()
    }
}

impl Protocol for Scores {
    const ID_PREFIX: &str = "score-";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        let mut reply = envelope(turn);
        let scores = self.of(&outputs).into_iter().enumerate();
        reply["data"] = scores
            .map(|(index, score)| json!({"index": index, "object": "score", "score": score}))
            .collect();
        reply.to_string()
    }
}

impl Protocol for Ranking {
    const ID_PREFIX: &str = "rerank-";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        let mut reply = envelope(turn);
        let mut scores = Vec::from_iter(self.scores.of(&outputs).into_iter().enumerate());
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, score): (usize, f32)| {
            let document = self
                .documents
                .as_ref()
                .map(|documents| json!({"text": documents[index]}));
            json!({"index": index, "document": document, "relevance_score": score})
        };
        reply["results"] = scores.into_iter().take(self.most).map(result).collect();
        reply.to_string()
    }
}
