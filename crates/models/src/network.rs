//! The forward pass, as a model runner calls it: `embed`, `layers` and `compute_logits`.

use std::ops::Range;

use ops::{Backend, Batch, Device, Result, Source, WeightSpec};

use crate::decoder::Decoder;
use crate::graph::{FindLora, LoadLinear, LoraModule};
use crate::tower::VisionTower;
use crate::{Architecture, DraftPass, EncoderStage, Patches};

/// The most rows that a step has, and that the LM head is given at once.
#[derive(Clone, Copy, Debug)]
pub struct StepSize {
    pub rows: usize,
    pub logit_rows: usize,
}

/// A model, or one pipeline stage of it, on a device. A step allocates no tensor.
pub struct Network<D: Device> {
    decoder: Decoder<D>,
    tower: Option<VisionTower<D>>,
}

impl<D: Device> Network<D> {
    pub fn load(
        device: &mut D,
        source: &dyn Source,
        model: &Architecture,
        step: StepSize,
    ) -> Result<Self> {
        let decoder = Decoder::load(device, source, model, step)?;
        let mut tower = None;
        if let Some(vision) = &model.vision {
            tower = Some(VisionTower::load(device, source, vision)?);
        }
        Ok(Self { decoder, tower })
    }
}

/// Adapters that arrive while it runs.
impl<D: Device> Network<D> {
    /// The modules that can take an adapter, if it has adapters or slots. Some may repeat.
    pub fn lora_modules(&self) -> impl Iterator<Item = &LoraModule> {
        self.decoder.program.lora_modules()
    }

    /// The weights of the largest adapter of this rank, which a slot must have room for.
    pub fn lora_specs(&self, rank: usize) -> Result<Vec<WeightSpec>> {
        self.decoder.program.lora_specs(rank)
    }

    /// Drops a slot's weights, so that its memory can be used again.
    pub fn clear_lora_slot(&mut self, slot: usize) {
        self.decoder.program.clear_lora_slot(slot);
    }

    /// Adds the modules that `find` has to a slot, whose memory `load` loads into.
    pub fn fill_lora_slot(
        &mut self,
        slot: usize,
        find: &FindLora,
        load: &mut LoadLinear<D>,
    ) -> Result<()> {
        self.decoder.program.fill_lora_slot(slot, find, load)
    }
}

impl<B: Backend> Network<B> {
    /// Runs one of an image's stages. They must all run, in order, before another image is begun.
    pub fn encode_image(&mut self, backend: &mut B, patches: &Patches, stage: EncoderStage) {
        if let Some(tower) = &mut self.tower {
            tower.run(backend, patches, stage);
        }
    }

    pub fn embed(&mut self, backend: &mut B, batch: &Batch) {
        let mm_embeddings = self.tower.as_ref().map(VisionTower::encoder_cache);
        self.decoder.embed(backend, batch, mm_embeddings);
    }

    /// In the last stage only the `wanted` rows come out, which are in rising order. Other stages
    /// keep every row.
    pub fn layers(&mut self, backend: &mut B, batch: &Batch, cache: &mut B::Cache, wanted: &[u32]) {
        self.decoder.layers(backend, batch, cache, wanted);
    }

    /// Takes what the stage before gave, in place of [`Self::embed`].
    pub fn upload_intermediate_tensors(&mut self, backend: &mut B, values: &[f32]) {
        self.decoder.upload_inputs(backend, values);
    }

    /// Appends what the next stage needs: the hidden states, and then any other live value.
    pub fn download_intermediate_tensors(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        self.decoder.download_outputs(backend, values);
    }

    /// For a pooling model: appends the rows that came out of the layers, after the final norm.
    pub fn download_final_states(&mut self, backend: &mut B, values: &mut Vec<f32>) {
        self.decoder.download_final_states(backend, values);
    }

    /// Runs the draft head, and gives its logits if the pass asks for any.
    pub fn draft(
        &mut self,
        backend: &mut B,
        pass: &DraftPass,
        cache: &mut B::Cache,
    ) -> Option<&mut B::Tensor> {
        self.decoder.draft(backend, pass, cache)
    }

    /// The logits of some of the rows that came out of the layers.
    pub fn compute_logits(&mut self, backend: &mut B, rows: Range<usize>) -> &mut B::Tensor {
        self.decoder
            .head(backend, &Vec::from_iter(rows.map(|row| row as u32)))
    }
}
