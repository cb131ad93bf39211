//! The planner: turns options into a memory plan, or into flags that would make the model fit.

mod draft;
mod hardware;
mod head_room;
mod remedies;
mod report;

use std::cell::RefCell;
use std::rc::Rc;

use checkpoint::{Folder, Quantization};
use config::{Device, Options};
pub use draft::DraftPlan;
pub use hardware::Host;
use models::Architecture;
use ops::{Footprint, Result};
pub use report::PlanReport;
use weight_cache::WeightCache;

use crate::diagnostics::Diagnostics;
use crate::model::{Model, tokenizer_folder};
use crate::{MemoryProfile, Plan, ResolvedConfig, draft_head, expert_parallel, validation};

/// The settings that a remedy may change and that a memory profile depends on.
#[derive(PartialEq)]
struct ProfileKey {
    tp_size: usize,
    quantization: Option<Quantization>,
    max_image_tokens: Option<usize>,
    max_num_batched_tokens: usize,
}

/// A model, and a host to fit it on.
pub struct Planner {
    pub model: Model,
    /// `None` if it is the model's folder.
    tokenizer_folder: Option<Folder>,
    pub host: Host,
    pub draft: Option<Box<DraftPlan>>,
    profiles: RefCell<Vec<(ProfileKey, Rc<MemoryProfile>)>>,
}

impl Planner {
    /// Resolves expert parallelism and the speculative method in `options`, since they depend on the
    /// model.
    pub fn open(
        options: &mut Options,
        needs_weights: bool,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let folder = diagnostics.attempt(options.model_folder())?;
        let mut model = Model::open(folder, options, needs_weights, diagnostics)?;
        draft_head::attach(&mut model, options, diagnostics);
        let architecture = &model.architecture;
        expert_parallel::merge_replicas(architecture, options, diagnostics);
        validation::check(architecture, options, diagnostics);
        let tokenizer_folder = diagnostics.attempt(tokenizer_folder(options))?;
        let tokenizer = tokenizer_folder.as_ref().unwrap_or(&model.folder);
        let host = diagnostics.attempt(Host::measure(options, tokenizer, &model))?;
        let threads = host.threads_per_rank(&options.parallel_config());
        let mut draft = None;
        if let Some(speculation) = &options.speculation
            && let Some(draft_options) = speculation.draft_options(options, threads)
        {
            let max_model_len = options.max_model_len.unwrap_or(architecture.context.length);
            let plan = DraftPlan::new(draft_options, architecture, max_model_len, needs_weights);
            draft = Some(Box::new(
                diagnostics.attempt(plan.map_err(DraftPlan::blame))?,
            ));
        }
        let mut planner = Self {
            model,
            tokenizer_folder,
            host,
            draft,
            profiles: RefCell::default(),
        };
        planner.drop_head_if_crowded(options, diagnostics);
        Some(planner)
    }

    pub fn tokenizer_folder(&self) -> &Folder {
        self.tokenizer_folder.as_ref().unwrap_or(&self.model.folder)
    }

    /// Resolves the options and plans them. If the model does not fit, the report has remedies.
    pub fn report(&self, options: &Options, diagnostics: &mut Diagnostics) -> Result<PlanReport> {
        let config = self.resolve(options)?;
        let plan = self.plan(&config)?;
        let remedies = if plan.fits {
            Vec::new()
        } else {
            self.remedies(options)
        };
        let report = PlanReport::new(self, options, config, plan, remedies);
        report.add_notices(diagnostics);
        Ok(report)
    }

    fn resolve(&self, options: &Options) -> Result<ResolvedConfig> {
        ResolvedConfig::new(options, &self.model, &self.host)
    }

