//! What a model asks of a device while it loads.

use crate::{CacheSpec, Mlp, Projection, Rank, Result, Stored};

/// The memory half of a back end. A model takes all that it will ever need while it loads, so
/// loading it onto a device that only counts gives an exact plan.
pub trait Device: Sized {
    /// Activations: up to a fixed number of rows, a token each. Each operation sets the shape
    /// of its output.
    type Tensor: Send;
    /// A bias, a norm's weight, or another small parameter.
    type Vector: Send;
    /// A loaded [`Projection`].
    type Linear: Send;
    /// KvSource, values and recurrent states, in blocks.
    type Cache: Send;

    fn rank(&self) -> Rank;

    fn alloc_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Self::Tensor>;

    /// A tensor that rows are only copied to and from, so that ranks never all-gather it.
    fn alloc_local_tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<Self::Tensor> {
        self.alloc_tensor(max_rows, max_columns)
    }

    fn alloc_cache(&mut self, spec: &CacheSpec, blocks: usize) -> Result<Self::Cache>;

    fn load_vector(&mut self, values: &Stored) -> Result<Self::Vector>;

    fn load_linear(&mut self, projection: Projection) -> Result<Self::Linear>;

    /// Runs `load`, which loads the experts in a module and nothing else. A device that only counts
    /// may instead repeat its count of experts that are stored alike.
    fn load_experts(
        &mut self,
        _module: &str,
        _max_rows: usize,
        load: impl FnOnce(&mut Self) -> Result<Vec<Mlp<Self>>>,
    ) -> Result<Vec<Mlp<Self>>> {
        load(self)
    }
}
