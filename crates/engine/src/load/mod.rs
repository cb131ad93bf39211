//! Carries out a plan.

mod on_cards;
mod on_cpu;

use models::Network;
pub use on_cards::{card_settings, reference};
use ops::{Backend, Result};
use plan::Plan;

use crate::model::Model;
use crate::planning::{Draft, PlanReport, Planner};
use crate::ranks::{Execute, Shard};
use crate::{Device, Options};

pub struct Loaded {
    pub model: Box<dyn Execute>,
    pub draft: Option<Box<dyn Execute>>,
    pub was_cached: bool,
}

pub fn load(planner: &Planner, options: &Options, report: &PlanReport) -> Result<Loaded> {
    let draft = planner.draft.as_deref();
    fetch(&planner.model)?;
    draft.iter().try_for_each(|draft| fetch(&draft.planner.model)).map_err(Draft::blame)?;
    if options.device != Device::Cpu {
        let model = Box::new(on_cards::load(planner, options, report)?);
        let draft = draft.map(|draft| on_cards::load(&draft.planner, &draft.options, &draft.report)).transpose();
        return Ok(Loaded {
            model,
            draft: draft.map_err(Draft::blame)?.map(|ranks| Box::new(ranks) as _),
            was_cached: false,
        });
    }
    let model = on_cpu::load(planner, options, report)?;
    let draft = draft.map(|draft| on_cpu::load(&draft.planner, &draft.options, &draft.report)).transpose();
    let draft = draft.map_err(Draft::blame)?.map(|mut ranks| {
        // Two sets of threads would wait for each other's cores.
        ranks.leader.backend.use_threads_of(&model.leader.backend);
        Box::new(ranks) as _
    });
    Ok(Loaded { was_cached: model.leader.backend.weights().is_packed(), model: Box::new(model), draft })
}

fn fetch(model: &Model) -> Result<()> {
    model.checkpoint.iter().try_for_each(|checkpoint| checkpoint.fetch())?;
    model.architecture.adapters.iter().try_for_each(|adapter| adapter.fetch())?;
    model.folder.remember_revision();
    Ok(())
}

fn shard<B: Backend>(mut backend: B, model: &Model, options: &Options, plan: &Plan) -> Result<Shard<B>> {
    let network = Network::load(&mut backend, &model.source(options), &model.architecture, plan.step)?;
    let cache = backend.cache(&plan.ranks[backend.rank().index].cache, plan.blocks)?;
    Ok(Shard {
        backend,
        network,
        cache,
        layers: model.architecture.layer_count(),
        logit_rows: plan.step.logit_rows,
        cpus: Vec::new(),
    })
}
