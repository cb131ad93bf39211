//! The handle that callers hold: it checks input on their threads, and submits it to the replicas.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use budget::Budget;
use config::{Invalid, Params, PoolingParams};
use ops::{Error, bail};
use plan::PlanReport;
use plan::pooling::{InputOptions, Pooler};
use scheduler::{RequestId, Stats};
use text::{Chat, ChatTemplate, EncodeOptions, Passage, Tokenizer};

use crate::command::{Command, CommandSender, EngineCoreRequest, OutputRoute, ResetScope};
use crate::events::Observer;
use crate::input_processor::InputProcessor;
use crate::lora::AdapterRegistry;
use crate::output::{Output, OutputSink};
use crate::prompt::{Images, Prompt};
use crate::replicas::Replicas;
use crate::request::Request;

pub struct Engine {
    replicas: Replicas,
    next_id: AtomicU64,
    input: InputProcessor,
    plan: PlanReport,
}

/// Submitted requests. Dropping it aborts those that have not finished.
#[must_use]
pub struct Ticket {
    senders: Arc<[CommandSender]>,
    ids: Range<RequestId>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        for sender in self.senders.iter() {
            sender.send(Command::Abort(self.ids.clone()));
        }
    }
}

/// Running requests.
impl Engine {
    pub(crate) fn new(replicas: Replicas, input: InputProcessor, plan: PlanReport) -> Self {
        Self {
            replicas,
            next_id: AtomicU64::new(0),
            input,
            plan,
        }
    }

    /// Queues requests. `sink` runs on the engine's thread, so it must not block; it is dropped
    /// once all have finished, or earlier if the engine stops.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Ticket {
        let num_requests = requests.len() as RequestId;
        let first_id = self.next_id.fetch_add(num_requests, Ordering::Relaxed);
        let sink: OutputSink = Arc::new(sink);
        let arrival = Instant::now();
        let senders = self.replicas.senders.clone();
        let mut by_rank: Vec<Vec<_>> = senders.iter().map(|_| Vec::new()).collect();
        for (index, request) in requests.into_iter().enumerate() {
            let (rank, load) = self.replicas.assign(&request);
            by_rank[rank].push(EngineCoreRequest {
                id: first_id + index as RequestId,
                request,
                route: OutputRoute {
                    index,
                    sink: sink.clone(),
                    arrival,
                    load,
                },
            });
        }
        for (sender, requests) in senders.iter().zip(by_rank) {
            if !requests.is_empty() {
                sender.send(Command::Add(requests));
            }
        }
        Ticket {
            senders,
            ids: first_id..first_id + num_requests,
        }
    }

    /// Runs requests to their end, calling `on_output` with their outputs as they come.
    pub fn run(
        &self,
        requests: Vec<Request>,
        mut on_output: impl FnMut(Output),
    ) -> Result<(), Error> {
        let (sender, outputs) = mpsc::channel();
        let mut num_unfinished = requests.len();
        let _ticket = self.submit(requests, move |output| _ = sender.send(output));
        for output in outputs {
            if let Some(finish) = &output.finish {
                finish.check()?;
                num_unfinished -= 1;
            }
            on_output(output);
        }
        if num_unfinished > 0 {
            bail!(
                "engine-stopped",
                "the engine stopped with {num_unfinished} requests unfinished"
            );
        }
        Ok(())
    }

    /// Runs requests to their end, and returns their outputs in the requests' order.
    pub fn generate(&self, requests: Vec<Request>) -> Result<Vec<Output>, Error> {
        let mut outputs = Vec::new();
        self.run(requests, |output| outputs.push(output))?;
        outputs.sort_by_key(|output| output.index);
        Ok(outputs)
    }
}

/// The prefix cache.
impl Engine {
    /// Forgets the prefixes in memory, and with `reset_external` this model's on disk too. Returns
    /// whether it has.
    ///
    /// It fails while requests run, unless `reset_running_requests` has them preempted.
    pub fn reset_prefix_cache(&self, reset_running_requests: bool, reset_external: bool) -> bool {
        let scope = ResetScope {
            running_requests: reset_running_requests,
            external: reset_external,
        };
        let replies = self.ask_replicas(|reply| Command::ResetPrefixCache(scope, reply));
        replies.len() == self.replicas.senders.len() && !replies.contains(&false)
    }

    /// Waits until the prefixes computed so far are in `kv_cache_dir`. Dropping the engine does so
    /// too.
    pub fn flush_prefixes(&self) {
        if self.plan.config.cache.has_disk_cache {
            self.ask_replicas(Command::FlushPrefixes);
        }
    }

    /// Waits until each replica has handled a command, or has stopped.
    fn ask_replicas<T>(&self, command: impl Fn(mpsc::Sender<T>) -> Command) -> Vec<T> {
        let (reply, replies) = mpsc::channel();
        for sender in self.replicas.senders.iter() {
            sender.send(command(reply.clone()));
        }
        drop(reply);
        replies.iter().collect()
    }
}