    /// Falls back to mapping the weights from the weight cache, if the host's whole memory could
    /// not hold them.
    fn plan(&self, config: &ResolvedConfig) -> Result<Plan> {
        let plan = self.fit(config, false)?;
        // Mapped pages count as resident, so they would break --memory-limit.
        let may_map = config.device == Device::Cpu
            && config.memory_limit.is_none()
            && self.model.checkpoint.is_some();
        let has_disk_space = |cache: &WeightCache| {
            cache.has_room_for(plan.ranks.iter().map(|rank| rank.packed_bytes).sum())
        };
        if plan.max_num_blocks > 0
            || !may_map
            || !config.weight_cache.as_ref().is_some_and(has_disk_space)
        {
            return Ok(plan);
        }
        let with_all_memory = ResolvedConfig {
            memory_utilization: Some(1.0),
            ..config.clone()
        };
        if self.fit(&with_all_memory, false)?.max_num_blocks > 0 {
            return Ok(plan);
        }
        self.fit(config, true)
    }

    fn fit(&self, config: &ResolvedConfig, mapped: bool) -> Result<Plan> {
        let extra_bytes = self.draft_bytes(config) + self.pooler_bytes(config);
        let hardware = self.host.hardware(config, mapped, extra_bytes)?;
        let mut architecture = self.model.architecture.clone();
        match (&mut architecture.vision, config.max_image_tokens) {
            (Some(vision), Some(tokens)) => vision.max_image_tokens = tokens,
            _ => architecture.vision = None,
        }
        let profile = self.profile(&architecture, config, &*hardware.footprint)?;
        Plan::new(&architecture, &profile, &config.cache, &hardware)
    }

    /// Memoized, since the search for remedies makes many plans.
    fn profile(
        &self,
        architecture: &Architecture,
        config: &ResolvedConfig,
        footprint: &dyn Footprint,
    ) -> Result<Rc<MemoryProfile>> {
        let key = ProfileKey {
            tp_size: config.parallel.tensor_parallel_size,
            quantization: config.quantization,
            max_image_tokens: config.max_image_tokens,
            max_num_batched_tokens: config.max_num_batched_tokens,
        };
        let mut profiles = self.profiles.borrow_mut();
        if let Some((_, profile)) = profiles.iter().find(|(known, _)| *known == key) {
            return Ok(profile.clone());
        }
        let inventory = &self.model.inventory;
        let profile = Rc::new(MemoryProfile::new(
            architecture,
            &config.convert(inventory),
            &inventory.shapes,
            footprint,
            [config.parallel.pipeline_parallel_size, key.tp_size],
            key.max_num_batched_tokens,
        )?);
        profiles.push((key, profile.clone()));
        Ok(profile)
    }

    fn draft_bytes(&self, config: &ResolvedConfig) -> u64 {
        match &self.draft {
            Some(draft) => draft.bytes(config.cache.max_model_len),
            None => 0,
        }
    }

    /// The pooler's weights and a step's hidden states. They are in host memory, so they count only
    /// against a CPU's budget.
    fn pooler_bytes(&self, config: &ResolvedConfig) -> u64 {
        match &self.model.pooler {
            Some(pooler) if config.device == Device::Cpu => {
                let values = config.max_num_batched_tokens * self.model.architecture.hidden_size();
                pooler.bytes() + 4 * values as u64
            }
            _ => 0,
        }
    }
}

/// Plans a model without reading its weights, or even having them. A plan that does not fit is no
/// error.
pub fn plan(options: &Options) -> Result<PlanReport> {
    plan_with_planner(options).map(|(report, _)| report)
}

/// As [`plan`], for a process that then exits. Freeing a large model's headers would take a fifth
/// of the time.
pub fn plan_before_exit(options: &Options) -> Result<PlanReport> {
    let (report, planner) = plan_with_planner(options)?;
    std::mem::forget(planner);
    Ok(report)
}

fn plan_with_planner(options: &Options) -> Result<(PlanReport, Planner)> {
    let (mut options, device_reason) = crate::device::choose(options.clone(), false)?;
    let mut diagnostics = Diagnostics::default();
    let planner = Planner::open(&mut options, false, &mut diagnostics);
    let planner = diagnostics.into_result(planner)?;
    let mut report = planner.report(&options, &mut diagnostics)?;
    report.device += &device_reason;
    diagnostics.into_result(Some((report, planner)))
}
