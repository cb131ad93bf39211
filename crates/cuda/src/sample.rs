//! The sampler's host side: builds the kernel's per-row parameters, and parses its results.

use std::collections::HashMap;

use bytemuck::pod_read_unaligned;
use ops::{Choice, Logprob, Logprobs, Penalties, SamplerOutput, SamplingInputs, SamplingMetadata};

use crate::Cuda;
use crate::memory::Tensor;
use crate::params::{LogitEdit, NO_TOKEN, SampleParams, SampledToken, SamplingRow, TopLogprob};
use crate::queue::Section;

/// The most that one launch stages, unless a single row needs more.
const MAX_STAGED_BYTES: usize = 4 << 20;

/// For each row of a launch, its number of top logprobs, or `None` if it wants no logprobs.
pub type LogprobCounts = Vec<Option<usize>>;

fn logprob_count(metadata: &SamplingMetadata, vocab_size: usize) -> Option<usize> {
    metadata.logprobs.map(|count| count.min(vocab_size))
}

fn output_bytes(logprob_count: Option<usize>) -> usize {
    let top_bytes = logprob_count.unwrap_or(0) * size_of::<TopLogprob>();
    (size_of::<SampledToken>() + top_bytes).next_multiple_of(16)
}

/// An upper bound for one row: its output, its mask and its edits.
fn staged_bytes(metadata: &SamplingMetadata, vocab_size: usize) -> usize {
    let edits = match &metadata.choice {
        Choice::Sample(draw) => draw.bias.len() + draw.seen.len(),
        Choice::Given(_) => 0,
    };
    output_bytes(logprob_count(metadata, vocab_size))
        + vocab_size / 8
        + edits * size_of::<LogitEdit>()
}

/// A bit for each token that may be sampled, or `None` if all may.
fn token_bitmask(draw: &SamplingInputs, vocab_size: usize) -> Option<Vec<u32>> {
    if draw.allowed.is_empty() && draw.mask.is_empty() && draw.banned.is_empty() {
        return None;
    }
    let initial = if draw.allowed.is_empty() { !0 } else { 0 };
    let mut mask = vec![initial; vocab_size.div_ceil(32)];
    for &token in draw.allowed {
        mask[token as usize / 32] |= 1 << (token % 32);
    }
    for (word, bits) in mask.iter_mut().zip(draw.mask) {
        *word &= bits;
    }
    for &token in draw.banned {
        mask[token as usize / 32] &= !(1 << (token % 32));
    }
    Some(mask)
}

/// One edit for each token that has a logit bias or a penalty.
fn logit_edits(draw: &SamplingInputs) -> Vec<LogitEdit> {
    let mut biases = HashMap::<u32, f32>::new();
    for &(token, bias) in draw.bias {
        *biases.entry(token).or_default() += bias;
    }
    let mut edits = Vec::new();
    if draw.penalties != Penalties::NONE {
        let Penalties {
            frequency,
            presence,
            ..
        } = draw.penalties;
        for (&token, &count) in draw.seen {
            edits.push(LogitEdit {
                token,
                bias: biases.remove(&token).unwrap_or(0.0),
                is_seen: 1,
                penalty: frequency * count as f32 + presence * count.min(1) as f32,
            });
        }
    }
    for (token, bias) in biases {
        edits.push(LogitEdit {
            token,
            bias,
            ..LogitEdit::default()
        });
    }
    edits
}

impl Cuda {
    pub(crate) fn launch_sampler(&mut self, logits: &Tensor, rows: &[SamplingMetadata]) {
        let mut first = 0;
        while first < rows.len() {
            let count = self.rows_per_launch(&rows[first..], logits.columns);
            self.sample_chunk(logits, first, &rows[first..][..count]);
            first += count;
        }
    }

    /// How many of the first rows fit in the scratch and the staging buffer. At least one.
    fn rows_per_launch(&self, rows: &[SamplingMetadata], vocab_size: usize) -> usize {
        let max_rows = self.scratch.shared.bytes / (4 * vocab_size);
        let mut count = 0;
        let mut bytes = 0;
        for metadata in rows.iter().take(max_rows) {
            bytes += staged_bytes(metadata, vocab_size);
            if bytes > MAX_STAGED_BYTES {
                break;
            }
            count += 1;
        }
        count.max(1)
    }