/// Health and metrics.
impl Engine {
    pub fn is_running(&self) -> bool {
        self.replicas.are_running()
    }

    /// Summed over all replicas.
    pub fn stats(&self) -> Stats {
        self.replicas
            .statuses()
            .fold(Stats::default(), |total, status| total + status.stats)
    }

    /// How long the slowest replica has been at its current step. Zero while all are idle.
    pub fn step_time(&self) -> Duration {
        let starts = self
            .replicas
            .statuses()
            .filter_map(|status| status.busy_since);
        starts.min().map_or(Duration::ZERO, |start| start.elapsed())
    }

    /// Replaces any earlier observer.
    pub fn observe(&self, observer: Observer) {
        for sender in self.replicas.senders.iter() {
            sender.send(Command::Observe(observer.clone()));
        }
    }

    pub fn plan(&self) -> &PlanReport {
        &self.plan
    }
}

/// Input processing. `field` is the request's field that an error names.
impl Engine {
    pub fn max_model_len(&self) -> usize {
        self.input.max_model_len
    }

    pub fn vocabulary(&self) -> usize {
        self.input.vocab_size
    }

    /// What a request gets for the parameters that it leaves out.
    pub fn default_params(&self) -> &Params {
        &self.input.defaults.params
    }

    /// The LoRA adapters, which can be loaded and unloaded if `Options::max_loras` gives slots.
    pub fn adapters(&self) -> &AdapterRegistry {
        &self.input.adapters
    }

    /// The tokenizer, or why `field` cannot do without one.
    pub fn tokenizer(&self, field: &str) -> Result<&Tokenizer, Invalid> {
        self.input.tokenizer(field)
    }

    /// The chat template, if there is one that works.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.input.chat_template.as_ref().ok()?.as_ref()
    }

    /// Applies the chat template to a conversation.
    pub fn render(&self, chat: &Chat, budget: &Budget) -> Result<String, Invalid> {
        self.input.apply_chat_template(chat, budget)
    }

    /// Tokenizes a text, with the default options.
    pub fn encode(
        &self,
        field: &str,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<Vec<u32>, Invalid> {
        let options = EncodeOptions {
            add_special_tokens,
            ..EncodeOptions::default()
        };
        self.input.tokenize(field, text, &options)
    }

    pub fn tokenize(
        &self,
        field: &str,
        text: &str,
        options: &EncodeOptions,
    ) -> Result<Vec<u32>, Invalid> {
        self.input.tokenize(field, text, options)
    }

    /// Where tokenizing gives up on a text that must fit the context.
    pub fn max_counted_tokens(&self) -> usize {
        self.input.max_counted_tokens()
    }

    /// Checks that each id is in the vocabulary.
    pub fn token_ids(
        &self,
        field: &str,
        ids: impl IntoIterator<Item = i64>,
    ) -> Result<Vec<u32>, Invalid> {
        self.input.validate_token_ids(field, ids)
    }

    /// Checks a number of logprobs against `--max-logprobs`.
    pub fn logprob_count(&self, field: &str, value: Option<i64>) -> Result<Option<usize>, Invalid> {
        self.input.validate_logprobs(field, value)
    }

    /// The text that stands for an image in a prompt, if the model takes images.
    pub fn image_placeholder(&self) -> Option<String> {
        self.input.image_placeholder()
    }

    /// Tokenizes a text and preprocesses its images. Also gives the keys of their settings that
    /// have no effect.
    ///
    /// It may download and decode for a while, on the caller's thread.
    pub fn prompt(
        &self,
        field: &str,
        text: &str,
        images: &Images,
        options: &EncodeOptions,
    ) -> Result<(Prompt, Vec<String>), Invalid> {
        self.input.process_prompt(field, text, images, options)
    }

    /// Fails for a pooling model.
    pub fn expect_generating(&self) -> Result<(), Invalid> {
        self.input.expect_generating()
    }

    /// `n` requests for each prompt, prompt after prompt.
    pub fn requests(
        &self,
        prompts: Vec<impl Into<Prompt>>,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        let prompts = prompts.into_iter().map(Into::into).collect();
        self.input.generation_requests(prompts, params)
    }

    /// How the model pools, or why it does not.
    pub fn pooler(&self) -> Result<&Pooler, Invalid> {
        self.input.pooler()
    }

    /// The tokens of a text, or of a query and a document, in the pooling model's format.
    pub fn pooling_input(
        &self,
        field: &str,
        text: &str,
        document: Option<&str>,
        options: &InputOptions,
    ) -> Result<Passage, Invalid> {
        self.input.pooling_input(field, text, document, options)
    }

    /// One request for each passage, whose output has its vector. Of `params`, only those that
    /// choose where it runs count.
    pub fn pooling_requests(
        &self,
        field: &str,
        passages: Vec<Passage>,
        pooling: PoolingParams,
        params: &Params,
    ) -> Result<Vec<Request>, Invalid> {
        self.input
            .pooling_requests(field, passages, pooling, params)
    }
}
