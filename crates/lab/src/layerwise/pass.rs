//! The three parts of a forward pass, each over all sequences.

use std::sync::{Arc, Mutex, PoisonError};

use cpu::{Cpu, ForwardHook};
use models::Network;
use ops::{Backend, Choice, Device, Logprobs, Result, SamplingMetadata, Source, error};

use super::steps::Steps;
use super::{Layerwise, STEP};

/// Some sequences, between two layers.
#[derive(Clone)]
pub struct HiddenStates {
    /// For each step, what one pipeline stage would send to the next.
    intermediate_tensors: Vec<Vec<f32>>,
    steps: Arc<Steps>,
    /// Kept while later layers share it. A clone writes to the same cache.
    cache: Option<Arc<Mutex<<Cpu as Device>::Cache>>>,
}

impl HiddenStates {
    /// After the last layer: a row for each token of each sequence.
    pub fn into_hidden_states(self) -> Vec<f32> {
        let len = self.intermediate_tensors.iter().map(Vec::len).sum();
        let mut hidden_states = Vec::with_capacity(len);
        for step in self.intermediate_tensors {
            hidden_states.extend(step);
        }
        hidden_states
    }
}

pub struct LmHead {
    backend: Cpu,
    network: Network<Cpu>,
}

/// The scores at one position.
pub struct TokenScore {
    /// Of the token that really came next.
    pub logprob: f32,
    pub top_token: u32,
    /// A logit minus this is its logprob.
    pub logsumexp: f32,
}

impl Layerwise {
    /// Each sequence must fit the context.
    pub fn embed(&self, sequences: &[&[u32]]) -> Result<HiddenStates> {
        let part = self.architecture().part(true, 0..0, false);
        let (mut backend, mut network) = self.with_source(|source| self.load(&part, source))?;
        let steps = Steps::new(sequences, &self.architecture().rope_scaling());
        let mut intermediate_tensors = Vec::new();
        for batch in steps.batches() {
            let mut values = Vec::new();
            network.embed(&mut backend, batch);
            network.download_intermediate_tensors(&mut backend, &mut values);
            values.shrink_to_fit();
            intermediate_tensors.push(values);
        }
        Ok(HiddenStates {
            intermediate_tensors,
            steps: Arc::new(steps),
            cache: None,
        })
    }

    /// Takes the states through one layer, whose weights are in `source`.
    pub fn layer(
        &self,
        index: usize,
        source: &dyn Source,
        states: &mut HiddenStates,
        watcher: Option<ForwardHook>,
    ) -> Result<()> {
        let part = self.architecture().part(false, index..index + 1, false);
        let (mut backend, mut network) = self.load(&part, source)?;
        backend.watch(watcher);

        let sharing_layers = self.architecture().cache_sharing_layers(index..index + 1);
        let spec = part.part_cache(self.options.kv_cache_dtype);
        let (batches, num_blocks) = states
            .steps
            .with_blocks(&spec.groups, sharing_layers.len() > 1);
        let shared_cache = match states.cache.take() {
            Some(cache) => cache,
            None => Arc::new(Mutex::new(backend.alloc_cache(&spec, num_blocks)?)),
        };
        let mut cache = shared_cache.lock().unwrap_or_else(PoisonError::into_inner);
        for (batch, values) in batches.iter().zip(&mut states.intermediate_tensors) {
            network.upload_intermediate_tensors(&mut backend, values);
            network.layers(&mut backend, batch, &mut cache, &[]);
            values.clear();
            network.download_intermediate_tensors(&mut backend, values);
        }
        states.cache = (index + 1 < sharing_layers.end).then(|| shared_cache.clone());
        Ok(())
    }

    pub fn head(&self) -> Result<LmHead> {
        let num_layers = self.architecture().num_layers();
        let (backend, network) = self.with_source(|source| {
            self.load(
                &self
                    .architecture()
                    .part(false, num_layers..num_layers, true),
                source,
            )
        })?;
        Ok(LmHead { backend, network })
    }
}

impl LmHead {
    /// The maximum number of rows in a call.
    pub const MAX_ROWS: usize = STEP.logit_rows;

    /// Scores rows of the last layer's states against the tokens that follow them, and leaves their
    /// logits in `logits`.
    pub fn score(
        &mut self,
        states: &[f32],
        targets: &[u32],
        logits: &mut Vec<f32>,
    ) -> Result<Vec<TokenScore>> {
        let Self { backend, network } = self;
        network.upload_intermediate_tensors(backend, states);
        let tensor = network.compute_logits(backend, 0..targets.len());
        logits.clear();
        backend.download(tensor, logits);
        let metadata: Vec<_> = targets
            .iter()
            .map(|&token| SamplingMetadata {
                choice: Choice::Given(token),
                logprobs: Some(1),
            })
            .collect();
        backend.sample(tensor, &metadata);
        backend.submit()?;
        let rows = backend
            .collect()?
            .into_iter()
            .zip(logits.chunks(logits.len() / targets.len()));
        let scores = rows.map(|(output, logits)| {
            let Logprobs { chosen, top } = output?.logprobs?;
            let top = top.first()?;
            Some(TokenScore {
                logprob: chosen.logprob,
                top_token: top.token,
                logsumexp: logits[top.token as usize] - top.logprob,
            })
        });
        scores.collect::<Option<_>>().ok_or_else(|| {
            error!(
                "not-finite",
                "the model's logits are not numbers; `tokenmill check --deep` finds damaged \
                 weights"
            )
        })
    }
}
