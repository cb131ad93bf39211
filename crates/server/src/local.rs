//! Requests from within the process, with the same fields and checks as those over HTTP.

use budget::Budget;
use engine::{Config, Engine, Images, Invalid, Output, Task, Ticket};
use serde_json::{Map, Value};

use crate::chat::ChatRequest;
use crate::context::RequestContext;
use crate::fields::Fields;
use crate::messages::Conversation;
use crate::params::Common;
use crate::pooling::PoolingRequest;
use crate::{App, Settings};

pub struct Local(App);

pub struct Submitted {
    pub ticket: Ticket,
    pub sequences: usize,
    /// Absent for a prompt that was given as tokens.
    pub prompt: Option<String>,
    pub prompt_tokens: Vec<u32>,
    /// The fields that had no effect.
    pub ignored: Vec<String>,
}

impl Local {
    pub fn new(engine: Engine, settings: Settings) -> Self {
        Self(App::new(engine, settings))
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// The text that the chat template makes of a body's messages.
    pub fn render(&self, body: Map<String, Value>) -> Result<String, Invalid> {
        let context = self.context();
        let conversation =
            Conversation::read(&context, &mut Fields::new(String::new(), body), true)?;
        context.engine.render(&conversation.chat, &context.budget)
    }

    /// The process's own requests have no limits but the machine's.
    fn context(&self) -> RequestContext<'_> {
        self.0.context(Budget::default(), 0)
    }

    /// `body` has `messages`, or one `prompt` and perhaps the URLs of its `images`. In both,
    /// `logprobs` is a number. With a `task` of embed or classify it asks for a vector, and may
    /// have a `second` text.
    pub fn submit(
        &self,
        body: Map<String, Value>,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Result<Submitted, Invalid> {
        let context = &self.context();
        let mut fields = Fields::new(String::new(), body);
        match fields.get::<String>("task")?.as_deref() {
            Some("embed") => return self.submit_pooling(Task::Embed, fields, sink),
            Some("classify") => return self.submit_pooling(Task::Classify, fields, sink),
            Some(other) => return Err(Invalid::value("task", "embed or classify", other)),
            None => {}
        }
        let logprobs = fields.get("logprobs")?;
        let (mut common, text, prompt) = match (fields.peek("messages"), fields.peek("prompt")) {
            (Some(_), _) => ChatRequest::read(context, &mut fields)
                .map(|chat| (chat.common, Some(chat.prompt_text), chat.prompt))?,
            (None, Some(Value::Array(_))) => {
                let tokens = context
                    .engine
                    .token_ids("prompt", fields.require::<Vec<i64>>("prompt")?)?;
                (Common::read(context, &mut fields)?, None, tokens.into())
            }
            (None, _) => {
                let text = fields.require::<String>("prompt")?;
                let urls = fields.or::<Vec<String>>("images", Vec::new())?;
                let settings = Config::new(
                    "mm_processor_kwargs",
                    fields.or("mm_processor_kwargs", Map::new())?.into(),
                );
                let images = Images {
                    urls: urls.into_iter().map(|url| ("image".into(), url)).collect(),
                    settings: settings.unwrap_or_default(),
                };
                let encoding =
                    context.encode_options(fields.or("add_special_tokens", true)?, false);
                let (prompt, unused) =
                    context.engine.prompt("prompt", &text, &images, &encoding)?;
                unused
                    .into_iter()
                    .for_each(|key| fields.report(format!("mm_processor_kwargs.{key}")));
                (Common::read(context, &mut fields)?, Some(text), prompt)
            }
        };
        common.params.logprobs = logprobs;
        let prompt = common.truncated_prompt(context.engine, prompt)?;
        let prompt_tokens = prompt.tokens().to_vec();
        let requests = context.engine.requests(vec![prompt], &common.params)?;
        let sequences = requests.len();
        let ticket = context.engine.submit(requests, sink);
        Ok(Submitted {
            ticket,
            sequences,
            prompt: text,
            prompt_tokens,
            ignored: fields.into_unread(),
        })
    }

    fn submit_pooling(
        &self,
        task: Task,
        mut fields: Fields,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Result<Submitted, Invalid> {
        let context = &self.context();
        let text = fields
            .peek("prompt")
            .and_then(Value::as_str)
            .map(String::from);
        let mut request = PoolingRequest::read(context, &mut fields, "prompt", Some(task))?;
        match fields.get::<String>("second")? {
            Some(second) => {
                request.add_text(context, &fields.require::<String>("prompt")?, Some(&second))?
            }
            None => request.add_inputs(context, &mut fields)?,
        }
        let ticket = context.engine.submit(request.requests(context)?, sink);
        let prompt_tokens = request.passages.swap_remove(0).tokens;
        Ok(Submitted {
            ticket,
            sequences: 1,
            prompt: text,
            prompt_tokens,
            ignored: fields.into_unread(),
        })
    }
}
