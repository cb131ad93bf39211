//! The plan's report: its warnings, and its JSON.

mod refusal;
mod text;
mod widening;

use std::collections::BTreeMap;

use config::{Device, Options};
use models::Context;
use ops::{Bytes, error};
use serde_json::{Value, json};
use widening::{Widened, widened_on_gpu};

use super::Planner;
use crate::diagnostics::{Diagnostics, Severity};
use crate::{Memory, Model, Plan, RankPlan, ResolvedConfig};

/// Too few tokens for most chats.
const SHORT_CONTEXT: usize = 1024;

pub struct PlanReport {
    pub plan: Plan,
    /// What the plan was made for, and what the executor loads with.
    pub config: ResolvedConfig,
    pub device: String,
    model: String,
    context: Context,
    /// Of the largest image, if the model takes images.
    image_tokens: Option<usize>,
    widened: BTreeMap<&'static str, Widened>,
    options: Options,
    available_bytes: u64,
    draft_bytes: u64,
    request_bytes: u64,
    /// Flags that would make the model fit. Each entry is enough by itself.
    remedies: Vec<String>,
}

impl PlanReport {
    pub(super) fn new(
        planner: &Planner,
        options: &Options,
        config: ResolvedConfig,
        plan: Plan,
        remedies: Vec<String>,
    ) -> Self {
        let Planner { model, host, .. } = planner;
        let vision = model.architecture.vision.as_ref();
        Self {
            device: describe_device(&config),
            model: describe_model(model, options, &config),
            context: model.architecture.context.clone(),
            image_tokens: vision.map(|vision| vision.max_image_tokens),
            widened: match config.device {
                Device::Cpu => BTreeMap::new(),
                _ => widened_on_gpu(&model.inventory),
            },
            options: options.clone(),
            available_bytes: host.memory.available,
            draft_bytes: planner.draft_bytes(&config),
            request_bytes: host.request_bytes(&config, &plan),
            remedies,
            plan,
            config,
        }
    }

    pub fn fits(&self) -> bool {
        self.plan.fits
    }

    /// The blocks of all replicas' KV caches.
    pub fn blocks(&self) -> usize {
        self.plan.num_blocks * self.dp_size()
    }

    /// The memory that all requests in flight share.
    pub fn request_bytes(&self) -> u64 {
        self.request_bytes
    }

    /// What the user asked for.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The model and the device, in a line each.
    pub fn summary(&self) -> [&str; 2] {
        [&self.model, &self.device]
    }

    /// Whether the weights stay on disk, mapped from the weight cache.
    pub fn is_mapped(&self) -> bool {
        matches!(self.plan.memory, Memory::Process { mapped: true, .. })
    }

    fn dp_size(&self) -> usize {
        self.config.parallel.data_parallel_size
    }

    /// The sum over all ranks.
    fn total(&self, bytes: impl Fn(&RankPlan) -> u64) -> Bytes {
        Bytes(
            self.plan
                .ranks
                .iter()
                .map(bytes)
                .fold(0, u64::saturating_add),
        )
    }

    pub(super) fn add_notices(&self, diagnostics: &mut Diagnostics) {
        if self.config.cache.max_model_len.is_none() {
            self.add_context_notices(diagnostics);
        }
        let available = self.available_bytes;
        if self.config.device == Device::Cpu
            && self
                .config
                .memory_limit
                .is_some_and(|limit| limit > available)
        {
            diagnostics.notice(error!(
                "limit-above-memory",
                "--memory-limit is more than the {} that is available, which limits the plan",
                Bytes(available)
            ));
        }
        if self.is_mapped() {
            let warning = error!(
                "weights-mapped",
                "{} of weights do not fit in the {} of memory that is available, so every step \
                 will read them from the cache on disk, slowly. A smaller quantization would help",
                self.total(|rank| rank.packed_bytes),
                Bytes(available)
            );
            diagnostics.warning(warning);
        }
    }

