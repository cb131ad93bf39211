use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use models::{Architecture, Network, StepSize};
use ops::{CacheSpec, Device, Footprint, Projection, Rank, Result, Source, Stored};

/// What loading takes on each rank. Counting is the slow part of planning, and most flags do not
/// change it.
pub struct MemoryProfile {
    pub(crate) step: StepSize,
    /// Stage after stage, each with its stage and its rank within that.
    pub(crate) ranks: Vec<(Rank, Rank, Rc<RankProfile>)>,
}

#[derive(Default)]
pub struct RankProfile {
    /// The size of each packed projection, in order.
    pub weights: Vec<u64>,
    pub vectors: u64,
    pub tensors: u64,
    pub largest_tensor: u64,
    pub workspace: u64,
    /// The numbers of outputs of the weights that ranks share evenly.
    pub widths: BTreeSet<usize>,
}

impl MemoryProfile {
    /// `widths` are those of the whole model. Ranks whose shares of them and of the heads are alike
    /// are counted once.
    pub fn new(
        model: &Architecture,
        source: &dyn Source,
        widths: &BTreeSet<usize>,
        footprint: &dyn Footprint,
        [stages, ranks]: [usize; 2],
        step_tokens: usize,
    ) -> Result<Self> {
        let step = StepSize {
            rows: step_tokens,
            logit_rows: step_tokens.min(footprint.logit_rows()),
        };
        let mut alike = HashMap::new();
        let count = |(stage, rank): (Rank, Rank)| {
            let heads = model.shard_signature(rank);
            let shares: Vec<_> = widths
                .iter()
                .map(|&width| rank.shard_outputs(width).len())
                .chain(heads)
                .collect();
            let count =
                || RankProfile::of(&model.stage(stage), source, footprint, rank, step).map(Rc::new);
            alike
                .entry((stage.index, shares))
                .or_insert_with(count)
                .clone()
                .map(|count| (stage, rank, count))
        };
        let parallel_states =
            Rank::all(stages).flat_map(|stage| Rank::all(ranks).map(move |rank| (stage, rank)));
        Ok(Self {
            step,
            ranks: parallel_states.map(count).collect::<Result<_>>()?,
        })
    }

    /// What the first rank's packed weights take.
    pub fn packed_bytes(&self) -> u64 {
        self.ranks[0].2.weights.iter().sum()
    }
}

impl RankProfile {
    pub fn of(
        model: &Architecture,
        source: &dyn Source,
        footprint: &dyn Footprint,
        rank: Rank,
        step: StepSize,
    ) -> Result<Self> {
        let mut counter = Counter {
            footprint,
            rank,
            count: Self::default(),
        };
        Network::load(&mut counter, source, model, step)?;
        Ok(counter.count)
    }
}

/// A device that holds nothing, and adds up what a real one would.
struct Counter<'a> {
    footprint: &'a dyn Footprint,
    rank: Rank,
    count: RankProfile,
}

impl Device for Counter<'_> {
    type Tensor = ();
    type Vector = ();
    type Linear = ();
    type Cache = ();

    fn rank(&self) -> Rank {
        self.rank
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<()> {
        let bytes = self.footprint.tensor(max_rows, max_columns);
        self.count.tensors += bytes;
        self.count.largest_tensor = self.count.largest_tensor.max(bytes);
        Ok(())
    }

    fn alloc_local_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<()> {
        self.count.tensors += self.footprint.tensor(max_rows, max_columns);
        Ok(())
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<()> {
        self.count.tensors += (spec.block_bytes * blocks) as u64;
        Ok(())
    }

    fn load_vector(&mut self, values: &Stored) -> Result<()> {
        self.count.vectors += self.footprint.vector(values.spec.outputs);
        Ok(())
    }

    fn load_linear(&mut self, projection: Projection) -> Result<()> {
        let sizes = projection
            .parts
            .iter()
            .map(|part| self.footprint.weight(&part.weight.spec));
        self.count.weights.push(sizes.fold(0, u64::saturating_add));
        for part in projection.parts {
            self.count.workspace = self.count.workspace.max(
                self.footprint
                    .workspace(&part.weight.spec, projection.max_rows),
            );
            self.count
                .widths
                .extend(projection.gather_output.then_some(part.weight.spec.outputs));
            part.bias
                .iter()
                .try_for_each(|bias| self.load_vector(bias))?;
        }
        Ok(())
    }
}
