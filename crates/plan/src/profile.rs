//! Memory profiling: loads the model onto a device that only counts bytes.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use models::{Architecture, Network, StepSize};
use ops::{CacheSpec, Device, Footprint, Projection, Rank, Result, Source, Stored};

/// The memory that the loaded model takes on each rank. Profiling is the slow part of planning, and
/// most flags do not change its result.
pub struct MemoryProfile {
    pub(crate) step: StepSize,
    /// Stage after stage.
    pub(crate) ranks: Vec<ProfiledRank>,
}

pub(crate) struct ProfiledRank {
    pub pp_rank: Rank,
    pub tp_rank: Rank,
    pub profile: Rc<RankProfile>,
}

/// All sizes are in bytes.
#[derive(Default)]
pub struct RankProfile {
    /// The size of each packed projection, in order.
    pub weights: Vec<u64>,
    pub vectors: u64,
    pub tensors: u64,
    pub largest_tensor: u64,
    pub workspace: u64,
    /// The output sizes of the weights that are sharded evenly between ranks.
    pub widths: BTreeSet<usize>,
}

impl MemoryProfile {
    /// `widths` are the whole model's [`RankProfile::widths`]. Ranks with equal shards of them and
    /// of the attention heads are profiled once.
    pub fn new(
        model: &Architecture,
        source: &dyn Source,
        widths: &BTreeSet<usize>,
        footprint: &dyn Footprint,
        [pp_size, tp_size]: [usize; 2],
        max_num_batched_tokens: usize,
    ) -> Result<Self> {
        let step = StepSize {
            rows: max_num_batched_tokens,
            logit_rows: max_num_batched_tokens.min(footprint.logit_rows()),
        };
        let mut profiles = HashMap::new();
        let mut ranks = Vec::new();
        for pp_rank in Rank::all(pp_size) {
            for tp_rank in Rank::all(tp_size) {
                let shard_sizes: Vec<_> = widths
                    .iter()
                    .map(|&width| tp_rank.shard_outputs(width).len())
                    .chain(model.shard_signature(tp_rank))
                    .collect();
                let profile = match profiles.entry((pp_rank.index, shard_sizes)) {
                    Entry::Occupied(entry) => Rc::clone(entry.get()),
                    Entry::Vacant(entry) => {
                        let stage = model.stage(pp_rank);
                        let profile =
                            RankProfile::measure(&stage, source, footprint, tp_rank, step)?;
                        Rc::clone(entry.insert(Rc::new(profile)))
                    }
                };
                ranks.push(ProfiledRank {
                    pp_rank,
                    tp_rank,
                    profile,
                });
            }
        }
        Ok(Self { step, ranks })
    }

    /// What the first rank's packed weights take.
    pub fn packed_bytes(&self) -> u64 {
        self.ranks[0].profile.weights.iter().sum()
    }
}

impl RankProfile {
    pub fn measure(
        model: &Architecture,
        source: &dyn Source,
        footprint: &dyn Footprint,
        rank: Rank,
        step: StepSize,
    ) -> Result<Self> {
        let mut device = ProfilingDevice {
            footprint,
            rank,
            profile: Self::default(),
        };
        Network::load(&mut device, source, model, step)?;
        Ok(device.profile)
    }
}

/// A device that allocates nothing, and adds up what a real one would.
struct ProfilingDevice<'a> {
    footprint: &'a dyn Footprint,
    rank: Rank,
    profile: RankProfile,
}

impl Device for ProfilingDevice<'_> {
    type Tensor = ();
    type Vector = ();
    type Linear = ();
    type Cache = ();

    fn rank(&self) -> Rank {
        self.rank
    }

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<()> {
        let bytes = self.footprint.tensor(max_rows, max_columns);
        self.profile.tensors += bytes;
        self.profile.largest_tensor = self.profile.largest_tensor.max(bytes);
        Ok(())
    }

    fn alloc_local_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<()> {
        self.profile.tensors += self.footprint.tensor(max_rows, max_columns);
        Ok(())
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<()> {
        self.profile.tensors += (spec.block_bytes * blocks) as u64;
        Ok(())
    }

    fn load_vector(&mut self, values: &Stored) -> Result<()> {
        self.profile.vectors += self.footprint.vector(values.spec.outputs);
        Ok(())
    }

    fn load_linear(&mut self, projection: Projection) -> Result<()> {
        let sizes = projection
            .parts
            .iter()
            .map(|part| self.footprint.weight(&part.weight.spec));
        self.profile
            .weights
            .push(sizes.fold(0, u64::saturating_add));
        for part in projection.parts {
            let spec = &part.weight.spec;
            let workspace = self.footprint.workspace(spec, projection.max_rows);
            self.profile.workspace = self.profile.workspace.max(workspace);
            if projection.gather_output {
                self.profile.widths.insert(spec.outputs);
            }
            if let Some(bias) = &part.bias {
                self.load_vector(bias)?;
            }
        }
        Ok(())
    }
}