    /// For a context length that the plan has chosen.
    fn add_context_notices(&self, diagnostics: &mut Diagnostics) {
        let length = self.plan.max_model_len;
        let full_length = self.context.length;
        if length < full_length {
            let severity = if length < SHORT_CONTEXT {
                Severity::Warning
            } else {
                Severity::Notice
            };
            let shrunk = error!(
                "context-shrunk",
                "the context is cut from the model's {full_length} tokens to {length}, the most \
                 that fits in memory"
            );
            diagnostics.add(severity, [shrunk]);
        }
        if let Some(tokens) = self.image_tokens
            && self.plan.fits
            && length < tokens.min(full_length)
        {
            diagnostics.warning(error!(
                "image-exceeds-context",
                "an image may take {tokens} tokens, so large ones will not fit the context of \
                 {length}; ask for a longer one with --max-model-len to see what would make room, \
                 or lower max_pixels in --mm-processor-kwargs"
            ));
        }
    }

    fn draft_note(&self) -> String {
        if self.draft_bytes > 0 {
            format!(" (with {} for the draft model)", Bytes(self.draft_bytes))
        } else {
            String::new()
        }
    }

    fn length_source(&self) -> String {
        let Context { length, source, .. } = &self.context;
        match self.config.cache.max_model_len {
            Some(_) => format!("from --max-model-len; the model's is {length}: {source}"),
            None if self.plan.max_model_len < *length => {
                format!("the most that fits; the model's is {length}: {source}")
            }
            None => format!("the model's: {source}"),
        }
    }

    pub fn json(&self) -> Value {
        let plan = &self.plan;
        let rank = |rank: &RankPlan| {
            json!({
                "weights_bytes": rank.weights_bytes,
                "scratch_bytes": rank.scratch_bytes,
                "kv_cache_bytes": plan.kv_cache_bytes(rank),
                "kv_bytes_per_token": rank.kv_bytes_per_token(),
                "state_bytes": rank.state_bytes(),
                "offloaded_bytes": rank.offloaded_bytes,
            })
        };
        let widened = self.widened.iter().map(|(format, widened)| {
            json!({
                "format": format,
                "stored_bytes": widened.stored_bytes,
                "loaded_bytes": widened.loaded_bytes,
            })
        });
        let (budgets, reserve) = self.budgets();
        json!({
            "fits": plan.fits,
            "max_model_len": plan.max_model_len,
            "max_model_len_source": self.length_source(),
            "longest_that_fits": plan.longest_that_fits,
            "largest_image_tokens": self.image_tokens,
            "full_length_requests": plan.full_length_requests(),
            "replicas": self.dp_size(),
            "peak_bytes": plan.peak_bytes,
            "budget_bytes": budgets,
            "reserve_bytes": reserve,
            "request_bytes": self.request_bytes,
            "ranks": plan.ranks.iter().map(rank).collect::<Value>(),
            "widened": widened.collect::<Value>(),
            "remedies": self.remedies,
        })
    }

    /// The budget of each process or GPU, and the part of each that is reserved for all but
    /// tensors.
    fn budgets(&self) -> (Vec<u64>, u64) {
        match &self.plan.memory {
            &Memory::Process {
                budget,
                allowance,
                process_per_rank,
                ..
            } => (
                vec![
                    budget;
                    if process_per_rank {
                        self.plan.ranks.len()
                    } else {
                        1
                    }
                ],
                allowance,
            ),
            Memory::Gpus {
                budgets, reserve, ..
            } => (budgets.clone(), *reserve),
        }
    }
}

fn describe_device(config: &ResolvedConfig) -> String {
    let parallel = &config.parallel;
    let mut sizes = String::new();
    for (size, name) in [
        (parallel.data_parallel_size, "replicas"),
        (parallel.pipeline_parallel_size, "stages"),
        (parallel.tensor_parallel_size, "ranks"),
    ] {
        if size > 1 {
            sizes += &format!("{size} {name} × ");
        }
    }
    if config.device == Device::Cpu {
        let level = config.cpu_level.name();
        format!("cpu ({level}, {sizes}{} threads)", config.threads_per_rank)
    } else {
        format!("{sizes}cuda")
    }
}

fn describe_model(model: &Model, options: &Options, config: &ResolvedConfig) -> String {
    let format = if let Some(format) = model.stored_quantization() {
        format.into()
    } else if config.quantization.is_some()
        && let Some(method) = &options.quantization
    {
        format!("{method} on load")
    } else if let Some(dtype) = config.dtype {
        dtype.name().into()
    } else {
        model.inventory.entries[0].stored.format.into()
    };
    let mut description = format!("{}; {format}", model.architecture);
    if let Some(pooler) = &model.pooler {
        description += &format!("; {}", pooler.describe());
    }
    description
}
