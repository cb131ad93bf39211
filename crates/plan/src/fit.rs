//! Divides memory between weights, scratch and the KV cache.

use models::{Architecture, Decoder, StepSize};
use ops::{BLOCK_TOKENS, CacheSpec, Float, Footprint, Rank, Result, Source, bail};

use crate::counter::Counter;

/// Enough rows to keep the head's product bound by compute. More would only take memory.
const LOGIT_ROWS: usize = 48;
/// What the scheduler keeps about a block, at the most.
const BLOCK_RECORD_BYTES: u64 = 256;

/// What the user asked for.
#[derive(Clone, Debug)]
pub struct Wishes {
    /// Absent for the model's own, or the most that fits.
    pub length: Option<usize>,
    pub sequences: usize,
    pub step_tokens: usize,
    pub ranks: usize,
    pub kv_float: Float,
    /// For each rank.
    pub kv_bytes: Option<u64>,
}

pub struct Hardware {
    pub footprint: Box<dyn Footprint>,
    pub memory: Memory,
}

#[derive(Clone, Debug)]
pub enum Memory {
    /// All ranks live in one process, which needs `allowance` for all that is not a tensor. Unless it is `dedicated`,
    /// the cache leaves half of the spare memory to the machine's other work.
    Shared { budget: u64, allowance: u64, dedicated: bool },
}

#[derive(Clone, Debug)]
pub struct Plan {
    pub fits: bool,
    pub length: usize,
    /// The longest context that the memory and the cache's size allow. It may be 0.
    pub longest: usize,
    pub step: StepSize,
    /// The cache's size on every rank. In a plan that does not fit, what one request needs.
    pub blocks: usize,
    pub blocks_per_request: usize,
    pub ranks: Vec<RankPlan>,
    pub peak_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct RankPlan {
    pub weights_bytes: u64,
    /// The part of that which is packed projections.
    pub packed_bytes: u64,
    pub scratch_bytes: u64,
    pub largest_tensor: u64,
    pub cache: CacheSpec,
    pub block_bytes: u64,
}

impl RankPlan {
    fn count(
        model: &Architecture,
        source: &dyn Source,
        wishes: &Wishes,
        hardware: &Hardware,
        step: StepSize,
        rank: Rank,
    ) -> Result<Self> {
        let (footprint, cache) = (&*hardware.footprint, model.cache(rank, wishes.kv_float));
        let mut counter = Counter::new(footprint, rank, step.rows);
        Decoder::load(&mut counter, source, model, step)?;
        let Counter { weights, vectors, tensors, largest_tensor, workspace, .. } = counter;
        let packed_bytes = weights.into_iter().fold(0, u64::saturating_add);
        if packed_bytes > 1 << 50 {
            bail!("bad-config", "config.json describes a model of more than 1,024 TiB; check its sizes");
        }
        let scratch_bytes = tensors + workspace + footprint.overhead(&cache, model.vocabulary, largest_tensor);
        let block_bytes = footprint.cache_block(&cache);
        Ok(Self {
            weights_bytes: packed_bytes + vectors,
            packed_bytes,
            scratch_bytes,
            largest_tensor,
            cache,
            block_bytes,
        })
    }

    /// Over all layers, while the token is within every window.
    pub fn kv_bytes_per_token(&self) -> u64 {
        self.block_bytes * self.cache.groups.windows.len() as u64 / BLOCK_TOKENS as u64
    }
}

impl Plan {
    pub fn new(model: &Architecture, source: &dyn Source, wishes: &Wishes, hardware: &Hardware) -> Result<Self> {
        let step = StepSize { rows: wishes.step_tokens, logit_rows: wishes.step_tokens.min(LOGIT_ROWS) };
        let ranks = Rank::all(wishes.ranks).map(|rank| RankPlan::count(model, source, wishes, hardware, step, rank));
        let ranks: Vec<_> = ranks.collect::<Result<_>>()?;
        let Memory::Shared { budget, allowance, dedicated } = hardware.memory;
        let fixed = allowance + ranks.iter().map(|rank| rank.weights_bytes + rank.scratch_bytes).sum::<u64>();
        let block_bytes = BLOCK_RECORD_BYTES + ranks.iter().map(|rank| rank.block_bytes).sum::<u64>();
        let room = (budget.saturating_sub(fixed) / block_bytes) as usize;
        let asked =
            wishes.kv_bytes.and_then(|bytes| ranks.iter().map(|rank| (bytes / rank.block_bytes) as usize).min());
        let most = asked.map_or(room, |asked| asked.min(room));

        let blocks_for = |length: usize| ranks[0].cache.groups.blocks_for(length, step.rows);
        let wanted = wishes.length.unwrap_or(model.context.length);
        let longest = largest_where(wanted.max(model.context.length), |length| blocks_for(length) <= most);
        let length = if wishes.length.is_none() && longest > 0 { longest } else { wanted };
        let blocks_per_request = blocks_for(length);
        let useful = blocks_per_request * wishes.sequences.max(64);
        let blocks = asked.unwrap_or(if dedicated { room } else { room / 2 }.min(useful)).max(blocks_per_request);
        let fits = length <= longest && blocks <= room;
        let peak_bytes = fixed.saturating_add((blocks as u64).saturating_mul(block_bytes));
        Ok(Self { fits, length, longest, step, blocks, blocks_per_request, ranks, peak_bytes })
    }
}

/// The largest number up to `most` for which `holds` does, given that it then holds for all below.
fn largest_where(most: usize, holds: impl Fn(usize) -> bool) -> usize {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = (low + high).div_ceil(2);
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
