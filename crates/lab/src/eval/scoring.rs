//! Runs a model over windows, in batches that bound its memory, and holds its logits against a
//! baseline's.

use std::collections::HashMap;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use ops::{Result, error};

use super::task::Window;
use crate::layerwise::{Head, Layerwise, Scored};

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
    /// A file of its last states, and where each batch's lie, so that it runs once for any number
    /// of models.
    kept: Option<(File, HashMap<blake3::Hash, u64>)>,
}

impl<'a> Baseline<'a> {
    pub fn new(model: &'a Layerwise, keep_in: Option<&Path>) -> Self {
        Self {
            model,
            kept: keep_in
                .and_then(|folder| Some((tempfile::tempfile_in(folder).ok()?, HashMap::new()))),
        }
    }

    /// A file that fails only costs the time to run again.
    fn last_states(
        &mut self,
        batch: &[Window],
        advance: &mut dyn FnMut(usize),
    ) -> Result<Vec<f32>> {
        let mut hasher = blake3::Hasher::new();
        batch.iter().for_each(|window| {
            _ = hasher
                .update(&window.scored.to_le_bytes())
                .update(bytemuck::cast_slice(&window.tokens))
        });
        if let Some((file, Some(&offset))) = self
            .kept
            .as_ref()
            .map(|(file, offsets)| (file, offsets.get(&hasher.finalize())))
        {
            let mut states = vec![
                0.0f32;
                batch.iter().map(|window| window.scored).sum::<usize>()
                    * self.model.architecture().hidden_size()
            ];
            if file
                .read_exact_at(bytemuck::cast_slice_mut(&mut states), offset)
                .is_ok()
            {
                advance(inputs(batch) * self.model.architecture().num_layers());
                return Ok(states);
            }
        }
        let states = last_states(self.model, batch, advance)?;
        if let Some((file, offsets)) = &mut self.kept
            && let Ok(offset) = file.seek(SeekFrom::End(0))
            && file.write_all(bytemuck::cast_slice(&states)).is_ok()
        {
            offsets.insert(hasher.finalize(), offset);
        }
        Ok(states)
    }
}

fn inputs(windows: &[Window]) -> usize {
    windows.iter().map(|window| window.tokens.len() - 1).sum()
}

/// What the last layer gives for the positions that are scored.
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
    let hidden = model.architecture().hidden_size();
    for index in 0..model.architecture().num_layers() {
        model.with_source(|source| model.layer(index, source, &mut states, None))?;
        advance(inputs(batch));
    }
    let mut states = states.into_hidden_states();
    let mut end = 0;
    let mut kept = 0;
    for window in batch {
        end += window.tokens.len() - 1;
        states.copy_within((end - window.scored) * hidden..end * hidden, kept * hidden);
        kept += window.scored;
    }
    states.truncate(kept * hidden);
    Ok(states)
}

/// `model` may be the baseline's own, and then runs once.
pub fn score(
    model: &Layerwise,
    mut baseline: Option<&mut Baseline>,
    windows: &[Window],
    progress: &dyn Fn(usize, usize),
) -> Result<Vec<Totals>> {
    let other = baseline
        .as_ref()
        .map(|baseline| baseline.model)
        .filter(|&other| !std::ptr::eq(other, model));
    let layers: usize = other
        .into_iter()
        .chain([model])
        .map(|model| model.architecture().num_layers())
        .sum();
    let mut done = 0;
    let all = inputs(windows) * (layers + 1);
    let mut totals = Vec::new();
    let mut advance = |work| {
        done += work;
        progress(done, all);
    };
    let mut filled = inputs(&windows[..windows.len().min(1)]);
    let batches = windows.chunk_by(|_, next| {
        let fits = filled + next.tokens.len() <= BATCH_TOKENS;
        filled = next.tokens.len() + if fits { filled } else { 0 };
        fits
    });
    for batch in batches {
        let expected = baseline
            .as_mut()
            .map(|baseline| baseline.last_states(batch, &mut advance))
            .transpose()?;
        let (states, expected) = match (expected, other) {
            (Some(own), None) => (own, None),
            (expected, _) => (last_states(model, batch, &mut advance)?, expected),
        };
        totals.extend(score_batch(
            batch,
            (model, &states),
            other.zip(expected.as_deref()),
        )?);
        advance(inputs(batch));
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

/// A model's head, with the states that it has yet to score and its latest logits.
struct Scorer<'a> {
    head: Head,
    states: std::slice::Chunks<'a, f32>,
    logits: Vec<f32>,
}

impl<'a> Scorer<'a> {
    fn new((model, states): (&Layerwise, &'a [f32])) -> Result<Self> {
        Ok(Self {
            head: model.head()?,
            states: states.chunks(Head::ROWS * model.architecture().hidden_size()),
            logits: Vec::new(),
        })
    }

    fn score(&mut self, next: &[u32]) -> Result<Vec<Scored>> {
        self.head.score(
            self.states.next().unwrap_or_default(),
            next,
            &mut self.logits,
        )
    }
}

fn score_batch(
    batch: &[Window],
    model: (&Layerwise, &[f32]),
    baseline: Option<(&Layerwise, &[f32])>,
) -> Result<Vec<Totals>> {
    let targets = batch.iter().enumerate().flat_map(|(at, window)| {
        window.tokens[window.tokens.len() - window.scored..]
            .iter()
            .map(move |&token| (at, token))
    });
    let (owners, next): (Vec<usize>, Vec<u32>) = targets.unzip();
    let mut own = Scorer::new(model)?;
    let mut other = baseline.map(Scorer::new).transpose()?;
    let mut totals = vec![Totals::default(); batch.len()];
    for (owners, next) in owners.chunks(Head::ROWS).zip(next.chunks(Head::ROWS)) {
        let scored = own.score(next)?;
        let expected = other.as_mut().map(|other| other.score(next)).transpose()?;
        for (row, (&owner, scored)) in owners.iter().zip(&scored).enumerate() {
            let totals = &mut totals[owner];
            let expected = expected.as_ref().map_or(scored, |expected| &expected[row]);
            totals.logprob += f64::from(scored.logprob);
            totals.agreements += f64::from(scored.likeliest == expected.likeliest);
            if let Some(other) = &other {
                let [own, other] = [&own, other].map(|scorer| {
                    scorer
                        .logits
                        .chunks(scorer.logits.len() / next.len())
                        .nth(row)
                        .unwrap_or_default()
                });
                totals.divergence += divergence((other, expected.log_mass), (own, scored.log_mass));
            }
        }
    }
    Ok(totals)
}

/// KL(expected ‖ got), each given as logits and their log mass.
fn divergence((expected, expected_mass): (&[f32], f32), (got, got_mass): (&[f32], f32)) -> f64 {
    let logprobs = expected
        .iter()
        .zip(got)
        .map(|(expected, got)| (expected - expected_mass, got - got_mass));
    let terms = logprobs
        .filter(|(expected, _)| *expected > NEGLIGIBLE_LOGPROB)
        .map(|(expected, got)| expected.exp() * (expected - got));
    terms.map(f64::from).sum::<f64>().max(0.0)
}
