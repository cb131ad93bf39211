use ops::{Device, Footprint, Projection, Rank, Result, Stored};

/// A device that holds nothing, and adds up what a real one would.
pub struct Counter<'a> {
    footprint: &'a dyn Footprint,
    rank: Rank,
    rows: usize,
    /// The size of each packed weight, in order.
    pub weights: Vec<u64>,
    pub vectors: u64,
    pub tensors: u64,
    pub largest_tensor: u64,
    pub workspace: u64,
}

impl<'a> Counter<'a> {
    pub fn new(footprint: &'a dyn Footprint, rank: Rank, rows: usize) -> Self {
        Self { footprint, rank, rows, weights: Vec::new(), vectors: 0, tensors: 0, largest_tensor: 0, workspace: 0 }
    }
}

impl Device for Counter<'_> {
    type Tensor = ();
    type Vector = ();
    type Linear = ();

    fn rank(&self) -> Rank {
        self.rank
    }

    fn tensor(&mut self, max_rows: usize, max_columns: usize) -> Result<()> {
        let bytes = self.footprint.tensor(max_rows, max_columns);
        self.tensors += bytes;
        self.largest_tensor = self.largest_tensor.max(bytes);
        Ok(())
    }

    fn vector(&mut self, values: &Stored) -> Result<()> {
        self.vectors += values.spec.bytes();
        Ok(())
    }

    fn linear(&mut self, projection: Projection) -> Result<()> {
        for part in projection.parts {
            self.weights.push(self.footprint.weight(&part.weight.spec));
            self.workspace = self.workspace.max(self.footprint.workspace(&part.weight.spec, self.rows));
            part.bias.iter().try_for_each(|bias| self.vector(bias))?;
        }
        Ok(())
    }
}
