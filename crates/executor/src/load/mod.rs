//! Carries out a plan.

mod on_cpu;
mod on_gpus;

use config::{Device, Options};
use models::Network;
pub use on_gpus::{gpu_settings, reference};
use ops::{Backend, Result};
use plan::{DraftPlan, Model, Plan, PlanReport, Planner};

use crate::Executor;
use crate::distributed::DistributedExecutor;
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;

pub struct Loaded {
    pub replicas: Vec<Box<dyn Executor>>,
    pub draft: Option<Box<dyn Executor>>,
    pub was_cached: bool,
}

pub fn load(planner: &Planner, options: &Options, report: &PlanReport) -> Result<Loaded> {
    fn boxed<B: Backend + Send + 'static>(
        replicas: Vec<DistributedExecutor<B>>,
    ) -> Vec<Box<dyn Executor>> {
        replicas
            .into_iter()
            .map(|ranks| Box::new(ranks) as _)
            .collect()
    }
    let draft = planner.draft.as_deref();
    fetch(&planner.model)?;
    draft
        .iter()
        .try_for_each(|draft| fetch(&draft.planner.model))
        .map_err(DraftPlan::blame)?;
    if options.device != Device::Cpu {
        let replicas = boxed(on_gpus::load(planner, options, report)?);
        let draft = draft
            .map(|draft| on_gpus::load(&draft.planner, &draft.options, &draft.report))
            .transpose();
        return Ok(Loaded {
            replicas,
            draft: boxed(draft.map_err(DraftPlan::blame)?.unwrap_or_default()).pop(),
            was_cached: false,
        });
    }
    let replicas = on_cpu::load(planner, options, report)?;
    let draft = draft
        .map(|draft| on_cpu::load(&draft.planner, &draft.options, &draft.report))
        .transpose();
    let mut draft = draft.map_err(DraftPlan::blame)?.unwrap_or_default();
    let first = &replicas[0].first.backend;
    // Two sets of threads would wait for each other's cores.
    draft
        .iter_mut()
        .for_each(|ranks| ranks.first.backend.use_threads_of(first));
    Ok(Loaded {
        was_cached: first.weights().is_packed(),
        replicas: boxed(replicas),
        draft: boxed(draft).pop(),
    })
}

/// Those of one replica that are in this process.
fn parallel_states(options: &Options) -> Vec<ParallelState> {
    let transports = options.cluster.as_ref().map_or_else(
        || cluster::within_process(options.ranks()),
        |cluster| vec![cluster.transport.clone()],
    );
    transports
        .into_iter()
        .map(|transport| ParallelState {
            transport,
            tp_size: options.tensor_parallel_size,
        })
        .collect()
}

fn fetch(model: &Model) -> Result<()> {
    model
        .checkpoint
        .iter()
        .try_for_each(|checkpoint| checkpoint.fetch())?;
    model
        .architecture
        .adapters
        .iter()
        .try_for_each(|adapter| adapter.fetch())?;
    model.pooler.iter().try_for_each(|pooler| pooler.fetch())?;
    model.folder.remember_revision();
    Ok(())
}

fn load_runner<B: Backend>(
    mut backend: B,
    parallel: &ParallelState,
    model: &Model,
    options: &Options,
    plan: &Plan,
) -> Result<ModelRunner<B>> {
    let stage = model.architecture.stage(parallel.stage());
    let network = Network::load(&mut backend, &model.source(options), &stage, plan.step)?;
    let cache = backend.alloc_cache(&plan.ranks[parallel.index()].cache, plan.num_blocks)?;
    Ok(ModelRunner {
        backend,
        network,
        cache,
        parallel: parallel.clone(),
        logit_rows: plan.step.logit_rows,
        cpus: Vec::new(),
        image: None,
        states: Vec::new(),
    })
}
