//! The engine's handles on a grammar that lives in a worker process.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak};

use budget::Budget;
use ops::{Result, error};
use worker::{Worker, Zygote};

use super::service::{GrammarRequest, GrammarService, Vocabulary};
use super::{Constraint, Mask};
use crate::Tokenizer;

/// Workers that are kept for waiting requests. A request beyond these compiles again when it
/// starts.
const MAX_IDLE_WORKERS: usize = 64;
/// The peak memory of building the token trie: this much per token, plus `SETUP_BYTES`.
const SETUP_BYTES_PER_TOKEN: usize = 520;
const SETUP_BYTES: usize = 2 << 20;

/// The result of accepting a token: the next bitmask, `None` if the grammar is complete, or an
/// error.
pub type MaskUpdate = Result<Option<Mask>>;
type Callback = Box<dyn FnOnce(MaskUpdate) + Send>;

pub struct GrammarCompiler {
    zygote: Arc<Zygote<GrammarService>>,
    /// Each idle worker holds a clone, so the clones count them.
    idle_workers: Arc<()>,
}

/// A constraint that is known to compile. All sequences of one request share it.
pub struct Grammar {
    pub(crate) first_mask: Mask,
    pub(crate) has_calls: bool,
    source: GrammarSource,
    idle_worker: Mutex<Option<IdleWorker>>,
    /// To the thread that talks to the worker, which starts with the first token.
    jobs: OnceLock<Sender<GrammarJob>>,
    next_sequence: AtomicU64,
}

struct IdleWorker {
    worker: Worker<GrammarService>,
    /// A clone of [`GrammarCompiler::idle_workers`].
    _counter: Arc<()>,
}

/// Everything needed to compile a grammar again.
#[derive(Clone)]
struct GrammarSource {
    zygote: Arc<Zygote<GrammarService>>,
    json: Arc<str>,
    budget: Budget,
}

/// One sequence's state in a grammar.
pub struct Matcher {
    grammar: Arc<Grammar>,
    sequence: u64,
}

struct GrammarJob {
    request: GrammarRequest,
    callback: Callback,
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
        let source = GrammarSource {
            zygote: self.zygote.clone(),
            json: json.into(),
            budget: budget.clone(),
        };
        let (worker, first_mask) = source.compile()?;
        // One copy for the grammar, and one for the guide.
        budget.charge(2 * size_of_val(&*first_mask))?;
        let keeps_worker = Arc::strong_count(&self.idle_workers) <= MAX_IDLE_WORKERS;
        Ok(Arc::new(Grammar {
            first_mask,
            has_calls: matches!(constraint, Constraint::Calls(_) | Constraint::CallsOr(..)),
            source,
            idle_worker: Mutex::new(keeps_worker.then(|| IdleWorker {
                worker,
                _counter: self.idle_workers.clone(),
            })),
            jobs: OnceLock::new(),
            next_sequence: AtomicU64::new(0),
        }))
    }
}

impl GrammarSource {
    fn compile(&self) -> Result<(Worker<GrammarService>, Mask)> {
        let mut worker = self.zygote.fork(&self.budget)?;
        let first_mask = worker.call(&GrammarRequest::Compile(self.json.clone()))?;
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

    fn submit(self: &Arc<Self>, job: GrammarJob) {
        let jobs = self.jobs.get_or_init(|| {
            let (sender, jobs) = mpsc::channel();
            let idle_worker = self
                .idle_worker
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take();
            let worker = idle_worker.map(|idle| idle.worker);
            let grammar = Arc::downgrade(self);
            let source = self.source.clone();
            let thread = std::thread::Builder::new().name("grammar".into());
            // If it does not start, its end of the channel is dropped.
            thread
                .spawn(move || relay(&grammar, &source, worker, jobs))
                .ok();
            sender
        });
        if let Err(mpsc::SendError(job)) = jobs.send(job) {
            (job.callback)(Err(error!("out-of-threads", "its thread cannot start")));
        }
    }
}

/// Passes jobs to the worker, for as long as anyone holds the grammar.
fn relay(
    grammar: &Weak<Grammar>,
    source: &GrammarSource,
    worker: Option<Worker<GrammarService>>,
    jobs: Receiver<GrammarJob>,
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
        (job.callback)(advance);
    }
}

impl Matcher {
    /// For a new matcher: takes the state of `parent`, and then a draft token.
    pub(crate) fn branch(&self, parent: Option<&Self>, token: u32, callback: Callback) {
        self.grammar.submit(GrammarJob {
            request: GrammarRequest::Branch {
                parent: parent.map(|parent| parent.sequence),
                sequence: self.sequence,
                token,
            },
            callback,
        });
    }

    pub(crate) fn consume(&self, token: u32, callback: Callback) {
        self.grammar.submit(GrammarJob {
            request: GrammarRequest::Consume {
                sequence: self.sequence,
                token,
            },
            callback,
        });
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.grammar.submit(GrammarJob {
            request: GrammarRequest::Release {
                sequence: self.sequence,
            },
            callback: Box::new(drop),
        });
    }
}
