//! Start-up: plan from headers, and only then load the weights and start the engine cores.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::time::{Duration, Instant};

use config::{Options, SpeculativeMethod};
use executor::{Executor, handshake, is_cached, load};
use models::Architecture;
use ops::{Bytes, Result, bail};
use plan::pooling::UnloadedPooler;
use plan::{
    Diagnostics, GenerationDefaults, Model, Plan, PlanReport, Planner, TextProcessor, device,
};
use scheduler::SchedulerConfig;
use text::GrammarCompiler;

use crate::disk_cache::{EntrySizes, Folder, Store};
use crate::encoder_cache::EncoderCache;
use crate::engine::Engine;
use crate::engine_core::EngineCoreParts;
use crate::input_processor::InputProcessor;
use crate::lora::{AdapterRegistry, LoraSlots};
use crate::replicas::Replicas;
use crate::spec_decode::{
    DraftHeadProposer, DraftModelConfig, DraftModelProposer, DraftVocab, NgramProposer, Proposer,
};

/// Templates recurse, and must load on any thread as they do on the main one.
const MAIN_STACK_BYTES: usize = 8 << 20;

/// All that is decided before a weight is read.
struct StartupPlan {
    options: Options,
    planner: Planner,
    report: PlanReport,
}

fn plan_startup(mut options: Options, diagnostics: &mut Diagnostics) -> Result<StartupPlan> {
    if let Some(cluster) = options.cluster.clone() {
        options = handshake::share_machine(options, &cluster)?;
    }
    let (mut options, device_reason) = device::choose(options, true)?;
    let planner = Planner::open(&mut options, true, diagnostics);
    if let Some(planner) = &planner
        && !TextProcessor::is_skipped(planner.tokenizer_folder(), &options)
    {
        diagnostics.attempt(planner.tokenizer_folder().expect_tokenizer());
    }
    let planner = diagnostics.into_result(planner)?;
    if let Some(cluster) = &options.cluster {
        handshake::check_consistency(cluster, &planner.model, &options)?;
    }
    let mut report = planner.report(&options, diagnostics)?;
    report.device += &device_reason;
    if !report.fits() {
        diagnostics.into_result(Some(()))?;
        return Err(report.refusal());
    }
    if let Some(cluster) = &options.cluster {
        handshake::agree_on_plan(cluster, &options, &mut report.plan)?;
    }
    Ok(StartupPlan {
        options,
        planner,
        report,
    })
}

fn wait_for_all_ranks(options: &Options) -> Result<()> {
    match &options.cluster {
        Some(cluster) => handshake::barrier(cluster),
        None => Ok(()),
    }
}

/// Runs a worker rank in a process of its own, until rank 0 ends.
pub fn follow(mut options: Options) -> Result<()> {
    options.skip_tokenizer_init = true;
    let StartupPlan {
        options,
        planner,
        report,
    } = plan_startup(options, &mut Diagnostics::default())?;
    let mut loaded = load(&planner, &options, &report)?;
    drop(planner);
    wait_for_all_ranks(&options)?;
    loaded.replicas[0].run_worker_loop()
}