    fn sample_chunk(&mut self, logits: &Tensor, first_row: usize, chunk: &[SamplingMetadata]) {
        let vocab_size = logits.columns;
        let counts: LogprobCounts = chunk
            .iter()
            .map(|metadata| logprob_count(metadata, vocab_size))
            .collect();
        let readback_bytes = counts.iter().copied().map(output_bytes).sum();
        // The outputs are staged first, because the readback starts at the section's first byte.
        let mut output = self
            .queue
            .stage(Section::Indirect, &vec![0u8; readback_bytes]);
        let mut rows = Vec::new();
        for (metadata, &count) in chunk.iter().zip(&counts) {
            rows.push(SamplingRow {
                output,
                num_top_logprobs: count.unwrap_or(0) as u32,
                wants_logprobs: count.is_some().into(),
                ..self.sampling_row(&metadata.choice, vocab_size)
            });
            output += output_bytes(count) as u64;
        }
        let already_sampled: usize = self.sampler_launches.iter().map(Vec::len).sum();
        let params = SampleParams {
            logits: logits.view().skip_rows(first_row),
            rows: self.queue.stage(Section::Direct, &rows),
            edited_logits: self.scratch.shared.address,
            sampled_ids: self.scratch.sampled_ids.address + 4 * already_sampled as u64,
            vocab_size: vocab_size as u32,
            padding: 0,
        };
        self.queue
            .launch(self.kernels.sample, [chunk.len(), 1, 1], params);
        self.queue.flush_with_readback(readback_bytes);
        self.sampler_launches.push(counts);
    }

    fn sampling_row(&mut self, choice: &Choice, vocab_size: usize) -> SamplingRow {
        let draw = match choice {
            Choice::Given(token) => {
                return SamplingRow {
                    given_token: *token,
                    ..SamplingRow::default()
                };
            }
            Choice::Sample(draw) => draw,
        };
        let mask = match token_bitmask(draw, vocab_size) {
            Some(mask) => self.queue.stage(Section::Indirect, &mask),
            None => 0,
        };
        let edits = logit_edits(draw);
        let sampling = draw.sampling;
        SamplingRow {
            mask,
            edits: self.queue.stage(Section::Indirect, &edits),
            edit_count: edits.len() as u32,
            uniform: draw.uniform,
            given_token: NO_TOKEN,
            temperature: sampling.temperature,
            min_p: sampling.min_p,
            top_k: if sampling.top_k < vocab_size {
                sampling.top_k as u32
            } else {
                0
            },
            top_p: sampling.top_p,
            repetition_penalty: draw.penalties.repetition,
            ..SamplingRow::default()
        }
    }
}

/// Parses one launch's readback. A row whose logits were not finite gives `None`.
pub fn parse_outputs(counts: &LogprobCounts, mut readback: &[u8]) -> Vec<Option<SamplerOutput>> {
    let parse_next = |&count: &Option<usize>| {
        let bytes = readback.split_off(..output_bytes(count))?;
        parse_output(bytes, count.is_some())
    };
    counts.iter().map(parse_next).collect()
}

fn parse_output(bytes: &[u8], wants_logprobs: bool) -> Option<SamplerOutput> {
    let (sampled, top) = bytes.split_at(size_of::<SampledToken>());
    let SampledToken {
        token,
        logprob,
        rank,
        num_top_logprobs,
    } = pod_read_unaligned(sampled);
    if token == NO_TOKEN {
        return None;
    }
    let mut top: Vec<TopLogprob> = top
        .chunks_exact(size_of::<TopLogprob>())
        .take(num_top_logprobs as usize)
        .map(pod_read_unaligned)
        .collect();
    top.sort_unstable_by(|a, b| b.logprob.total_cmp(&a.logprob).then(a.token.cmp(&b.token)));
    let top = top
        .iter()
        .zip(1..)
        .map(|(&TopLogprob { token, logprob }, rank)| Logprob {
            token,
            logprob,
            rank,
        })
        .collect();
    let chosen = Logprob {
        token,
        logprob,
        rank,
    };
    Some(SamplerOutput {
        token,
        logprobs: wants_logprobs.then_some(Logprobs { chosen, top }),
    })
}
