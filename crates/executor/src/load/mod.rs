//! The model loader: allocates what a plan says on each rank, and loads the weights.

mod cache_key;
mod cpu_loader;
mod gpu_loader;
mod kv_key;
mod placement;

use config::{Device, Options, ParallelConfig};
pub use gpu_loader::{gpu_settings, reference};
use models::Network;
use ops::{Backend, Result};
use plan::{DraftPlan, Model, PlanReport, Planner};

use crate::Executor;
use crate::distributed::DistributedExecutor;
use crate::model_runner::ModelRunner;
use crate::parallel_state::ParallelState;

pub struct Loaded {
    /// An executor for each data-parallel replica.
    pub replicas: Vec<Box<dyn Executor>>,
    pub draft: Option<Box<dyn Executor>>,
    /// Whether the packed weights came from the weight cache.
    pub was_cached: bool,
    /// Keys the model's prefixes on disk. `None` without those, or if its files changed while they
    /// were read.
    pub kv_identity: Option<[u8; 32]>,
}

/// Loads the model and any draft model. All settings come from the report's resolved config;
/// `options` only names the model in the weight cache.
pub fn load(planner: &Planner, options: &Options, report: &PlanReport) -> Result<Loaded> {
    let model = &planner.model;
    let draft = planner.draft.as_deref();
    fetch(model)?;
    if let Some(draft) = draft {
        fetch(&draft.planner.model).map_err(DraftPlan::blame)?;
    }
    let identity_before = kv_key::kv_identity(model, report)?;
    let mut loaded = if report.config.device == Device::Cpu {
        load_on_cpu(model, options, report, draft)?
    } else {
        load_on_gpus(model, report, draft)?
    };
    if kv_key::kv_identity(model, report)? == identity_before {
        loaded.kv_identity = identity_before;
    }
    Ok(loaded)
}

/// Whether [`load`] should be quick, since the weight cache has the model and memory holds it.
pub fn is_cached(model: &Model, report: &PlanReport) -> bool {
    let config = &report.config;
    config.device == Device::Cpu
        && !report.is_mapped()
        && config.weight_cache.as_ref().is_some_and(|cache| {
            cache_key::identity(model, config).is_some_and(|identity| cache.has(&identity))
        })
}

fn load_on_cpu(
    model: &Model,
    options: &Options,
    report: &PlanReport,
    draft: Option<&DraftPlan>,
) -> Result<Loaded> {
    let replicas = cpu_loader::load(model, options, report)?;
    let mut drafts = match draft {
        Some(draft) => cpu_loader::load(&draft.planner.model, &draft.options, &draft.report)
            .map_err(DraftPlan::blame)?,
        None => Vec::new(),
    };
    let target = &replicas[0].driver.backend;
    // Two thread pools would compete for the same cores.
    for draft in &mut drafts {
        draft.driver.backend.use_threads_of(target);
    }
    Ok(Loaded {
        was_cached: target.weights().is_packed(),
        kv_identity: None,
        replicas: boxed(replicas),
        draft: boxed(drafts).pop(),
    })
}

fn load_on_gpus(model: &Model, report: &PlanReport, draft: Option<&DraftPlan>) -> Result<Loaded> {
    let replicas = gpu_loader::load(model, report)?;
    let drafts = match draft {
        Some(draft) => {
            gpu_loader::load(&draft.planner.model, &draft.report).map_err(DraftPlan::blame)?
        }
        None => Vec::new(),
    };
    Ok(Loaded {
        replicas: boxed(replicas),
        draft: boxed(drafts).pop(),
        was_cached: false,
        kv_identity: None,
    })
}

fn boxed<B: Backend + Send + 'static>(
    executors: Vec<DistributedExecutor<B>>,
) -> Vec<Box<dyn Executor>> {
    executors
        .into_iter()
        .map(|executor| Box::new(executor) as _)
        .collect()
}

/// The ranks of one replica that are in this process.
fn parallel_states(config: &ParallelConfig) -> Vec<ParallelState> {
    let transports = match &config.cluster {
        Some(cluster) => vec![cluster.transport.clone()],
        None => cluster::local_transports(config.world_size()),
    };
    transports
        .into_iter()
        .map(|transport| ParallelState {
            transport,
            tp_size: config.tensor_parallel_size,
        })
        .collect()
}

/// Downloads the weight files that are not on disk yet.
fn fetch(model: &Model) -> Result<()> {
    if let Some(checkpoint) = &model.checkpoint {
        checkpoint.fetch()?;
    }
    if let Some(head) = &model.head_checkpoint {
        head.fetch().map_err(DraftPlan::blame)?;
    }
    for adapter in &model.architecture.adapters {
        adapter.fetch()?;
    }
    if let Some(pooler) = &model.pooler {
        pooler.fetch()?;
    }
    model.folder.remember_revision();
    Ok(())
}

fn load_runner<B: Backend>(
    mut backend: B,
    parallel: &ParallelState,
    model: &Model,
    report: &PlanReport,
) -> Result<ModelRunner<B>> {
    let plan = &report.plan;
    let stage = model.architecture.stage(parallel.pp_rank());
    let network = Network::load(
        &mut backend,
        &report.config.convert(model.weights()),
        &stage,
        plan.step,
    )?;
    let kv_cache = backend.alloc_cache(&plan.ranks[parallel.rank()].cache, plan.num_blocks)?;
    Ok(ModelRunner {
        backend,
        network,
        kv_cache,
        lora_slots: Vec::new(),
        parallel: parallel.clone(),
        max_logit_rows: plan.step.logit_rows,
        cpus: Vec::new(),
        image: None,
        hidden_states: Vec::new(),
        cache_writer: None,
    })
}
