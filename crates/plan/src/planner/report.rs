//! A plan, for people and for programs.

use std::fmt;

use config::{Device, Options};
use models::Context;
use ops::{BLOCK_TOKENS, Bytes, Error, error};
use serde_json::{Value, json};

use super::Planner;
use super::remedies::MODEST_LENGTH;
use crate::diagnostics::{Diagnostics, Severity};
use crate::{Memory, Plan, RankPlan};

const BAR_WIDTH: u64 = 60;
/// Too few tokens for most chats.
const SHORT_CONTEXT: usize = 1024;

pub struct PlanReport {
    pub plan: Plan,
    pub device: String,
    model: String,
    context: Context,
    /// Of the largest image, if the model takes images.
    image_tokens: Option<usize>,
    options: Options,
    available: u64,
    draft_bytes: u64,
    request_bytes: u64,
    /// Flags that would make it fit, each line by itself.
    remedies: Vec<String>,
}

impl PlanReport {
    pub(super) fn new(
        planner: &Planner,
        options: &Options,
        plan: Plan,
        remedies: Vec<String>,
    ) -> Self {
        let Planner { model, host, .. } = planner;
        let threads = host.threads_per_rank(options);
        let level = host.level.name();
        let counts = [
            (options.data_parallel_size, "replicas"),
            (options.pipeline_parallel_size, "stages"),
            (options.tensor_parallel_size, "ranks"),
        ];
        let counts: String = counts
            .iter()
            .filter(|(count, _)| *count > 1)
            .map(|(count, name)| format!("{count} {name} × "))
            .collect();
        let device = if options.device == Device::Cpu {
            format!("cpu ({level}, {counts}{threads} threads)")
        } else {
            format!("{counts}cuda")
        };
        let format = match (
            model.stored_quantization(),
            model.on_load.and(options.quantization.as_ref()),
        ) {
            (Some(format), _) => format.into(),
            (None, Some(method)) => format!("{method} on load"),
            (None, None) => options
                .dtype
                .map_or(model.inventory.entries[0].stored.format, |float| {
                    float.name()
                })
                .into(),
        };
        let output: String = model
            .pooler
            .iter()
            .map(|pooler| format!("; {}", pooler.describe()))
            .collect();
        let name = format!("{}; {format}{output}", model.architecture);
        let context = model.architecture.context.clone();
        Self {
            request_bytes: host.request_bytes(options, &plan),
            plan,
            device,
            model: name,
            context,
            image_tokens: model
                .architecture
                .vision
                .as_ref()
                .map(|vision| vision.max_image_tokens),
            options: options.clone(),
            available: host.memory.available,
            draft_bytes: planner.draft_bytes(options),
            remedies,
        }
    }

    pub fn fits(&self) -> bool {
        self.plan.fits
    }

    /// The blocks of all replicas' KV caches.
    pub fn blocks(&self) -> usize {
        self.plan.num_blocks * self.options.data_parallel_size
    }

    /// The memory that all requests in flight share.
    pub fn request_bytes(&self) -> u64 {
        self.request_bytes
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The model and the device, in a line each.
    pub fn summary(&self) -> [&str; 2] {
        [&self.model, &self.device]
    }

    pub fn is_mapped(&self) -> bool {
        matches!(self.plan.memory, Memory::Process { mapped: true, .. })
    }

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
        let length = self.plan.max_model_len;
        let own = self.context.length;
        if self.options.max_model_len.is_none() && length < own {
            let notice = error!(
                "context-shrunk",
                "the context is cut from the model's {own} tokens to {length}, the most that fits \
                 in memory"
            );
            diagnostics.add(
                if length < SHORT_CONTEXT {
                    Severity::Warning
                } else {
                    Severity::Notice
                },
                [notice],
            );
        }
        if let Some(tokens) = self.image_tokens.filter(|&tokens| {
            self.plan.fits && self.options.max_model_len.is_none() && length < tokens.min(own)
        }) {
            let warning = error!(
                "image-exceeds-context",
                "an image may take {tokens} tokens, so large ones will not fit the context of \
                 {length}; ask for a longer one with --max-model-len to see what would make room, \
                 or lower max_pixels in --mm-processor-kwargs"
            );
            diagnostics.add(Severity::Warning, [warning]);
        }
        if self.options.device == Device::Cpu
            && self
                .options
                .memory_limit
                .is_some_and(|limit| limit > self.available)
        {
            let notice = error!(
                "limit-above-memory",
                "--memory-limit is more than the {} that is available, which limits the plan",
                Bytes(self.available)
            );
            diagnostics.add(Severity::Notice, [notice]);
        }
        if self.is_mapped() {
            let warning = error!(
                "weights-mapped",
                "{} of weights do not fit in the {} of memory that is available, so every step \
                 will read them from the cache on disk, slowly. A smaller quantization would help",
                self.total(|rank| rank.packed_bytes),
                Bytes(self.available)
            );
            diagnostics.add(Severity::Warning, [warning]);
        }
    }

