//! Memory profiling: loads the model onto a device that only counts bytes.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use models::{Architecture, Network, StepSize};
use ops::{CacheSpec, Device, Footprint, Mlp, Projection, Rank, Result, Source, Stored};

use crate::Shapes;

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
    /// The size of each packed projection, in runs that modules of experts share.
    weights: Vec<Rc<[u64]>>,
    /// Their sum.
    pub packed: u64,
    pub vectors: u64,
    pub tensors: u64,
    pub largest_tensor: u64,
    pub workspace: u64,
    /// The size of one slot for an adapter.
    pub lora_slot: u64,
}

impl MemoryProfile {
    /// `shapes` are the whole model's. Ranks whose shards are alike are profiled once, and so are
    /// layers whose experts are.
    pub fn new(
        model: &Architecture,
        source: &dyn Source,
        shapes: &Shapes,
        footprint: &dyn Footprint,
        [pp_size, tp_size]: [usize; 2],
        max_num_batched_tokens: usize,
    ) -> Result<Self> {
        let step = StepSize {
            rows: max_num_batched_tokens,
            logit_rows: max_num_batched_tokens.min(footprint.logit_rows()),
        };
        let mut profiles = HashMap::new();
        let mut experts = HashMap::new();
        let mut ranks = Vec::new();
        for pp_rank in Rank::all(pp_size) {
            for tp_rank in Rank::all(tp_size) {
                let mut shard_sizes = shapes.shard_sizes(tp_rank);
                shard_sizes.extend(model.shard_signature(tp_rank));
                let profile = match profiles.entry((pp_rank.index, shard_sizes)) {
                    Entry::Occupied(entry) => Rc::clone(entry.get()),
                    Entry::Vacant(entry) => {
                        let mut device = ProfilingDevice {
                            footprint,
                            shapes,
                            experts: &mut experts,
                            rank: tp_rank,
                            profile: RankProfile::default(),
                        };
                        let network =
                            Network::load(&mut device, source, &model.stage(pp_rank), step)?;
                        for spec in network.lora_specs(model.lora_slots.max_rank)? {
                            device.profile.lora_slot += footprint.weight(&spec);
                        }
                        Rc::clone(entry.insert(Rc::new(device.profile)))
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
        self.ranks[0].profile.packed
    }
}

impl RankProfile {
    /// The size of each packed projection, in the order in which they load.
    pub fn weights(&self) -> impl Iterator<Item = u64> {
        self.weights.iter().flat_map(|run| run.iter().copied())
    }

    fn add(&mut self, other: &Self) {
        self.weights.extend_from_slice(&other.weights);
        self.packed = self.packed.saturating_add(other.packed);
        self.vectors += other.vectors;
        self.tensors += other.tensors;
        self.largest_tensor = self.largest_tensor.max(other.largest_tensor);
        self.workspace = self.workspace.max(other.workspace);
    }
}

/// A device that allocates nothing, and adds up what a real one would.
struct ProfilingDevice<'a> {
    footprint: &'a dyn Footprint,
    shapes: &'a Shapes,
    /// What modules of experts have taken, by their signature and their most rows.
    experts: &'a mut HashMap<(Vec<usize>, usize), RankProfile>,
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
        let bytes = sizes.fold(0, u64::saturating_add);
        self.profile.weights.push(Rc::new([bytes]));
        self.profile.packed = self.profile.packed.saturating_add(bytes);
        for part in projection.parts {
            let spec = &part.weight.spec;
            let workspace = self.footprint.workspace(spec, projection.max_rows);
            self.profile.workspace = self.profile.workspace.max(workspace);
            if let Some(bias) = &part.bias {
                self.load_vector(bias)?;
            }
        }
        Ok(())
    }

    fn load_experts(
        &mut self,
        module: &str,
        max_rows: usize,
        load: impl FnOnce(&mut Self) -> Result<Vec<Mlp<Self>>>,
    ) -> Result<Vec<Mlp<Self>>> {
        let Some(signature) = self.shapes.expert_signature(module, self.rank) else {
            return load(self);
        };
        let key = (signature, max_rows);
        if !self.experts.contains_key(&key) {
            let so_far = std::mem::take(&mut self.profile);
            load(self)?;
            let mut experts = std::mem::replace(&mut self.profile, so_far);
            experts.weights = vec![experts.weights().collect()];
            self.experts.insert(key.clone(), experts);
        }
        self.profile.add(&self.experts[&key]);
        Ok(Vec::new())
    }
}
