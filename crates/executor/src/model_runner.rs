//! One device and its share of the model: some of the layers, and some of each one's outputs.

use std::sync::Arc;
use std::time::Duration;

use cluster::Channel;
use models::{Network, Patches};
use ops::{Backend, Result, SamplingMetadata};

use crate::parallel_state::ParallelState;
use crate::wire::{OwnedSamplingMetadata, Work, decode, encode};

/// After this long with no new step, a follower waits for its last, to learn whether that failed.
const LULL: Duration = Duration::from_millis(100);

pub struct ModelRunner<B: Backend> {
    pub backend: B,
    pub network: Network<B>,
    pub cache: B::Cache,
    pub parallel: ParallelState,
    pub logit_rows: usize,
    /// The CPUs that it keeps to, or none for any.
    pub cpus: Vec<usize>,
    pub image: Option<Arc<Patches>>,
    /// Those that the last step gave, if the model pools.
    pub states: Vec<f32>,
}

impl<B: Backend> ModelRunner<B> {
    /// Samples only if it is given picks.
    pub fn submit(&mut self, work: &Work, picks: &[SamplingMetadata]) -> Result<()> {
        let Self {
            backend,
            network,
            cache,
            parallel,
            image,
            ..
        } = self;
        let (batch, rows) = match work {
            Work::Step(batch, rows) | Work::Pool(batch, rows) => (batch, rows),
            Work::EncodeImage(patches, stage) => {
                *image = patches.clone().or(image.take());
                image
                    .iter()
                    .for_each(|patches| network.encode_image(backend, patches, *stage));
                return backend.submit();
            }
        };
        if parallel.stage().index == 0 {
            network.embed(backend, batch);
        } else {
            let stream = ops::Float::F32.decode_all(
                &parallel
                    .transport
                    .receive(parallel.index() - parallel.tp_size, Channel::Stream)?,
            );
            network.upload_intermediate_tensors(backend, &stream);
        }
        let is_last = parallel.index() >= parallel.sampler();
        network.layers(backend, batch, cache, rows);
        if !is_last {
            let mut stream = Vec::new();
            network.download_intermediate_tensors(backend, &mut stream);
            return backend.submit().map(|()| {
                parallel.transport.send(
                    parallel.index() + parallel.tp_size,
                    Channel::Stream,
                    ops::Float::F32.encode_all(&stream),
                )
            });
        }
        if let Work::Pool(..) = work {
            self.states.clear();
            network.download_final_states(backend, &mut self.states);
            return backend.submit();
        }
        let mut picks = picks.chunks(self.logit_rows);
        for first in (0..rows.len()).step_by(self.logit_rows) {
            let logits =
                network.compute_logits(backend, first..rows.len().min(first + self.logit_rows));
            backend.sample(logits, picks.next().unwrap_or_default());
        }
        backend.submit()
    }

    /// Does what the first rank says, until one of them fails or the first ends.
    pub fn follow(&mut self) -> Result<()> {
        cpu::pin_thread(&self.cpus);
        let transport = self.parallel.transport.clone();
        let samples = self.parallel.index() == self.parallel.sampler();
        let mut in_flight = 0;
        loop {
            let message = transport.receive_within(
                0,
                Channel::Work,
                if in_flight == 0 { Duration::MAX } else { LULL },
            )?;
            if let Some(message) = &message {
                let picks: Vec<OwnedSamplingMetadata> = if samples {
                    decode(&transport.receive(0, Channel::Picks)?)?
                } else {
                    Vec::new()
                };
                self.submit(
                    &decode(message)?,
                    &Vec::from_iter(picks.iter().map(OwnedSamplingMetadata::borrowed)),
                )?;
                in_flight += 1;
            }
            while in_flight
                > if message.is_none() || samples {
                    0
                } else {
                    B::STEPS_IN_FLIGHT - 1
                }
            {
                let picked = self.backend.collect()?;
                in_flight -= 1;
                if samples {
                    transport.send(0, Channel::Picks, encode(&picked));
                }
            }
        }
    }
}
