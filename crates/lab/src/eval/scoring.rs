//! Log-likelihood scoring of windows, in batches that bound memory, and KL divergence from a
//! baseline.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ops::{Result, error};

use super::task::Window;
use crate::layerwise::{Layerwise, LmHead, TokenScore};

/// Enough that loading each layer once more costs little beside running it.
const BATCH_TOKENS: usize = 16_384;
/// Tokens that the baseline finds less likely than this add nothing that shows to a KL divergence.
const NEGLIGIBLE_LOGPROB: f32 = -24.0;

/// Sums over a window's scored tokens.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub logprob: f64,
    pub divergence: f64,
    pub agreements: f64,
}

pub struct Baseline<'a> {
    pub model: &'a Layerwise,
    /// With it, the baseline runs once for any number of models.
    cache: Option<StateCache>,
}

/// A file of final hidden states.
struct StateCache {
    file: File,
    /// By the hash of a batch.
    offsets: HashMap<blake3::Hash, u64>,
}

impl StateCache {
    fn get(&self, key: &blake3::Hash, len: usize) -> Option<Vec<f32>> {
        let offset = *self.offsets.get(key)?;
        let mut states = vec![0.0; len];
        self.file
            .read_exact_at(bytemuck::cast_slice_mut(&mut states), offset)
            .ok()?;
        Some(states)
    }

    /// A failed write only costs the time to run the batch again.
    fn insert(&mut self, key: blake3::Hash, states: &[f32]) {
        if let Ok(offset) = self.file.seek(SeekFrom::End(0))
            && self.file.write_all(bytemuck::cast_slice(states)).is_ok()
        {
            self.offsets.insert(key, offset);
        }
    }
}

impl<'a> Baseline<'a> {
    pub fn new(model: &'a Layerwise, cache_folder: Option<&Path>) -> Self {
        let file = cache_folder.and_then(|folder| tempfile::tempfile_in(folder).ok());
        let cache = file.map(|file| StateCache {
            file,
            offsets: HashMap::new(),
        });
        Self { model, cache }
    }

    fn last_states(
        &mut self,
        batch: &[Window],
        advance: &mut dyn FnMut(usize),
    ) -> Result<Vec<f32>> {
        let Some(cache) = &mut self.cache else {
            return last_states(self.model, batch, advance);
        };
        let mut hasher = blake3::Hasher::new();
        for window in batch {
            hasher.update(&window.scored.to_le_bytes());
            hasher.update(bytemuck::cast_slice(&window.tokens));
        }
        let key = hasher.finalize();
        let architecture = self.model.architecture();
        let num_scored: usize = batch.iter().map(|window| window.scored).sum();
        if let Some(states) = cache.get(&key, num_scored * architecture.hidden_size()) {
            advance(num_input_tokens(batch) * architecture.num_layers());
            return Ok(states);
        }
        let states = last_states(self.model, batch, advance)?;
        cache.insert(key, &states);
        Ok(states)
    }
}

fn num_input_tokens(windows: &[Window]) -> usize {
    windows.iter().map(|window| window.tokens.len() - 1).sum()
}

/// The last layer's hidden states at the positions that are scored.
fn last_states(
    model: &Layerwise,
    batch: &[Window],
    advance: &mut dyn FnMut(usize),
) -> Result<Vec<f32>> {
    let sequences: Vec<&[u32]> = batch
        .iter()
        .map(|window| &window.tokens[..window.tokens.len() - 1])
        .collect();
    let mut states = model.embed(&sequences)?;
    for index in 0..model.architecture().num_layers() {
        model.with_source(|source| model.layer(index, source, &mut states, None))?;
        advance(num_input_tokens(batch));
    }
    let hidden_size = model.architecture().hidden_size();
    let mut states = states.into_hidden_states();
    let mut end = 0;
    let mut num_scored = 0;
    for window in batch {
        end += window.tokens.len() - 1;
        let scored = (end - window.scored) * hidden_size..end * hidden_size;
        states.copy_within(scored, num_scored * hidden_size);
        num_scored += window.scored;
    }
    states.truncate(num_scored * hidden_size);
    Ok(states)
}

