//! From options to a running engine: plan, and only then load.

use std::sync::Arc;
use std::time::Instant;

use executor::{Executor, Loaded, handshake, load};
use ops::{Bytes, Result};
use plan::{
    Diagnostics, DraftPlan, GenerationDefaults, Plan, PlanReport, Planner, TextProcessor, device,
};
use text::Tokenizer;

use crate::engine::Setup;
use crate::run_loop::RunLoop;
use crate::speculation::{Drafter, Guesser};
use crate::{Engine, Options};

/// All that is decided before a weight is read.
fn decide(
    options: Options,
    diagnostics: &mut Diagnostics,
) -> Result<(Options, Planner, PlanReport)> {
    let options = options
        .cluster
        .clone()
        .iter()
        .try_fold(options, handshake::share_machine)?;
    let (options, why) = device::choose(options, true)?;
    let planner = Planner::open(&options, true, diagnostics);
    if let Some(folder) = planner
        .as_ref()
        .map(Planner::tokenizer_folder)
        .filter(|folder| !TextProcessor::is_skipped(folder, &options))
    {
        diagnostics.attempt(Tokenizer::expect_in(folder));
    }
    let planner = diagnostics.settle(planner)?;
    options
        .cluster
        .iter()
        .try_for_each(|cluster| handshake::check_consistency(cluster, &planner.model, &options))?;
    let mut report = planner.report(&options, diagnostics)?;
    report.device += &why;
    if !report.fits() {
        return diagnostics.settle(Some(())).and(Err(report.refusal()));
    }
    options
        .cluster
        .iter()
        .try_for_each(|cluster| handshake::agree_on_plan(cluster, &options, &mut report.plan))?;
    Ok((options, planner, report))
}

/// Runs a rank that is a process of its own, and not the first, until the first ends.
pub fn follow(options: Options) -> Result<()> {
    let (options, planner, report) = decide(
        Options {
            skip_tokenizer_init: true,
            ..options
        },
        &mut Diagnostics::default(),
    )?;
    let mut loaded = load(&planner, &options, &report)?;
    drop(planner);
    options.cluster.iter().try_for_each(handshake::barrier)?;
    loaded.replicas[0].follow()
}

impl Engine {
    pub fn start(options: Options) -> Result<Self> {
        let began = Instant::now();
        let mut diagnostics = Diagnostics::default();
        let (options, planner, report) = decide(options, &mut diagnostics)?;
        let model = &planner.model.architecture;
        let plan = &report.plan;
        let text_processor =
            TextProcessor::load(planner.tokenizer_folder(), &options, &mut diagnostics);
        text_processor
            .iter()
            .for_each(|text_processor| text_processor.compare(model.vocab_size, &mut diagnostics));
        let TextProcessor {
            tokenizer,
            template,
        } = diagnostics.settle(text_processor)?;
        let defaults = GenerationDefaults::read(&planner.model, tokenizer.as_deref(), &options)?;
        let pooler = planner.model.pooler.as_ref();
        let pooler = pooler.map(|files| {
            files.for_tokenizer(tokenizer.as_deref(), planner.tokenizer_folder(), &options)
        });
        let pooler = pooler.transpose()?;

        let Loaded {
            replicas,
            draft,
            was_cached,
        } = load(&planner, &options, &report)?;
        options.cluster.iter().try_for_each(handshake::barrier)?;
        let mut drafter = planner
            .draft
            .as_ref()
            .zip(draft)
            .map(|(draft, ranks)| drafter(draft, ranks, model.vocab_size));
        tracing::info!(
            "loaded {}{} in {:.2} s on {}: {} of weights, a context of {} tokens, up to {} of KV \
             cache",
            options.model,
            if was_cached { " from the cache" } else { "" },
            began.elapsed().as_secs_f64(),
            report.device,
            Bytes(
                plan.ranks
                    .iter()
                    .map(|rank| rank.weights_bytes + rank.offloaded_bytes)
                    .sum()
            ),
            plan.max_model_len,
            Bytes(
                plan.ranks
                    .iter()
                    .map(|rank| plan.kv_cache_bytes(rank) * options.data_parallel_size as u64)
                    .sum()
            ),
        );
        let pooler = pooler
            .map(|unread| unread.read().map(Arc::new))
            .transpose()?;
        let run_loop = |(ranks, replica)| {
            let guesser = options
                .speculation
                .as_ref()
                .and_then(|settings| Guesser::new(settings, drafter.take()));
            let options = Options {
                seed: options.seed.map(|seed| seed.wrapping_add(replica)),
                ..options.clone()
            };
            RunLoop::new(
                &options,
                model,
                plan,
                ranks,
                guesser,
                pooler.clone(),
                tokenizer.clone(),
            )
        };
        let run_loops = replicas.into_iter().zip(0..).map(run_loop).collect();
        let mm_processor = planner.model.mm_processor.clone();
        let vocabulary = model.vocab_size;
        let max_logprobs = options.max_logprobs;
        let max_model_len = plan.max_model_len;
        let adapters = options.adapters.into_iter().map(|(name, _)| name).collect();
        Self::spawn(
            run_loops,
            Setup {
                template,
                mm_processor,
                pooler,
                vocabulary,
                max_model_len,
                max_logprobs,
                defaults,
                adapters,
                plan: report,
            },
        )
    }
}

fn drafter(draft: &DraftPlan, ranks: Box<dyn Executor>, vocabulary: usize) -> Drafter {
    let Plan {
        max_model_len: length,
        step,
        ranks: shards,
        ..
    } = &draft.report.plan;
    let groups = shards[0].cache.groups.windows.len();
    let vocabulary = vocabulary.min(draft.planner.model.architecture.vocab_size);
    Drafter::new(ranks, *length, step.rows, groups, vocabulary)
}