impl Engine {
    pub fn start(options: Options) -> Result<Self> {
        let started = Instant::now();
        // Requests may name any of these replicas, even if expert parallelism merges them.
        let data_parallel_size = options.data_parallel_size;
        let mut diagnostics = Diagnostics::default();
        let StartupPlan {
            options,
            planner,
            report,
        } = plan_startup(options, &mut diagnostics)?;
        let model = &planner.model.architecture;

        let prefix_folder = open_prefix_folder(&options, &report.plan)?;

        let folder = planner.tokenizer_folder();
        let load_text = || TextSide::load(&planner.model, folder, &options, diagnostics.clone());
        let load_weights = || load(&planner, &options, &report);
        let (text, loaded) = if is_cached(&planner.model, &report) {
            side_by_side(load_text, load_weights)?
        } else {
            // A bad tokenizer or template must not wait for a download.
            (load_text()?, load_weights()?)
        };
        let TextSide {
            processor:
                TextProcessor {
                    tokenizer,
                    template,
                },
            defaults,
            unread_pooler,
        } = text;
        wait_for_all_ranks(&options)?;
        log_loaded(&options, &report, loaded.was_cached, started.elapsed());
        let pooler = match unread_pooler {
            Some(unread) => Some(Arc::new(unread.read()?)),
            None => None,
        };

        let prefix_store = prefix_store(prefix_folder, loaded.kv_identity, &options)?;

        let mut draft_executor = loaded.draft;
        let draft_tokens = planner.model.read_draft_tokens()?;
        let mut cores = Vec::new();
        for (executor, rank) in loaded.replicas.into_iter().zip(0..) {
            cores.push(EngineCoreParts {
                scheduler_config: scheduler_config(&options, model, &report.plan),
                executor,
                proposer: proposer(
                    &options,
                    &planner,
                    draft_executor.take(),
                    draft_tokens.clone(),
                ),
                encoder_cache: model.vision.clone().map(EncoderCache::new),
                lora_slots: LoraSlots::new(model.lora_slots.count, model.adapters.len()),
                prefix_store: prefix_store.clone(),
                pooler: pooler.clone(),
                tokenizer: tokenizer.clone(),
                seed: options.seed.map(|seed| seed.wrapping_add(rank)),
            });
        }
        let grammar_compiler = tokenizer.clone().map(|tokenizer| {
            GrammarCompiler::new(tokenizer, model.vocab_size, defaults.eos_token_ids.clone())
        });
        let input = InputProcessor {
            tokenizer,
            chat_template: template,
            grammar_compiler,
            mm_processor: planner.model.mm_processor.clone(),
            pooler,
            defaults,
            adapters: AdapterRegistry::new(&planner.model, &options)?,
            vocab_size: model.vocab_size,
            max_model_len: report.plan.max_model_len,
            max_logprobs: options.max_logprobs,
            data_parallel_size,
        };
        Ok(Self::new(Replicas::spawn(cores)?, input, report))
    }
}

/// What the engine takes from the tokenizer's files.
struct TextSide {
    processor: TextProcessor,
    defaults: GenerationDefaults,
    unread_pooler: Option<UnloadedPooler>,
}

impl TextSide {
    fn load(
        model: &Model,
        folder: &checkpoint::Folder,
        options: &Options,
        mut diagnostics: Diagnostics,
    ) -> Result<Self> {
        let processor = TextProcessor::load(folder, options, &mut diagnostics);
        if let Some(processor) = &processor {
            processor.check_vocab_size(model.architecture.vocab_size, &mut diagnostics);
        }
        let processor = diagnostics.into_result(processor)?;
        let tokenizer = processor.tokenizer.as_deref();
        let defaults = GenerationDefaults::read(model, tokenizer, options)?;
        let unread_pooler = match &model.pooler {
            Some(files) => Some(files.for_tokenizer(tokenizer, folder, options)?),
            None => None,
        };
        Ok(Self {
            processor,
            defaults,
            unread_pooler,
        })
    }
}

/// Runs `first` on a thread of its own, if one is to be had. Its error wins.
fn side_by_side<A: Send, B>(
    first: impl Fn() -> Result<A> + Sync,
    second: impl FnOnce() -> Result<B>,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let builder = std::thread::Builder::new().stack_size(MAIN_STACK_BYTES);
        let thread = builder.spawn_scoped(scope, &first);
        let second = second();
        let first = match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| resume_unwind(panic)),
            Err(_) => first(),
        };
        Ok((first?, second?))
    })
}

/// Before the weights are loaded, so that a wrong flag fails at once.
fn open_prefix_folder(options: &Options, plan: &Plan) -> Result<Option<(Folder, EntrySizes)>> {
    let Some(path) = &options.kv_cache_dir else {
        return Ok(None);
    };
    let sizes = EntrySizes::new(plan, options.kv_cache_dir_size)?;
    Ok(Some((Folder::open(path)?, sizes)))
}

