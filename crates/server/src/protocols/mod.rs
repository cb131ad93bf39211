//! The request and response types of each API, and their translation to and from the
//! protocol-neutral ones.

pub mod anthropic;
pub mod chat;
mod choices;
pub mod completions;
pub mod embeddings;
pub mod invocations;
pub mod lora;
pub mod pooling;
mod pooling_prompts;
pub mod prefix_cache;
pub mod responses;
pub mod score;
pub mod status;
pub mod tokenize;
mod tool_images;

use utoipa::ToSchema;

use crate::blocking::Workload;
use crate::error::Result;
use crate::job::Job;
use crate::request::body::{IgnoredFields, JsonObject, RequestBody};
use crate::request::context::RequestContext;

/// The body of a POST route.
pub trait Endpoint: RequestBody + 'static {
    /// For the OpenAPI document.
    type Response: ToSchema;
    const CAN_STREAM: bool = false;
    /// Whether it answers with a sentence instead of JSON.
    const IS_PLAIN_TEXT: bool = false;

    /// Does only cheap work, and leaves the rest to the `PendingJob`.
    fn translate(self, ignored: &mut IgnoredFields) -> Result<PendingJob>;

    fn parse(object: JsonObject) -> Result<(PendingJob, IgnoredFields)> {
        let (request, mut ignored) = Self::from_object(object)?;
        let job = request.translate(&mut ignored)?;
        Ok((job, ignored))
    }
}

type ProcessFn = dyn FnOnce(&mut RequestContext) -> Result<Job> + Send;

/// A translated request that has yet to be validated and tokenized.
pub struct PendingJob {
    /// Chooses the queue that it waits in.
    pub workload: Option<Workload>,
    process: Box<ProcessFn>,
}

impl PendingJob {
    fn new(
        workload: Option<Workload>,
        process: impl FnOnce(&mut RequestContext) -> Result<Job> + Send + 'static,
    ) -> Self {
        Self {
            workload,
            process: Box::new(process),
        }
    }

    pub fn process(self, context: &mut RequestContext) -> Result<Job> {
        (self.process)(context)
    }
}
