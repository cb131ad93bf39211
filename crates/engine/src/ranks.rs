//! Runs a step on the model.

use models::Decoder;
use ops::{Backend, Batch, Pick, Picked};

pub trait Execute: Send {
    /// Runs the batch, and applies one pick to the logits of each of `rows`.
    fn execute(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Vec<Option<Picked>>;
}

/// One device and its share of the model.
pub struct Shard<B: Backend> {
    pub backend: B,
    pub decoder: Decoder<B>,
    pub layers: usize,
    pub logit_rows: usize,
}

impl<B: Backend> Shard<B> {
    /// Samples only if it is given picks.
    fn run(&mut self, batch: &Batch, rows: &[u32], picks: &[Pick]) -> Vec<Option<Picked>> {
        let Self { backend, decoder, .. } = self;
        decoder.embed(backend, batch);
        decoder.layers(backend, batch, 0..self.layers);
        let (mut picked, mut picks) = (Vec::with_capacity(picks.len()), picks.chunks(self.logit_rows));
        for rows in rows.chunks(self.logit_rows) {
            let logits = decoder.head(backend, rows);
            if let Some(picks) = picks.next() {
                picked.extend(backend.sample(logits, picks));
            }
        }
        picked
    }
}

impl<B: Backend + Send> Execute for Shard<B> {
    fn execute(&mut self, batch: Batch, rows: Vec<u32>, picks: &[Pick]) -> Vec<Option<Picked>> {
        self.run(&batch, &rows, picks)
    }
}
