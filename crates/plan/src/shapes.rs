//! What repeats in a model, so that a memory profile measures it once.

use std::collections::{BTreeSet, HashMap};

use ops::{CacheSpec, Device, Mlp, Projection, Rank, Result, Role, Stored, WeightSpec};

/// Found by loading the whole model on one rank.
#[derive(Default)]
pub struct Shapes {
    /// The output sizes of the weights that are sharded evenly between ranks.
    widths: BTreeSet<usize>,
    /// For each module of experts, its index in `expert_layouts`.
    layout_of: HashMap<String, usize>,
    expert_layouts: Vec<ExpertLayout>,
}

/// All that the memory of a module's experts depends on, under any flags.
#[derive(PartialEq)]
struct ExpertLayout {
    /// The output sizes among `parts`.
    widths: BTreeSet<usize>,
    parts: Vec<PartLayout>,
    roles: Vec<Role>,
}

#[derive(PartialEq)]
struct PartLayout {
    /// Within its projection.
    index: usize,
    spec: WeightSpec,
    format: &'static str,
    has_bias: bool,
}

impl Shapes {
    /// Equal for ranks whose shards of the evenly sharded weights are as large.
    pub(crate) fn shard_sizes(&self, rank: Rank) -> Vec<usize> {
        let sizes = self.widths.iter();
        sizes
            .map(|&width| rank.shard_outputs(width).len())
            .collect()
    }

    /// Equal for modules, and for ranks, whose shards of the experts take the same memory.
    pub(crate) fn expert_signature(&self, module: &str, rank: Rank) -> Option<Vec<usize>> {
        let layout = *self.layout_of.get(module)?;
        let widths = &self.expert_layouts[layout].widths;
        let sizes = widths.iter().map(|&width| rank.shard_outputs(width).len());
        Some([layout].into_iter().chain(sizes).collect())
    }
}

/// A device that only notes the [`Shapes`] of what it is given.
pub(crate) struct ShapeFinder<'a> {
    pub shapes: Shapes,
    /// The roles of the matrices that the source has given since the last call.
    take_roles: &'a dyn Fn() -> Vec<Role>,
    /// The parts that have been loaded of the current module of experts.
    expert_parts: Option<Vec<PartLayout>>,
}

impl<'a> ShapeFinder<'a> {
    pub fn new(take_roles: &'a dyn Fn() -> Vec<Role>) -> Self {
        Self {
            shapes: Shapes::default(),
            take_roles,
            expert_parts: None,
        }
    }
}

impl Device for ShapeFinder<'_> {
    type Tensor = ();
    type Vector = ();
    type Linear = ();
    type Cache = ();

    fn rank(&self) -> Rank {
        Rank::ONLY
    }

    fn alloc_tensor(&mut self, _max_rows: usize, _max_columns: usize) -> Result<()> {
        Ok(())
    }

    fn alloc_cache(&mut self, _spec: &CacheSpec, _blocks: usize) -> Result<()> {
        Ok(())
    }

    fn load_vector(&mut self, _values: &Stored) -> Result<()> {
        Ok(())
    }

    fn load_linear(&mut self, projection: Projection) -> Result<()> {
        for (index, part) in projection.parts.iter().enumerate() {
            let Stored { spec, format, .. } = part.weight;
            if projection.gather_output {
                self.shapes.widths.insert(spec.outputs);
            }
            if let Some(parts) = &mut self.expert_parts {
                parts.push(PartLayout {
                    index,
                    spec,
                    format,
                    has_bias: part.bias.is_some(),
                });
            }
        }
        Ok(())
    }

    fn load_experts(
        &mut self,
        module: &str,
        _max_rows: usize,
        load: impl FnOnce(&mut Self) -> Result<Vec<Mlp<Self>>>,
    ) -> Result<Vec<Mlp<Self>>> {
        (self.take_roles)();
        self.expert_parts = Some(Vec::new());
        let experts = load(self)?;
        let parts = self.expert_parts.take().unwrap_or_default();
        let layout = ExpertLayout {
            widths: parts.iter().map(|part| part.spec.outputs).collect(),
            parts,
            roles: (self.take_roles)(),
        };
        let layouts = &mut self.shapes.expert_layouts;
        let known = layouts.iter().position(|known| *known == layout);
        let index = known.unwrap_or_else(|| {
            layouts.push(layout);
            layouts.len() - 1
        });
        self.shapes.layout_of.insert(module.into(), index);
        Ok(experts)
    }
}
