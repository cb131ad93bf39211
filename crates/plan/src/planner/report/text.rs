//! The report as `tokenmill plan` prints it.

use std::fmt::{self, Formatter};

use ops::{BLOCK_TOKENS, Bytes};

use super::PlanReport;
use crate::{Memory, RankPlan};

const BAR_WIDTH: u64 = 60;

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "model    {}\ndevice   {}\n", self.model, self.device)?;
        self.write_rank_table(f)?;
        self.write_memory_bars(f)?;
        self.write_widened(f)?;
        self.write_context(f)?;
        if self.plan.fits {
            self.write_capacity(f)
        } else {
            let refusal = self.refusal().message;
            writeln!(f, "\n{}{}", refusal[..1].to_uppercase(), &refusal[1..])
        }
    }
}

impl PlanReport {
    fn write_rank_table(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "rank{:>13}{:>13}{:>13}{:>13}{:>13}",
            "weights", "scratch", "KV cache", "KV a token", "offloaded"
        )?;
        for (index, rank) in self.plan.ranks.iter().enumerate() {
            write!(f, "{index:4}")?;
            for bytes in [
                rank.weights_bytes,
                rank.scratch_bytes,
                self.plan.kv_cache_bytes(rank),
                rank.kv_bytes_per_token(),
                rank.offloaded_bytes,
            ] {
                write!(f, "{:>13}", Bytes(bytes))?;
            }
            writeln!(f)?;
        }
        writeln!(f)
    }

    fn write_memory_bars(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plan = &self.plan;
        let (budgets, reserve) = self.budgets();
        let is_process = matches!(plan.memory, Memory::Process { .. });
        let replicas = if is_process { self.dp_size() as u64 } else { 1 };
        let ranks_by_budget = plan.ranks.chunks(plan.ranks.len() / budgets.len());
        for (index, (ranks, &budget)) in ranks_by_budget.zip(&budgets).enumerate() {
            let sum = |bytes: &dyn Fn(&RankPlan) -> u64| {
                ranks.iter().map(bytes).fold(0, u64::saturating_add)
            };
            let segments = [
                ('W', sum(&|rank| rank.weights_bytes)),
                ('s', sum(&|rank| replicas * rank.scratch_bytes)),
                (
                    'K',
                    sum(&|rank| plan.kv_cache_bytes(rank).saturating_mul(replicas)),
                ),
                ('r', reserve),
            ];
            let label = if is_process {
                "process".into()
            } else {
                format!("rank {index}")
            };
            writeln!(f, "{label:8} {}", bar(&segments, budget))?;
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
            self.draft_note()
        )
    }

    fn write_widened(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (format, widened) in &self.widened {
            writeln!(
                f,
                "widened  {format} takes {} on a GPU, {:.2} times its {} in the checkpoint",
                Bytes(widened.loaded_bytes),
                widened.loaded_bytes as f64 / widened.stored_bytes as f64,
                Bytes(widened.stored_bytes)
            )?;
        }
        Ok(())
    }

    fn write_context(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let length = self.plan.max_model_len;
        writeln!(f, "context  {length} tokens, {}", self.length_source())?;
        if let Some(tokens) = self.image_tokens {
            writeln!(
                f,
                "images   weights and scratch include the vision tower, for an image or tile of \
                 up to {tokens} tokens"
            )?;
        }
        if let Some(slots) = self.describe_lora_slots() {
            writeln!(f, "adapters {slots}")?;
        }
        if self.plan.ranks[0].cache.groups.state_blocks > 0 {
            writeln!(
                f,
                "state    {} of the cache, over all ranks, for each request's recurrent layers",
                self.total(RankPlan::state_bytes)
            )?;
        }
        Ok(())
    }

    fn write_capacity(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let plan = &self.plan;
        let windows = &plan.ranks[0].cache.groups.windows;
        let requests = plan.full_length_requests() * self.dp_size() as f64;
        let tokens = self.blocks() / windows.len() * BLOCK_TOKENS;
        // A long request takes less for each token, since sliding-window layers free old blocks.
        let has_sliding_window = windows
            .iter()
            .flatten()
            .any(|&window| window < plan.max_model_len);
        let kind = if has_sliding_window {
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

/// Draws each segment's bytes with its letter, and marks the end of the budget.
fn bar(segments: &[(char, u64)], budget: u64) -> String {
    let total = segments
        .iter()
        .map(|&(_, bytes)| bytes)
        .fold(0, u64::saturating_add);
    let full_scale = u128::from(total.max(budget).max(1));
    let column =
        |bytes: u64| (u128::from(bytes) * u128::from(BAR_WIDTH)).div_ceil(full_scale) as usize;
    let mut cells = Vec::new();
    let mut end = 0u64;
    for &(letter, bytes) in segments {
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