/// If `model` is the baseline's, it runs only once.
pub fn score(
    model: &Layerwise,
    mut baseline: Option<&mut Baseline>,
    windows: &[Window],
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Totals>> {
    let mut num_layers = model.architecture().num_layers();
    if let Some(baseline) = &baseline
        && !std::ptr::eq(baseline.model, model)
    {
        num_layers += baseline.model.architecture().num_layers();
    }
    let total_work = num_input_tokens(windows) * (num_layers + 1);
    let mut done = 0;
    let mut advance = |work| {
        done += work;
        progress(done, total_work);
    };
    let mut totals = Vec::new();
    for batch in batches(windows) {
        let mut baseline_states = None;
        let states = match &mut baseline {
            Some(baseline) if std::ptr::eq(baseline.model, model) => {
                baseline.last_states(batch, &mut advance)?
            }
            Some(baseline) => {
                baseline_states =
                    Some((baseline.model, baseline.last_states(batch, &mut advance)?));
                last_states(model, batch, &mut advance)?
            }
            None => last_states(model, batch, &mut advance)?,
        };
        let scorer = Scorer::new(model, &states)?;
        let baseline_scorer = match &baseline_states {
            Some((model, states)) => Some(Scorer::new(model, states)?),
            None => None,
        };
        totals.extend(score_batch(batch, scorer, baseline_scorer)?);
        advance(num_input_tokens(batch));
    }
    if totals.iter().any(|totals| !totals.logprob.is_finite()) {
        return Err(error!(
            "not-finite",
            "the model gives the text no probability; `tokenmill check --deep` finds damaged \
             weights"
        ));
    }
    Ok(totals)
}

fn batches(windows: &[Window]) -> impl Iterator<Item = &[Window]> {
    let mut num_tokens = windows.first().map_or(0, |window| window.tokens.len() - 1);
    windows.chunk_by(move |_, next| {
        let fits = num_tokens + next.tokens.len() <= BATCH_TOKENS;
        if !fits {
            num_tokens = 0;
        }
        num_tokens += next.tokens.len();
        fits
    })
}

/// A model's head, with the states that it has yet to score.
struct Scorer<'a> {
    head: LmHead,
    states: std::slice::Chunks<'a, f32>,
    /// Of the latest chunk of rows.
    logits: Vec<f32>,
    scores: Vec<TokenScore>,
}

impl<'a> Scorer<'a> {
    fn new(model: &Layerwise, states: &'a [f32]) -> Result<Self> {
        Ok(Self {
            head: model.head()?,
            states: states.chunks(LmHead::MAX_ROWS * model.architecture().hidden_size()),
            logits: Vec::new(),
            scores: Vec::new(),
        })
    }

    fn score_chunk(&mut self, targets: &[u32]) -> Result<()> {
        let states = self.states.next().unwrap_or_default();
        self.scores = self.head.score(states, targets, &mut self.logits)?;
        Ok(())
    }

    fn logprobs(&self, row: usize) -> impl Iterator<Item = f32> {
        let vocab_size = self.logits.len() / self.scores.len();
        let logsumexp = self.scores[row].logsumexp;
        let logits = &self.logits[row * vocab_size..][..vocab_size];
        logits.iter().map(move |logit| logit - logsumexp)
    }
}

fn score_batch(
    batch: &[Window],
    mut model: Scorer,
    mut baseline: Option<Scorer>,
) -> Result<Vec<Totals>> {
    let mut targets = Vec::new();
    let mut window_indices = Vec::new();
    for (index, window) in batch.iter().enumerate() {
        targets.extend(&window.tokens[window.tokens.len() - window.scored..]);
        window_indices.resize(targets.len(), index);
    }
    let mut totals = vec![Totals::default(); batch.len()];
    let chunks = targets
        .chunks(LmHead::MAX_ROWS)
        .zip(window_indices.chunks(LmHead::MAX_ROWS));
    for (targets, window_indices) in chunks {
        model.score_chunk(targets)?;
        if let Some(baseline) = &mut baseline {
            baseline.score_chunk(targets)?;
        }
        for (row, &window) in window_indices.iter().enumerate() {
            let totals = &mut totals[window];
            let score = &model.scores[row];
            totals.logprob += f64::from(score.logprob);
            if score.top_token == baseline.as_ref().unwrap_or(&model).scores[row].top_token {
                totals.agreements += 1.0;
            }
            if let Some(baseline) = &baseline {
                totals.divergence += kl_divergence(baseline.logprobs(row), model.logprobs(row));
            }
        }
    }
    Ok(totals)
}

/// KL(p ‖ q), from their logprobs.
fn kl_divergence(p: impl Iterator<Item = f32>, q: impl Iterator<Item = f32>) -> f64 {
    let terms = p
        .zip(q)
        .filter(|(log_p, _)| *log_p > NEGLIGIBLE_LOGPROB)
        .map(|(log_p, log_q)| log_p.exp() * (log_p - log_q));
    terms.map(f64::from).sum::<f64>().max(0.0)
}
