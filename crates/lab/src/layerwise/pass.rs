//! The three parts of a forward pass, each over all sequences.

use std::sync::Arc;

use cpu::{Cpu, Watcher};
use models::Network;
use ops::{
    BLOCK_TOKENS, Backend, Batch, Choice, Device, Logprobs, Rank, Result, SamplingMetadata, Slice,
    Source, error,
};

use super::{Layerwise, STEP};

/// The residual stream of some sequences, between two layers.
#[derive(Clone)]
pub struct States {
    /// A row for each token of each sequence.
    pub values: Vec<f32>,
    steps: Arc<[Batch]>,
    blocks: usize,
}

pub struct Head {
    backend: Cpu,
    network: Network<Cpu>,
    hidden: usize,
}

/// What a head says of one position.
pub struct Scored {
    /// Of the token that really came next.
    pub logprob: f32,
    pub likeliest: u32,
    /// What to take from a logit to get its logprob.
    pub log_mass: f32,
}

impl Layerwise {
    /// Short sequences share a step, and a long one has steps of its own. Each run of steps reuses
    /// the same blocks.
    fn steps(&self, sequences: &[&[u32]]) -> (Vec<Batch>, usize) {
        let rule = self.architecture().length_rule();
        let mut steps = Vec::<Batch>::new();
        let mut used = 0;
        let mut most = 1;
        for tokens in sequences {
            let blocks = tokens.len().div_ceil(BLOCK_TOKENS);
            let joins = steps
                .last()
                .is_some_and(|step| step.tokens.len() + tokens.len() <= STEP.rows);
            let first = if joins { used } else { 0 };
            let table = Arc::new(vec![(first as u32..(first + blocks) as u32).collect()]);
            used = first + blocks;
            most = most.max(first + blocks);
            for (chunk, start) in tokens.chunks(STEP.rows).zip((0..).step_by(STEP.rows)) {
                steps.extend((!joins).then(Batch::default));
                let step = steps.len() - 1;
                let rope_length = rule.rope_length(tokens.len(), tokens.len());
                steps[step].tokens.extend(chunk);
                steps[step].slices.push(Slice {
                    rope_length,
                    ..Slice::causal(start, chunk.len(), table.clone())
                });
            }
        }
        (steps, most)
    }

    /// Each sequence must fit the context.
    pub fn embed(&self, sequences: &[&[u32]]) -> Result<States> {
        let (mut backend, mut network) = self.with_source(|source| {
            self.load(&self.architecture().part(true, 0..0, false), source)
        })?;
        let (steps, blocks) = self.steps(sequences);
        let mut values = Vec::with_capacity(
            steps.iter().map(Batch::row_count).sum::<usize>() * self.architecture().hidden_size(),
        );
        for step in &steps {
            network.embed(&mut backend, step);
            backend.download(network.hidden_states(), &mut values);
        }
        Ok(States {
            values,
            steps: steps.into(),
            blocks,
        })
    }

    /// Takes the states through one layer, whose weights are in `source`.
    pub fn layer(
        &self,
        index: usize,
        source: &dyn Source,
        states: &mut States,
        watcher: Option<Watcher>,
    ) -> Result<()> {
        let part = self.architecture().part(false, index..index + 1, false);
        let hidden = self.architecture().hidden_size();
        let (mut backend, mut network) = self.load(&part, source)?;
        let spec = part.stage_cache(Rank::ONLY, Rank::ONLY, self.options.kv_cache_dtype);
        let each = spec.groups.state_blocks;
        let slices = states
            .steps
            .iter()
            .map(|step| step.slices.len())
            .max()
            .unwrap_or(1);
        let mut cache = backend.alloc_cache(
            &spec,
            if each > 0 {
                each * slices
            } else {
                states.blocks
            },
        )?;
        backend.watch(watcher);
        let mut rest = &mut states.values[..];
        let mut after = Vec::new();
        for step in states.steps.iter() {
            let values;
            (values, rest) = rest.split_at_mut(step.row_count() * hidden);
            backend.upload(values, hidden, network.hidden_states());
            network.layers(
                &mut backend,
                &with_states(step, each),
                &mut cache,
                0..1,
                None,
            );
            after.clear();
            backend.download(network.hidden_states(), &mut after);
            values.copy_from_slice(&after);
        }
        Ok(())
    }

    pub fn head(&self) -> Result<Head> {
        let (backend, network) = self.with_source(|source| {
            self.load(&self.architecture().part(false, 0..0, true), source)
        })?;
        Ok(Head {
            backend,
            network,
            hidden: self.architecture().hidden_size(),
        })
    }
}

/// Gives each slice a recurrent state of `blocks` blocks. One that goes on from an earlier step is
/// always the first.
fn with_states(step: &Batch, blocks: usize) -> Batch {
    let mut step = step.clone();
    for (index, slice) in step.slices.iter_mut().enumerate() {
        let state =
            ops::State::from_iter((index * blocks..(index + 1) * blocks).map(|block| block as u32));
        slice.states = ops::States {
            before: (slice.start > 0).then(|| state.clone()),
            after: vec![(slice.len, state)],
        };
    }
    step
}

impl Head {
    /// The most rows that it takes at once.
    pub const ROWS: usize = STEP.logit_rows;

    /// Scores rows of the last layer's states against the tokens that follow them, and leaves their
    /// logits in `logits`.
    pub fn score(
        &mut self,
        states: &[f32],
        next: &[u32],
        logits: &mut Vec<f32>,
    ) -> Result<Vec<Scored>> {
        let Self {
            backend,
            network,
            hidden,
        } = self;
        backend.upload(states, *hidden, network.hidden_states());
        let tensor = network.compute_logits(backend, 0..next.len());
        logits.clear();
        backend.download(tensor, logits);
        let picks: Vec<_> = next
            .iter()
            .map(|&token| SamplingMetadata {
                choice: Choice::Given(token),
                logprobs: Some(1),
            })
            .collect();
        backend.sample(tensor, &picks);
        backend.submit()?;
        let rows = backend
            .collect()?
            .into_iter()
            .zip(logits.chunks(logits.len() / next.len()));
        let scored = rows.map(|(picked, logits)| {
            let Logprobs { chosen, top } = picked?.logprobs?;
            let top = top.first()?;
            Some(Scored {
                logprob: chosen.logprob,
                likeliest: top.token,
                log_mass: logits[top.token as usize] - top.logprob,
            })
        });
        scored.collect::<Option<_>>().ok_or_else(|| {
            error!(
                "not-finite",
                "the model's logits are not numbers; `tokenmill check --deep` finds damaged \
                 weights"
            )
        })
    }
}