fn prefix_store(
    folder: Option<(Folder, EntrySizes)>,
    identity: Option<[u8; 32]>,
    options: &Options,
) -> Result<Option<Arc<Store>>> {
    let Some((folder, sizes)) = folder else {
        return Ok(None);
    };
    let Some(identity) = identity else {
        bail!(
            "bad-flag",
            "the model's files changed while they were read, so --kv-cache-dir cannot tell which \
             prefixes are theirs; start again"
        );
    };
    let limit = options.kv_cache_dir_size;
    tracing::info!(
        "keeping up to {} of prefixes in {}",
        Bytes(limit),
        folder.path.display()
    );
    Ok(Some(Arc::new(Store::new(folder, identity, sizes, limit))))
}

fn log_loaded(options: &Options, report: &PlanReport, was_cached: bool, elapsed: Duration) {
    let plan = &report.plan;
    let mut weights_bytes = 0;
    let mut kv_cache_bytes = 0;
    for rank in &plan.ranks {
        weights_bytes += rank.weights_bytes + rank.offloaded_bytes;
        kv_cache_bytes += plan.kv_cache_bytes(rank) * options.data_parallel_size as u64;
    }
    tracing::info!(
        "loaded {}{} in {:.2} s on {}: {} of weights, a context of {} tokens, up to {} of KV cache",
        options.model,
        if was_cached { " from the cache" } else { "" },
        elapsed.as_secs_f64(),
        report.device,
        Bytes(weights_bytes),
        plan.max_model_len,
        Bytes(kv_cache_bytes),
    );
}

fn scheduler_config(options: &Options, model: &Architecture, plan: &Plan) -> SchedulerConfig {
    SchedulerConfig {
        max_num_batched_tokens: plan.step.rows,
        max_num_seqs: options.max_num_seqs,
        num_blocks: plan.num_blocks,
        groups: plan.ranks[0].cache.groups.clone(),
        enable_prefix_caching: options.enable_prefix_caching && !model.is_encoder(),
        has_disk_cache: options.kv_cache_dir.is_some(),
        has_draft_head: model.draft_head.is_some(),
        is_bidirectional: model.is_encoder(),
        rope_rule: model.rope_scaling(),
        is_multimodal: model.vision.is_some(),
        uses_mrope: model.uses_mrope(),
    }
}

fn proposer(
    options: &Options,
    planner: &Planner,
    draft_executor: Option<Box<dyn Executor>>,
    draft_tokens: Option<Vec<u32>>,
) -> Option<Box<dyn Proposer>> {
    let speculation = options.speculation.as_ref()?;
    let num_speculative_tokens = speculation.num_speculative_tokens;
    match speculation.method {
        SpeculativeMethod::Ngram(config) => Some(Box::new(NgramProposer::new(
            config,
            num_speculative_tokens,
            speculation.back_off,
        ))),
        SpeculativeMethod::Mtp { .. } | SpeculativeMethod::Eagle3 { .. } => {
            let model = &planner.model.architecture;
            let shared = DraftVocab::Shared(model.vocab_size.min(model.draft_vocab_size()) as u32);
            let vocab = draft_tokens.map_or(shared, DraftVocab::mapped);
            Some(Box::new(DraftHeadProposer::new(speculation, vocab)))
        }
        SpeculativeMethod::Draft { .. } => {
            let draft = planner.draft.as_ref()?;
            let plan = &draft.report.plan;
            let target_vocab_size = planner.model.architecture.vocab_size;
            let draft_vocab_size = draft.planner.model.architecture.vocab_size;
            let config = DraftModelConfig {
                num_speculative_tokens,
                back_off: speculation.back_off,
                max_model_len: plan.max_model_len,
                max_num_batched_tokens: plan.step.rows,
                num_cache_groups: plan.ranks[0].cache.groups.windows.len(),
                vocab_size: target_vocab_size.min(draft_vocab_size) as u32,
            };
            Some(Box::new(DraftModelProposer::new(draft_executor?, config)))
        }
    }
}
