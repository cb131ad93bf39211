//! The handle that callers hold.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use ops::{Result, bail};
use plan::pooling::Pooler;
use plan::{GenerationDefaults, MultimodalProcessor, PlanReport};
use scheduler::{RequestId, Stats};
use text::{ChatTemplate, GrammarCompiler, Tokenizer};

use crate::generation::Sink;
use crate::replicas::{Replica, Replicas};
use crate::run_loop::{Command, RunLoop};
use crate::{Finish, Invalid, Observer, Output, Params, Request};

pub struct Engine {
    replicas: Replicas,
    next_id: AtomicU64,
    /// Absent without a tokenizer.
    pub(crate) grammar_compiler: Option<GrammarCompiler>,
    tokenizer: Option<Arc<Tokenizer>>,
    pub(crate) setup: Setup,
}

/// What requests are read and checked against.
pub(crate) struct Setup {
    /// A broken template does not stop a model from serving completions.
    pub template: Result<Option<ChatTemplate>>,
    pub mm_processor: Option<MultimodalProcessor>,
    pub pooler: Option<Arc<Pooler>>,
    pub vocabulary: usize,
    pub max_model_len: usize,
    pub max_logprobs: usize,
    pub defaults: GenerationDefaults,
    pub adapters: Vec<String>,
    pub plan: PlanReport,
}

/// Submitted requests. Dropping it aborts those that have not finished.
#[must_use]
pub struct Ticket {
    inboxes: Arc<[mpsc::Sender<Command>]>,
    ids: Range<RequestId>,
}

impl Engine {
    pub(crate) fn spawn(run_loops: Vec<RunLoop>, setup: Setup) -> Result<Self> {
        let tokenizer = run_loops[0].tokenizer.clone();
        let grammar_compiler = tokenizer.clone().map(|tokenizer| {
            GrammarCompiler::new(
                tokenizer,
                setup.vocabulary,
                setup.defaults.end_of_sequence.clone(),
            )
        });
        Ok(Self {
            replicas: Replicas::spawn(run_loops)?,
            next_id: 0.into(),
            grammar_compiler,
            tokenizer,
            setup,
        })
    }

    pub fn max_model_len(&self) -> usize {
        self.setup.max_model_len
    }

    pub fn vocabulary(&self) -> usize {
        self.setup.vocabulary
    }

    pub fn is_running(&self) -> bool {
        self.replicas.all.iter().all(Replica::is_running)
    }

    /// Of all replicas together.
    pub fn stats(&self) -> Stats {
        self.replicas
            .all
            .iter()
            .map(|replica| replica.status().stats)
            .fold(Stats::default(), |all, own| Stats {
                running: all.running + own.running,
                waiting: all.waiting + own.waiting,
                used_blocks: all.used_blocks + own.used_blocks,
                preemptions: all.preemptions + own.preemptions,
                confirmed_guesses: all.confirmed_guesses + own.confirmed_guesses,
            })
    }

    /// How long it has been at its current step. Zero while it is idle.
    pub fn step_time(&self) -> Duration {
        let steps = self
            .replicas
            .all
            .iter()
            .filter_map(|replica| replica.status().busy_since);
        steps.min().map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub(crate) fn replica(&self, number: i64) -> std::result::Result<usize, Invalid> {
        let count = self.replicas.all.len();
        let known = usize::try_from(number).ok().filter(|&index| index < count);
        known.ok_or_else(|| {
            Invalid::value(
                "data_parallel_rank",
                format_args!("below --data-parallel-size ({count})"),
                number,
            )
        })
    }

    pub fn plan(&self) -> &PlanReport {
        &self.setup.plan
    }

    /// What a request gets where it does not say.
    pub fn default_params(&self) -> &Params {
        &self.setup.defaults.params
    }

    pub fn adapters(&self) -> &[String] {
        &self.setup.adapters
    }

    /// Replaces any earlier observer.
    pub fn observe(&self, observer: Observer) {
        self.replicas
            .inboxes
            .iter()
            .for_each(|inbox| drop(inbox.send(Command::Observe(observer.clone()))));
    }

    /// The tokenizer, or why `field` cannot do without one.
    pub fn tokenizer(&self, field: &str) -> std::result::Result<&Tokenizer, Invalid> {
        self.tokenizer.as_deref().ok_or_else(|| {
            Invalid::new(
                field,
                format!("{field} needs a tokenizer, and this model runs without one"),
            )
        })
    }

    /// The chat template, if there is one that works.
    pub fn chat_template(&self) -> Option<&ChatTemplate> {
        self.setup.template.as_ref().ok()?.as_ref()
    }

    /// Queues requests. `sink` runs on the engine's thread, so it must not block; it is dropped
    /// once all have finished, or earlier if the engine stops.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        sink: impl Fn(Output) + Send + Sync + 'static,
    ) -> Ticket {
        let first_id = self
            .next_id
            .fetch_add(requests.len() as RequestId, Ordering::Relaxed);
        let ids = first_id..first_id + requests.len() as RequestId;
        let sink: Sink = Arc::new(sink);
        let mut shares = Vec::from_iter(self.replicas.all.iter().map(|_| Vec::new()));
        for (index, request) in requests.into_iter().enumerate() {
            let (replica, load) = self.replicas.choose(&request);
            shares[replica].push((index, request, load));
        }
        for (inbox, requests) in self
            .replicas
            .inboxes
            .iter()
            .zip(shares)
            .filter(|(_, requests)| !requests.is_empty())
        {
            inbox
                .send(Command::Submit {
                    first_id,
                    requests,
                    sink: sink.clone(),
                    arrival: Instant::now(),
                })
                .ok();
        }
        Ticket {
            inboxes: self.replicas.inboxes.clone(),
            ids,
        }
    }

    /// Runs requests to their end, calling `each` with their outputs as they come.
    pub fn run(&self, requests: Vec<Request>, mut each: impl FnMut(Output)) -> Result<()> {
        let (sender, outputs) = mpsc::channel();
        let mut unfinished = requests.len();
        let _ticket = self.submit(requests, move |output| drop(sender.send(output)));
        for output in outputs {
            output.finish.iter().try_for_each(Finish::check)?;
            unfinished -= usize::from(output.finish.is_some());
            each(output);
        }
        if unfinished > 0 {
            bail!(
                "engine-stopped",
                "the engine stopped with {unfinished} requests unfinished"
            );
        }
        Ok(())
    }

    /// Runs requests to their end, and returns their outputs in the requests' order.
    pub fn generate(&self, requests: Vec<Request>) -> Result<Vec<Output>> {
        let mut outputs = Vec::new();
        self.run(requests, |output| outputs.push(output))?;
        outputs.sort_by_key(|output| output.index);
        Ok(outputs)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.inboxes
            .iter()
            .for_each(|inbox| drop(inbox.send(Command::Abort(self.ids.clone()))));
    }
}
