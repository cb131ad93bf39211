//! Embeddings, and a classifier's labels.

use base64::Engine as _;
use engine::{Float, Invalid, Output, Task};
use serde_json::{Value, json};

use crate::context::RequestContext;
use crate::fields::{Fields, shown};
use crate::job::{Job, Protocol, Turn};
use crate::pooling::PoolingRequest;

pub struct Embeddings {
    is_base64: bool,
}

pub struct Labels(Vec<String>);

pub fn embed(context: &RequestContext, fields: &mut Fields) -> Result<Job<Embeddings>, Invalid> {
    let mut request = PoolingRequest::read(context, fields, "input", Some(Task::Embed))?;
    fields.refuse("embed_dtype", &[json!("float32")], "leave it out")?;
    fields.refuse(
        "endianness",
        &[json!("little"), json!("native")],
        "leave it out",
    )?;
    let is_base64 = match fields
        .or("encoding_format", String::from("float"))?
        .as_str()
    {
        known @ ("float" | "base64") => known == "base64",
        other => {
            return Err(Invalid::value(
                "encoding_format",
                "float or base64",
                shown(&other.into()),
            ));
        }
    };
    request.add_inputs(context, fields)?;
    Job::pooling(context, request, Embeddings { is_base64 })
}

pub fn classify(context: &RequestContext, fields: &mut Fields) -> Result<Job<Labels>, Invalid> {
    let mut request = PoolingRequest::read(context, fields, "input", Some(Task::Classify))?;
    request.add_inputs(context, fields)?;
    Job::pooling(
        context,
        request,
        Labels(context.engine.pooler()?.labels.clone()),
    )
}

/// All of a reply but its data.
pub fn envelope(turn: &Turn) -> Value {
    let tokens = turn.usage().prompt;
    let usage = json!({"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens});
    json!({"id": turn.id, "object": "list", "created": turn.created, "model": turn.model, "usage": usage})
}

impl Protocol for Embeddings {
    const ID_PREFIX: &str = "embd-";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        // As values the numbers would take several times the memory, and twice the digits.
        let entry = |Output { index, vector, .. }: Output| {
            let numbers = match self.is_base64 {
                true => format!(
                    "\"{}\"",
                    base64::prelude::BASE64_STANDARD.encode(Float::F32.encode_all(&vector))
                ),
                false => serde_json::to_string(&vector).unwrap_or_default(),
            };
            format!(r#"{{"index":{index},"object":"embedding","embedding":{numbers}}}"#)
        };
        format!(
            r#"{{"data":[{}],{}"#,
            Vec::from_iter(outputs.into_iter().map(entry)).join(","),
            &envelope(turn).to_string()[1..]
        )
    }
}

impl Protocol for Labels {
    const ID_PREFIX: &str = "classify-";

    fn whole(&mut self, turn: &Turn, outputs: Vec<Output>) -> String {
        let entry = |Output { index, vector, .. }: Output| {
            let label = self
                .0
                .iter()
                .zip(&vector)
                .max_by(|a, b| a.1.total_cmp(b.1))
                .map(|(label, _)| label);
            json!({"index": index, "label": label, "probs": vector, "num_classes": vector.len()})
        };
        let mut reply = envelope(turn);
        reply["data"] = outputs.into_iter().map(entry).collect();
        reply.to_string()
    }
}
