//! The error for a model that does not fit: what it needs, where the memory goes, and the remedies.

use ops::{Bytes, Error};

use super::PlanReport;
use crate::planner::remedies::{LOSSY_METHODS, REMEDY_MAX_MODEL_LEN};
use crate::{Memory, RankPlan};

impl PlanReport {
    pub fn refusal(&self) -> Error {
        let slots = self.describe_lora_slots();
        let message = format!(
            "the model does not fit. {}{}{}{}",
            self.describe_kv_cache_need(),
            self.describe_memory_use(),
            slots.map_or(String::new(), |slots| format!("\n  The {slots}.")),
            self.describe_remedies()
        );
        Error::new("does-not-fit", message)
    }

    pub(super) fn describe_lora_slots(&self) -> Option<String> {
        let options = self.options();
        let count = options.max_loras as u64;
        (count > 0).then(|| {
            format!(
                "scratch includes {} over all ranks for --max-loras {count} --max-lora-rank {}",
                self.total(|rank| count * rank.lora_slot_bytes),
                options.max_lora_rank
            )
        })
    }

    fn is_single_process(&self) -> bool {
        matches!(
            self.plan.memory,
            Memory::Process {
                process_per_rank: false,
                ..
            }
        )
    }

    fn per_replica(&self) -> &'static str {
        if self.dp_size() > 1 { " a replica" } else { "" }
    }

    fn describe_kv_cache_need(&self) -> String {
        let plan = &self.plan;
        let request_bytes =
            |rank: &RankPlan| (plan.blocks_per_request as u64).saturating_mul(rank.block_bytes);
        let need = if self.is_single_process() {
            format!(
                "{} of KV cache{}",
                self.total(request_bytes),
                self.per_replica()
            )
        } else {
            let max_bytes = plan.ranks.iter().map(request_bytes).max().unwrap_or(0);
            format!("{} of KV cache a rank", Bytes(max_bytes))
        };
        let requested = match self.config.cache.kv_cache_memory_bytes {
            Some(bytes) => format!(
                ", and --kv-cache-memory-bytes asks for {} a rank",
                Bytes(bytes)
            ),
            None => String::new(),
        };
        format!(
            "A context of {} tokens ({}) needs {need}{requested}.",
            plan.max_model_len,
            self.length_source()
        )
    }

    fn describe_memory_use(&self) -> String {
        let (budgets, reserve) = self.budgets();
        let reserve = Bytes(reserve);
        let spare_bytes = self.plan.spare_bytes();
        if self.is_single_process() {
            let budget = Bytes(budgets[0]);
            let weights = self.total(|rank| rank.weights_bytes);
            let scratch = self.total(|rank| rank.scratch_bytes);
            return format!(
                "\n  Of a budget of {budget}, weights take {weights}, scratch {scratch}{} and the \
                 program {reserve}{}: {}.",
                self.per_replica(),
                self.draft_note(),
                describe_spare(spare_bytes[0])
            );
        }
        let mut text = String::new();
        for (index, rank) in self.plan.ranks.iter().enumerate() {
            let budget = Bytes(budgets[index]);
            let weights = Bytes(rank.weights_bytes);
            let scratch = Bytes(rank.scratch_bytes);
            text += &format!(
                "\n  Rank {index}: of {budget}, weights take {weights}, scratch {scratch} and the \
                 reserve {reserve}: {}.",
                describe_spare(spare_bytes[index])
            );
        }
        text
    }

    fn describe_remedies(&self) -> String {
        let is_shortened = self.config.cache.max_model_len.is_none()
            && self.plan.max_model_len > REMEDY_MAX_MODEL_LEN;
        let condition = if is_shortened {
            format!(", at a context of {REMEDY_MAX_MODEL_LEN} tokens or more,")
        } else {
            String::new()
        };
        let mut text = match self.remedies.len() {
            0 => "\nNone of the changes tried makes it fit: it needs more memory, or a smaller \
                  checkpoint."
                .into(),
            1 => format!("\nIt fits{condition} with:"),
            _ => format!("\nIt fits{condition} with any one of:"),
        };
        for flags in &self.remedies {
            text += &format!("\n  {flags}");
        }
        for method in LOSSY_METHODS {
            if self.remedies.iter().any(|flags| flags.contains(method)) {
                text += &format!(
                    "\n{method} loses much of a model's quality. A smaller model at int4, or a \
                     calibrated checkpoint of this size, usually answers better."
                );
            }
        }
        text
    }
}

fn describe_spare(bytes: i64) -> String {
    if bytes > 0 {
        format!("{} is left for it", Bytes(bytes as u64))
    } else {
        format!("{} is lacking even without it", Bytes(bytes.unsigned_abs()))
    }
}
