//! The model runner: one device, and its pipeline stage and tensor-parallel shard of the model.

use std::sync::Arc;
use std::time::Duration;

use cluster::Channel;
use models::{DraftPass, EncoderStage, Network, Patches};
use ops::{Backend, Batch, Float, Result, SamplingMetadata};

use crate::lora::LoraSlot;
use crate::messages::{OwnedSamplingMetadata, Work, decode, encode};
use crate::parallel_state::ParallelState;

/// After this long with no new step, a worker waits for its last one, to learn whether it failed.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

pub struct ModelRunner<B: Backend> {
    pub backend: B,
    pub network: Network<B>,
    pub kv_cache: B::Cache,
    pub lora_slots: Vec<Box<dyn LoraSlot<B>>>,
    pub parallel: ParallelState,
    /// The rows whose logits are computed at a time.
    pub max_logit_rows: usize,
    /// The CPUs that its thread is pinned to. Empty for no pinning.
    pub cpus: Vec<usize>,
    /// The image that is being encoded.
    pub image: Option<Arc<Patches>>,
    /// The last step's output, in a pooling model.
    pub hidden_states: Vec<f32>,
    /// Writes the packed weights to the weight cache.
    pub cache_writer: Option<weight_cache::Writer>,
}

impl<B: Backend> ModelRunner<B> {
    /// Submits the work to the back end. Only the output rank's `sampling` is used.
    pub fn execute_model(&mut self, work: &Work, sampling: &[SamplingMetadata]) -> Result<()> {
        let (batch, rows) = match work {
            Work::Generate { batch, rows } | Work::Pool { batch, rows } => (batch, rows),
            Work::Draft(pass) => return self.draft(pass, sampling),
            Work::EncodeImage { patches, stage } => {
                return self.encode_image(patches.as_ref(), *stage);
            }
            &Work::LoadLora { slot, is_first } => return self.receive_lora_layer(slot, is_first),
            Work::ReadBlocks(blocks) => return self.send_blocks(blocks),
            Work::WriteBlocks(blocks) => return self.receive_blocks(blocks),
        };
        self.forward(batch, rows)?;
        if !self.parallel.is_last_stage() {
            return self.send_intermediate_tensors();
        }
        if let Work::Pool { .. } = work {
            self.hidden_states.clear();
            self.network
                .download_final_states(&mut self.backend, &mut self.hidden_states);
        } else {
            self.sample(rows.len(), sampling);
        }
        self.backend.submit()
    }

    fn draft(&mut self, pass: &DraftPass, sampling: &[SamplingMetadata]) -> Result<()> {
        if let Some(logits) = self
            .network
            .draft(&mut self.backend, pass, &mut self.kv_cache)
        {
            self.backend.sample(logits, sampling);
        }
        self.backend.submit()
    }

    fn encode_image(
        &mut self,
        new_image: Option<&Arc<Patches>>,
        stage: EncoderStage,
    ) -> Result<()> {
        if let Some(patches) = new_image {
            self.image = Some(patches.clone());
        }
        if let Some(patches) = &self.image {
            self.network.encode_image(&mut self.backend, patches, stage);
        }
        self.backend.submit()
    }

    fn send_blocks(&mut self, blocks: &[u32]) -> Result<()> {
        let bytes = self.backend.read_blocks(&self.kv_cache, blocks)?;
        self.parallel.transport.send(0, Channel::Blocks, bytes);
        Ok(())
    }

    fn receive_blocks(&mut self, blocks: &[u32]) -> Result<()> {
        let transport = &self.parallel.transport;
        let bytes = transport.receive(0, Channel::Blocks)?;
        self.backend
            .write_blocks(&mut self.kv_cache, blocks, &bytes)?;
        transport.send(0, Channel::Blocks, Vec::new());
        Ok(())
    }

    fn forward(&mut self, batch: &Batch, rows: &[u32]) -> Result<()> {
        if self.parallel.is_first_stage() {
            self.network.embed(&mut self.backend, batch);
        } else {
            self.receive_intermediate_tensors()?;
        }
        self.network
            .layers(&mut self.backend, batch, &mut self.kv_cache, rows);
        Ok(())
    }

    fn receive_intermediate_tensors(&mut self) -> Result<()> {
        let previous_rank = self.parallel.rank() - self.parallel.tp_size;
        let transport = &self.parallel.transport;
        let bytes = transport.receive(previous_rank, Channel::IntermediateTensors)?;
        let tensors = Float::F32.decode_all(&bytes);
        self.network
            .upload_intermediate_tensors(&mut self.backend, &tensors);
        Ok(())
    }

    fn send_intermediate_tensors(&mut self) -> Result<()> {
        let mut tensors = Vec::new();
        self.network
            .download_intermediate_tensors(&mut self.backend, &mut tensors);
        self.backend.submit()?;
        let next_rank = self.parallel.rank() + self.parallel.tp_size;
        let bytes = Float::F32.encode_all(&tensors);
        self.parallel
            .transport
            .send(next_rank, Channel::IntermediateTensors, bytes);
        Ok(())
    }

    fn sample(&mut self, num_rows: usize, sampling: &[SamplingMetadata]) {
        let mut chunks = sampling.chunks(self.max_logit_rows);
        for start in (0..num_rows).step_by(self.max_logit_rows) {
            let end = num_rows.min(start + self.max_logit_rows);
            let logits = self.network.compute_logits(&mut self.backend, start..end);
            self.backend
                .sample(logits, chunks.next().unwrap_or_default());
        }
    }

    /// Executes what the driver sends, until a rank fails or the driver shuts down.
    pub fn run_worker_loop(&mut self) -> Result<()> {
        cpu::pin_thread(&self.cpus);
        let transport = self.parallel.transport.clone();
        let is_output_rank = self.parallel.rank() == self.parallel.output_rank();
        let mut in_flight = 0;
        loop {
            let timeout = if in_flight == 0 {
                Duration::MAX
            } else {
                IDLE_TIMEOUT
            };
            let message = transport.receive_timeout(0, Channel::Work, timeout)?;
            if let Some(message) = &message {
                let work = decode(message)?;
                // These are not steps, and leave nothing in flight.
                if let Work::LoadLora { .. } | Work::ReadBlocks(_) | Work::WriteBlocks(_) = work {
                    self.execute_model(&work, &[])?;
                    continue;
                }
                let owned: Vec<OwnedSamplingMetadata> = if is_output_rank {
                    decode(&transport.receive(0, Channel::Sampling)?)?
                } else {
                    Vec::new()
                };
                let sampling: Vec<_> = owned.iter().map(OwnedSamplingMetadata::borrowed).collect();
                self.execute_model(&work, &sampling)?;
                in_flight += 1;
            }
            let max_in_flight = if message.is_none() || is_output_rank {
                0
            } else {
                B::STEPS_IN_FLIGHT - 1
            };
            while in_flight > max_in_flight {
                let outputs = self.backend.collect()?;
                in_flight -= 1;
                if is_output_rank {
                    transport.send(0, Channel::Sampling, encode(&outputs));
                }
            }
        }
    }
}
