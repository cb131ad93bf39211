//! The engine's handles on a grammar that lives in a worker process.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use budget::Budget;
use ops::{Result, error};
use worker::{Worker, Zygote};

use super::service::{GrammarService, Request, Vocabulary};
use super::{Constraint, Mask};
use crate::Tokenizer;

/// Workers that are kept for requests in the queue. Those further back compile again when their
/// turn comes.
const MAX_IDLE_WORKERS: usize = 64;
/// What building the token trie takes at its peak, for each token and apart from them.
const SETUP_BYTES_PER_TOKEN: usize = 520;
const SETUP_BYTES: usize = 2 << 20;

/// What follows a token: the next mask, nothing if the grammar is complete, or why it cannot go on.
pub type Advance = Result<Option<Mask>>;
type Deliver = Box<dyn FnOnce(Advance) + Send>;

pub struct GrammarCompiler {
    zygote: Arc<Zygote<GrammarService>>,
    /// Each idle worker holds a clone, so the clones count them.
    idle_workers: Arc<()>,
}

/// A constraint that is known to compile. All sequences of one request share it.
pub struct Grammar {
    pub(crate) first_mask: Mask,
    pub(crate) has_calls: bool,
    source: Source,
    idle_worker: Mutex<Option<(Worker<GrammarService>, Arc<()>)>>,
    /// To the thread that talks to the worker, which starts with the first token.
    jobs: OnceLock<Sender<Job>>,
    next_sequence: AtomicU64,
}

/// All that it takes to compile a grammar.
#[derive(Clone)]
struct Source {
    zygote: Arc<Zygote<GrammarService>>,
    json: Arc<str>,
    budget: Budget,
}

/// One sequence's place in a grammar.
pub struct Matcher {
    grammar: Arc<Grammar>,
    sequence: u64,
}

struct Job {
    request: Request,
    deliver: Deliver,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, vocab_size: usize, eos_token_ids: Vec<u32>) -> Self {
        let setup_bytes = SETUP_BYTES + vocab_size * SETUP_BYTES_PER_TOKEN;
        let zygote = Zygote::new(setup_bytes, move || {
            Vocabulary::new(&tokenizer, vocab_size, &eos_token_ids)
        });
        Self {
            zygote: Arc::new(zygote),
            idle_workers: Arc::default(),
        }
    }

    /// Waits until the grammar has compiled.
    pub fn compile(&self, constraint: &Constraint, budget: &Budget) -> Result<Arc<Grammar>> {
        let json =
            serde_json::to_string(constraint).map_err(|cause| error!("bad-grammar", "{cause}"))?;
        budget.charge(json.len())?;
        let source = Source {
            zygote: self.zygote.clone(),
            json: json.into(),
            budget: budget.clone(),
        };
        let (worker, first_mask) = source.compile()?;
        // The grammar's own, and the guide's.
        budget.charge(2 * size_of_val(&*first_mask))?;
        let keeps_worker = Arc::strong_count(&self.idle_workers) <= MAX_IDLE_WORKERS;
        Ok(Arc::new(Grammar {
            first_mask,
            has_calls: matches!(constraint, Constraint::Calls(_) | Constraint::CallsOr(..)),
            source,
            idle_worker: Mutex::new(keeps_worker.then(|| (worker, self.idle_workers.clone()))),
            jobs: OnceLock::new(),
            next_sequence: AtomicU64::new(0),
        }))
    }
}

impl Source {
    fn compile(&self) -> Result<(Worker<GrammarService>, Mask)> {
        let mut worker = self.zygote.fork(&self.budget)?;
        let first_mask = worker.call(&Request::Compile(self.json.clone()))?;
        Ok((worker, first_mask.unwrap_or_default()))
    }
}

impl Grammar {
    pub(crate) fn matcher(self: &Arc<Self>) -> Matcher {
        Matcher {
            grammar: self.clone(),
            sequence: self.next_sequence.fetch_add(1, Ordering::Relaxed),
        }
    }

    fn submit(self: &Arc<Self>, job: Job) {
        let jobs = self.jobs.get_or_init(|| {
            let (sender, jobs) = mpsc::channel();
            let idle_worker = self
                .idle_worker
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take();
            let worker = idle_worker.map(|(worker, _)| worker);
            let grammar = Arc::downgrade(self);
            let source = self.source.clone();
            let thread = std::thread::Builder::new().name("grammar".into());
            // If it does not start, its end of the channel is dropped.
            thread
                .spawn(move || relay(&grammar, &source, worker, jobs))
                .ok();
            sender
        });
        if let Err(unsent) = jobs.send(job) {
            (unsent.0.deliver)(Err(error!("out-of-threads", "its thread cannot start")));
        }
    }
}

/// Passes jobs to the worker, for as long as anyone holds the grammar.
fn relay(
    grammar: &Weak<Grammar>,
    source: &Source,
    worker: Option<Worker<GrammarService>>,
    jobs: Receiver<Job>,
) {
    let mut worker = match worker {
        Some(worker) => Ok(worker),
        None => source.compile().map(|(worker, _)| worker),
    };
    for job in jobs {
        if grammar.strong_count() == 0 {
            return;
        }
        let advance = match &mut worker {
            Ok(worker) => worker.call(&job.request),
            Err(error) => Err(error.clone()),
        };
        if let Err(error) = &advance {
            worker = Err(error.clone());
        }
        (job.deliver)(advance);
    }
}

impl Matcher {
    pub(crate) fn consume(&self, token: u32, deliver: Deliver) {
        self.grammar.submit(Job {
            request: Request::Consume {
                sequence: self.sequence,
                token,
            },
            deliver,
        });
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.grammar.submit(Job {
            request: Request::Forget {
                sequence: self.sequence,
            },
            deliver: Box::new(drop),
        });
    }
}
