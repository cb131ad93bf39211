//! From options to a running engine: plan, and only then load.

use std::sync::Arc;
use std::time::Instant;

use ops::{Bytes, Result};
use plan::Plan;
use text::Tokenizer;

use crate::defaults::Defaults;
use crate::engine::Setup;
use crate::findings::Findings;
use crate::language::Language;
use crate::load::{Loaded, load};
use crate::planning::{Draft, PlanReport, Planner};
use crate::ranks::Execute;
use crate::run_loop::RunLoop;
use crate::speculation::{Drafter, Guesser};
use crate::{Engine, Options, agreement, device};

/// All that is decided before a weight is read.
fn decide(options: Options, findings: &mut Findings) -> Result<(Options, Planner, PlanReport)> {
    let options = options
        .cluster
        .clone()
        .iter()
        .try_fold(options, agreement::share_machine)?;
    let (options, why) = device::choose(options, true)?;
    let planner = Planner::open(&options, true, findings);
    if let Some(folder) = planner
        .as_ref()
        .map(Planner::tokenizer_folder)
        .filter(|folder| !Language::is_skipped(folder, &options))
    {
        findings.attempt(Tokenizer::expect_in(folder));
    }
    let planner = findings.settle(planner)?;
    options
        .cluster
        .iter()
        .try_for_each(|cluster| agreement::compare(cluster, &planner.model, &options))?;
    let mut report = planner.report(&options, findings)?;
    report.device += &why;
    if !report.fits() {
        return findings.settle(Some(())).and(Err(report.refusal()));
    }
    options
        .cluster
        .iter()
        .try_for_each(|cluster| agreement::shrink(cluster, &options, &mut report.plan))?;
    Ok((options, planner, report))
}

/// Runs a rank that is a process of its own, and not the first, until the first ends.
pub fn follow(options: Options) -> Result<()> {
    let (options, planner, report) = decide(
        Options {
            skip_tokenizer_init: true,
            ..options
        },
        &mut Findings::default(),
    )?;
    let mut loaded = load(&planner, &options, &report)?;
    drop(planner);
    options.cluster.iter().try_for_each(agreement::meet)?;
    loaded.replicas[0].follow()
}

impl Engine {
    pub fn start(options: Options) -> Result<Self> {
        let began = Instant::now();
        let mut findings = Findings::default();
        let (options, planner, report) = decide(options, &mut findings)?;
        let model = &planner.model.architecture;
        let plan = &report.plan;
        let language = Language::load(planner.tokenizer_folder(), &options, &mut findings);
        language
            .iter()
            .for_each(|language| language.compare(model.vocab_size, &mut findings));
        let Language {
            tokenizer,
            template,
        } = findings.settle(language)?;
        let defaults = Defaults::read(&planner.model, tokenizer.as_deref(), &options)?;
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
        options.cluster.iter().try_for_each(agreement::meet)?;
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
            plan.length,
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
        let sight = planner.model.sight.clone();
        let vocabulary = model.vocab_size;
        let max_logprobs = options.max_logprobs;
        let max_model_len = plan.length;
        let adapters = options.adapters.into_iter().map(|(name, _)| name).collect();
        Self::spawn(
            run_loops,
            Setup {
                template,
                sight,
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

fn drafter(draft: &Draft, ranks: Box<dyn Execute>, vocabulary: usize) -> Drafter {
    let Plan {
        length,
        step,
        ranks: shards,
        ..
    } = &draft.report.plan;
    let groups = shards[0].cache.groups.windows.len();
    let vocabulary = vocabulary.min(draft.planner.model.architecture.vocab_size);
    Drafter::new(ranks, *length, step.rows, groups, vocabulary)
}