    fn draft_share(&self) -> String {
        if self.draft_bytes > 0 {
            format!(" (with {} for the draft model)", Bytes(self.draft_bytes))
        } else {
            String::new()
        }
    }

    fn length_source(&self) -> String {
        let Context { length, source, .. } = &self.context;
        match self.options.max_model_len {
            Some(_) => format!("from --max-model-len; the model's is {length}: {source}"),
            None if self.plan.max_model_len < *length => {
                format!("the most that fits; the model's is {length}: {source}")
            }
            None => format!("the model's: {source}"),
        }
    }

    /// Why it does not fit, and what would.
    pub fn refusal(&self) -> Error {
        let Plan {
            max_model_len: length,
            blocks_per_request,
            ranks,
            memory,
            ..
        } = &self.plan;
        let needed =
            |rank: &RankPlan| (*blocks_per_request as u64).saturating_mul(rank.block_bytes);
        let left = |spare: i64| {
            if spare > 0 {
                format!("{} is left for it", Bytes(spare as u64))
            } else {
                format!("{} is lacking even without it", Bytes(spare.unsigned_abs()))
            }
        };
        let each = if self.options.data_parallel_size > 1 {
            " a replica"
        } else {
            ""
        };
        let most_needed = ranks.iter().map(needed).max().unwrap_or(0);
        let need = match memory {
            Memory::Process { apart: false, .. } => {
                format!("{} of KV cache{each}", self.total(needed))
            }
            _ => format!("{} of KV cache a rank", Bytes(most_needed)),
        };
        let spare = self.plan.spare_bytes();
        let mut text = format!(
            "the model does not fit. A context of {length} tokens ({}) needs {need}",
            self.length_source()
        );
        text += &self
            .options
            .kv_cache_memory_bytes
            .map_or(".".into(), |bytes| {
                format!(
                    ", and --kv-cache-memory-bytes asks for {} a rank.",
                    Bytes(bytes)
                )
            });
        match memory {
            Memory::Process {
                budget,
                allowance,
                apart: false,
                ..
            } => {
                let weights = self.total(|rank| rank.weights_bytes);
                let scratch = self.total(|rank| rank.scratch_bytes);
                let budget = Bytes(*budget);
                let allowance = Bytes(*allowance);
                let left = left(spare[0]);
                text += &format!(
                    "\n  Of a budget of {budget}, weights take {weights}, scratch {scratch}{each} \
                     and the program {allowance}{}: {left}.",
                    self.draft_share()
                );
            }
            _ => {
                let (budgets, reserve) = &self.budgets();
                for (index, ((rank, &budget), spare)) in
                    ranks.iter().zip(budgets).zip(spare).enumerate()
                {
                    let [budget, weights, scratch, reserve] =
                        [budget, rank.weights_bytes, rank.scratch_bytes, *reserve].map(Bytes);
                    text += &format!(
                        "\n  Rank {index}: of {budget}, weights take {weights}, scratch {scratch} \
                         and the reserve {reserve}: {}.",
                        left(spare)
                    );
                }
            }
        }
        let is_shortened = self.options.max_model_len.is_none() && *length > MODEST_LENGTH;
        let at = if is_shortened {
            format!(", at a context of {MODEST_LENGTH} tokens or more,")
        } else {
            String::new()
        };
        text += &match self.remedies.len() {
            0 => "\nNone of the changes tried makes it fit: it needs more memory, or a smaller \
                  checkpoint."
                .into(),
            1 => format!("\nIt fits{at} with:"),
            _ => format!("\nIt fits{at} with any one of:"),
        };
        Error::new(
            "does-not-fit",
            self.remedies
                .iter()
                .fold(text, |text, flags| text + "\n  " + flags),
        )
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
        let (budgets, reserve) = self.budgets();
        json!({
            "fits": plan.fits,
            "max_model_len": plan.max_model_len,
            "max_model_len_source": self.length_source(),
            "longest_that_fits": plan.longest,
            "largest_image_tokens": self.image_tokens,
            "full_length_requests": plan.full_length_requests(),
            "replicas": self.options.data_parallel_size,
            "peak_bytes": plan.peak_bytes,
            "budget_bytes": budgets,
            "reserve_bytes": reserve,
            "request_bytes": self.request_bytes,
            "ranks": plan.ranks.iter().map(rank).collect::<Value>(),
            "remedies": self.remedies,
        })
    }

