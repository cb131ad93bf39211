use std::ops::Range;

use ops::{Backend, Batch, Device, Result, Source};

use crate::decoder::Decoder;
use crate::tower::Tower;
use crate::{Architecture, Patches, Stage};

/// The most rows that a step has, and that the head is given at once.
#[derive(Clone, Copy, Debug)]
pub struct StepSize {
    pub rows: usize,
    pub logit_rows: usize,
}

/// A model on a device, with all the scratch that it will need.
pub struct Network<D: Device> {
    decoder: Decoder<D>,
    tower: Option<Tower<D>>,
}

impl<D: Device> Network<D> {
    pub fn load(
        device: &mut D,
        source: &dyn Source,
        model: &Architecture,
        step: StepSize,
    ) -> Result<Self> {
        let decoder = Decoder::load(device, source, model, step)?;
        let tower = model
            .vision
            .as_ref()
            .map(|vision| Tower::load(device, source, vision, model.blocks.hidden));
        Ok(Self {
            decoder,
            tower: tower.transpose()?,
        })
    }
}

impl<B: Backend> Network<B> {
    /// Does one of an image's stages. They must all be done, in order, before another image is
    /// begun.
    pub fn encode_image(&mut self, backend: &mut B, patches: &Patches, stage: Stage) {
        self.tower
            .iter_mut()
            .for_each(|tower| tower.run(backend, patches, stage));
    }

    pub fn embed(&mut self, backend: &mut B, batch: &Batch) {
        self.decoder
            .embed(backend, batch, self.tower.as_ref().map(Tower::features));
    }

    /// Given `wanted` rows, in rising order, only those come out of the range's last layer.
    pub fn layers(
        &mut self,
        backend: &mut B,
        batch: &Batch,
        cache: &mut B::Cache,
        range: Range<usize>,
        wanted: Option<&[u32]>,
    ) {
        self.decoder.stack.run(backend, batch, cache, range, wanted);
    }

    /// The residual stream, which one part of a model hands to the next.
    pub fn hidden_states(&mut self) -> &mut B::Tensor {
        &mut self.decoder.stack.scratch.x
    }

    /// For a model that pools, in place of logits: appends the rows that came out of the layers.
    pub fn download_final_states(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        self.decoder.states(backend, values);
    }

    /// The logits of some of the rows that came out of the layers.
    pub fn compute_logits(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        self.decoder.head(backend, rows)
    }
}
