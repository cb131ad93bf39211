//! From options to a plan, or to the changes that would give one.

mod draft;
mod hardware;
mod remedies;
mod report;

use std::cell::RefCell;

use checkpoint::{Folder, OnLoad, Quantization};
use config::{Device, Options};
pub use draft::DraftPlan;
pub use hardware::Host;
use ops::Result;
pub use report::PlanReport;
use weight_cache::WeightCache;

use crate::diagnostics::Diagnostics;
use crate::model::{Model, tokenizer_folder};
use crate::validation::step_tokens;
use crate::{CacheConfig, MemoryProfile, Plan, validation};

type CountKey = (usize, Option<Quantization>, Option<usize>, usize);

/// A model, and a machine to fit it on.
pub struct Planner {
    pub model: Model,
    /// The tokenizer's folder, where it is not the model's.
    other_folder: Option<Folder>,
    pub host: Host,
    pub draft: Option<Box<DraftPlan>>,
    /// By ranks, quantization, the largest image and the step. Remedies change nothing else that is
    /// counted.
    counted: RefCell<Vec<(CountKey, MemoryProfile)>>,
}

impl Planner {
    pub fn open(
        options: &Options,
        needs_weights: bool,
        diagnostics: &mut Diagnostics,
    ) -> Option<Self> {
        let model = Model::open(
            diagnostics.attempt(Folder::open(&options.model, &options.hub))?,
            options,
            needs_weights,
            diagnostics,
        )?;
        validation::check(&model.architecture, options, diagnostics);
        let other_folder = diagnostics.attempt(tokenizer_folder(options))?;
        let host = diagnostics.attempt(Host::measure(
            options,
            other_folder.as_ref().unwrap_or(&model.folder),
            &model,
        ))?;
        let threads = host.threads_per_rank(options);
        let draft = options
            .speculation
            .as_ref()
            .and_then(|speculation| speculation.draft_options(options, threads));
        let length = options
            .max_model_len
            .unwrap_or(model.architecture.context.length);
        let draft = draft.map(|draft| {
            DraftPlan::plan(draft, &model.architecture, length, needs_weights).map(Box::new)
        });
        let draft = diagnostics.attempt(draft.transpose())?;
        Some(Self {
            model,
            other_folder,
            host,
            draft,
            counted: RefCell::default(),
        })
    }

    pub fn tokenizer_folder(&self) -> &Folder {
        self.other_folder.as_ref().unwrap_or(&self.model.folder)
    }

    fn draft_bytes(&self, options: &Options) -> u64 {
        self.draft
            .as_ref()
            .map_or(0, |draft| draft.bytes(options.max_model_len))
    }

    /// Its weights, and a step's states, which are on the host.
    fn pooler_bytes(&self, options: &Options) -> u64 {
        let Model {
            architecture,
            pooler,
            ..
        } = &self.model;
        let states = 4 * (step_tokens(architecture, options) * architecture.hidden_size()) as u64;
        pooler
            .as_ref()
            .filter(|_| options.device == Device::Cpu)
            .map_or(0, |pooler| pooler.bytes() + states)
    }

    fn fit(&self, options: &Options, mapped: bool) -> Result<Plan> {
        let Model {
            architecture,
            inventory,
            ..
        } = &self.model;
        let hardware = self.host.hardware(
            options,
            mapped,
            self.draft_bytes(options) + self.pooler_bytes(options),
        )?;
        let quantization = self.model.conversion(options.quantization.as_deref())?;
        let mut architecture = architecture.clone();
        architecture
            .vision
            .take_if(|_| options.images.per_prompt == Some(0));
        let image = architecture.vision.as_mut().map(|vision| {
            vision.max_image_tokens = vision
                .max_image_tokens
                .min(options.max_model_len.unwrap_or(usize::MAX));
            vision.max_image_tokens
        });
        let architecture = &architecture;
        let key = (
            options.tensor_parallel_size,
            quantization,
            image,
            step_tokens(architecture, options),
        );
        let mut counted = self.counted.borrow_mut();
        let at = counted
            .iter()
            .position(|(known, _)| *known == key)
            .unwrap_or(counted.len());
        if at == counted.len() {
            let source = OnLoad {
                source: inventory,
                quantization,
                float: options.dtype,
            };
            let counts = MemoryProfile::new(
                architecture,
                &source,
                &inventory.widths,
                &*hardware.footprint,
                [options.pipeline_parallel_size, key.0],
                key.3,
            )?;
            counted.push((key, counts));
        }
        let cache_config = CacheConfig {
            max_model_len: options.max_model_len,
            max_num_seqs: options.max_num_seqs,
            cache_dtype: options.kv_cache_dtype,
            kv_cache_memory_bytes: options.kv_cache_memory_bytes,
        };
        Plan::new(architecture, &counted[at].1, &cache_config, &hardware)
    }

    /// Falls back on leaving the weights in the cache's file, where all the machine's memory could
    /// not hold them.
    fn attempt(&self, options: &Options) -> Result<Plan> {
        let plan = self.fit(options, false)?;
        // Mapped pages count as resident, so a limit that the user set could not be kept.
        let may_map = options.device == Device::Cpu
            && options.memory_limit.is_none()
            && self.model.checkpoint.is_some();
        let has_room = |cache: &WeightCache| {
            cache.has_room_for(plan.ranks.iter().map(|rank| rank.packed_bytes).sum())
        };
        if plan.room > 0 || !may_map || !options.weight_cache.as_ref().is_some_and(has_room) {
            return Ok(plan);
        }
        let is_too_large = self
            .fit(
                &Options {
                    memory_utilization: Some(1.0),
                    ..options.clone()
                },
                false,
            )?
            .room
            == 0;
        if is_too_large {
            self.fit(options, true)
        } else {
            Ok(plan)
        }
    }

    pub fn report(&self, options: &Options, diagnostics: &mut Diagnostics) -> Result<PlanReport> {
        let plan = self.attempt(options)?;
        let remedies = if plan.fits {
            Vec::new()
        } else {
            self.remedies(options)
        };
        let report = PlanReport::new(self, options, plan, remedies);
        report.add_notices(diagnostics);
        Ok(report)
    }
}

/// Plans a model without reading its weights, or even having them. A plan that does not fit is no
/// error.
pub fn plan(options: &Options) -> Result<PlanReport> {
    let (options, why) = crate::device::choose(options.clone(), false)?;
    let mut diagnostics = Diagnostics::default();
    let planner = Planner::open(&options, false, &mut diagnostics);
    let mut report = diagnostics
        .settle(planner)?
        .report(&options, &mut diagnostics)?;
    report.device += &why;
    diagnostics.settle(Some(report))
}