    /// The process's or each GPU's, and what each of those loses to all that is not a tensor.
    fn budgets(&self) -> (Vec<u64>, u64) {
        match &self.plan.memory {
            &Memory::Process {
                budget,
                allowance,
                apart,
                ..
            } => (
                vec![budget; if apart { self.plan.ranks.len() } else { 1 }],
                allowance,
            ),
            Memory::Gpus {
                budgets, reserve, ..
            } => (budgets.clone(), *reserve),
        }
    }
}

/// Weights, scratch, cache and reserve against a budget, whose end is marked if they pass it.
fn bar(parts: [u64; 4], budget: u64) -> String {
    let total = parts.into_iter().fold(0, u64::saturating_add);
    let column = |bytes: u64| {
        (u128::from(bytes) * u128::from(BAR_WIDTH)).div_ceil(u128::from(total.max(budget).max(1)))
            as usize
    };
    let mut cells = Vec::new();
    let mut end = 0u64;
    for (bytes, letter) in parts.into_iter().zip(['W', 's', 'K', 'r']) {
        end = end.saturating_add(bytes);
        cells.resize(column(end), letter);
    }
    cells.resize(BAR_WIDTH as usize, '.');
    cells.insert(column(budget), '|');
    format!(
        "|{} {} of {}",
        String::from_iter(cells),
        Bytes(total),
        Bytes(budget)
    )
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plan = &self.plan;
        let (budgets, reserve) = self.budgets();
        writeln!(f, "model    {}\ndevice   {}\n", self.model, self.device)?;
        writeln!(
            f,
            "rank{:>13}{:>13}{:>13}{:>13}{:>13}",
            "weights", "scratch", "KV cache", "KV a token", "offloaded"
        )?;
        for (index, rank) in plan.ranks.iter().enumerate() {
            write!(f, "{index:4}")?;
            let cells = [
                rank.weights_bytes,
                rank.scratch_bytes,
                plan.kv_cache_bytes(rank),
                rank.kv_bytes_per_token(),
                rank.offloaded_bytes,
            ];
            cells
                .into_iter()
                .try_for_each(|bytes| write!(f, "{:>13}", Bytes(bytes)))?;
            writeln!(f)?;
        }
        writeln!(f)?;
        let is_process = matches!(plan.memory, Memory::Process { .. });
        let copies = if is_process {
            self.options.data_parallel_size as u64
        } else {
            1
        };
        for (index, (ranks, &budget)) in plan
            .ranks
            .chunks(plan.ranks.len() / budgets.len())
            .zip(&budgets)
            .enumerate()
        {
            let sum = |bytes: &dyn Fn(&RankPlan) -> u64| {
                ranks.iter().map(bytes).fold(0, u64::saturating_add)
            };
            let parts = [
                sum(&|rank| rank.weights_bytes),
                sum(&|rank| copies * rank.scratch_bytes),
                sum(&|rank| plan.kv_cache_bytes(rank).saturating_mul(copies)),
                reserve,
            ];
            writeln!(
                f,
                "{:8} {}",
                if is_process {
                    "process".into()
                } else {
                    format!("rank {index}")
                },
                bar(parts, budget)
            )?;
        }
        let reserved_for = if is_process {
            "the program, tokenizer and requests"
        } else {
            "the driver, graphs and collectives"
        };
        writeln!(
            f,
            "         W weights, s scratch, K KV cache, r {} for {reserved_for}{}\n",
            Bytes(reserve),
            self.draft_share()
        )?;
        writeln!(
            f,
            "context  {} tokens, {}",
            plan.max_model_len,
            self.length_source()
        )?;
        if let Some(tokens) = self.image_tokens {
            writeln!(
                f,
                "images   weights and scratch include the vision tower, for an image or tile of \
                 up to {tokens} tokens"
            )?;
        }
        if plan.ranks[0].cache.groups.state_blocks > 0 {
            writeln!(
                f,
                "state    {} of the cache, over all ranks, for each request's recurrent layers",
                self.total(RankPlan::state_bytes)
            )?;
        }
        if !plan.fits {
            let refusal = self.refusal().message;
            return writeln!(f, "\n{}{}", refusal[..1].to_uppercase(), &refusal[1..]);
        }
        let windows = &plan.ranks[0].cache.groups.windows;
        let requests = plan.full_length_requests() * self.options.data_parallel_size as f64;
        let tokens = self.blocks() / windows.len() * BLOCK_TOKENS;
        // A long request takes less for each token, since windowed layers forget.
        let kind = if windows
            .iter()
            .flatten()
            .any(|&window| window < plan.max_model_len)
        {
            " of short requests"
        } else {
            ""
        };
        writeln!(
            f,
            "cache    {tokens} tokens{kind}, or {requests:.1} requests of the full length at once"
        )?;
        writeln!(
            f,
            "requests {} for their bodies, images, grammars and replies\n\nIt fits.",
            Bytes(self.request_bytes)
        )
    }
}
