//! SageMaker's one route. A body goes to the protocol that it and the model are meant for.

use std::marker::PhantomData;

use engine::Engine;
use models::Task;
use serde_json::Value;
use utoipa::openapi::schema::AnyOfBuilder;
use utoipa::openapi::{RefOr, Schema};

use super::chat::ChatCompletionRequest;
use super::completions::CompletionRequest;
use super::embeddings::{ClassificationRequest, EmbeddingRequest};
use super::pooling::PoolingApiRequest;
use super::score::{RerankRequest, ScoreRequest};
use super::{Endpoint, PendingJob};
use crate::error::{ApiError, Result};
use crate::openapi::ApiRouter;
use crate::request::body::{IgnoredFields, JsonObject, NamedSchemas, RequestBody, has_field};

const PATHS: &[&str] = &["/invocations"];
const SUMMARY: &str = "Answer as the route that the body is meant for";

struct GenerationInvocation(PendingJob);

/// `E` is the model's own protocol for plain inputs.
struct PoolingInvocation<E>(PendingJob, PhantomData<E>);

pub fn add_route(router: ApiRouter, engine: &Engine) -> ApiRouter {
    match engine.pooler() {
        Err(_) => router.post::<GenerationInvocation>(PATHS, SUMMARY),
        Ok(pooler) if pooler.per_token => {
            router.post::<PoolingInvocation<PoolingApiRequest>>(PATHS, SUMMARY)
        }
        Ok(pooler) if pooler.task == Task::Classify => {
            router.post::<PoolingInvocation<ClassificationRequest>>(PATHS, SUMMARY)
        }
        Ok(_) => router.post::<PoolingInvocation<EmbeddingRequest>>(PATHS, SUMMARY),
    }
}

fn take_job<E: Endpoint>(
    object: &mut JsonObject,
    ignored: &mut IgnoredFields,
) -> Result<PendingJob> {
    E::take_from(object, ignored)?.translate(ignored)
}

impl RequestBody for GenerationInvocation {
    fn take_from(object: &mut JsonObject, ignored: &mut IgnoredFields) -> Result<Self> {
        if has_field(object, "messages") {
            take_job::<ChatCompletionRequest>(object, ignored).map(Self)
        } else if has_field(object, "prompt") {
            take_job::<CompletionRequest>(object, ignored).map(Self)
        } else {
            let message = "this model generates text, so the body needs messages or prompt";
            Err(ApiError::bad_field("messages", message))
        }
    }

    fn body_schema(components: &mut NamedSchemas) -> RefOr<Schema> {
        AnyOfBuilder::new()
            .item(ChatCompletionRequest::body_schema(components))
            .item(CompletionRequest::body_schema(components))
            .into()
    }
}

impl Endpoint for GenerationInvocation {
    type Response = Value;
    const CAN_STREAM: bool = true;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        Ok(self.0)
    }
}

impl<E: Endpoint> RequestBody for PoolingInvocation<E> {
    fn take_from(object: &mut JsonObject, ignored: &mut IgnoredFields) -> Result<Self> {
        let has_any = |keys: &[&str]| keys.iter().any(|key| has_field(object, key));
        let task = object.get("task").and_then(Value::as_str);
        let take = if has_any(&["query"]) {
            take_job::<RerankRequest>
        } else if has_any(&["text_1", "queries", "data_1"]) {
            take_job::<ScoreRequest>
        } else if task.is_some_and(|task| task.starts_with("token_")) {
            take_job::<PoolingApiRequest>
        } else {
            take_job::<E>
        };
        Ok(Self(take(object, ignored)?, PhantomData))
    }

    fn body_schema(components: &mut NamedSchemas) -> RefOr<Schema> {
        AnyOfBuilder::new()
            .item(E::body_schema(components))
            .item(RerankRequest::body_schema(components))
            .item(ScoreRequest::body_schema(components))
            .item(PoolingApiRequest::body_schema(components))
            .into()
    }
}

impl<E: Endpoint> Endpoint for PoolingInvocation<E> {
    type Response = Value;

    fn translate(self, _ignored: &mut IgnoredFields) -> Result<PendingJob> {
        Ok(self.0)
    }
}
