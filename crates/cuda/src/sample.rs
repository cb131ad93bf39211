//! From picks to the sampling kernel's rules, and from its outcomes back.

use std::collections::HashMap;

use bytemuck::pod_read_unaligned;
use ops::{Choice, Draw, Logprob, Logprobs, Penalties, SamplerOutput, SamplingMetadata};

use crate::Cuda;
use crate::jobs::{Alternative, Edit, NO_TOKEN, Outcome, Rule, Sample};
use crate::memory::Tensor;
use crate::queue::Section;

/// What the picks of one message may need, at the most.
const MESSAGE_BYTES: usize = 4 << 20;

/// How many alternatives each pick of a message has room for, if it is scored.
pub type Asked = Vec<Option<usize>>;

fn outcome_bytes(alternatives: Option<usize>) -> usize {
    (size_of::<Outcome>() + alternatives.unwrap_or(0) * size_of::<Alternative>())
        .next_multiple_of(16)
}

/// A bit for each token that may be drawn, unless all may.
fn mask(draw: &Draw, vocabulary: usize) -> Vec<u32> {
    if draw.allowed.is_empty() && draw.mask.is_empty() && draw.banned.is_empty() {
        return Vec::new();
    }
    let mut mask = vec![if draw.allowed.is_empty() { !0 } else { 0 }; vocabulary.div_ceil(32)];
    draw.allowed
        .iter()
        .for_each(|&token| mask[token as usize / 32] |= 1 << (token % 32));
    mask.iter_mut()
        .zip(draw.mask)
        .for_each(|(word, bits)| *word &= bits);
    draw.banned
        .iter()
        .for_each(|&token| mask[token as usize / 32] &= !(1 << (token % 32)));
    mask
}

/// One for each token that has a bias or a penalty.
fn edits(draw: &Draw) -> Vec<Edit> {
    let Penalties {
        frequency,
        presence,
        ..
    } = draw.penalties;
    let mut biases = HashMap::<u32, f32>::new();
    draw.bias
        .iter()
        .for_each(|&(token, bias)| *biases.entry(token).or_default() += bias);
    let seen = draw
        .seen
        .iter()
        .filter(|_| draw.penalties != Penalties::NONE)
        .map(|(&token, &count)| {
            let penalty = frequency * count as f32 + presence * count.min(1) as f32;
            Edit {
                token,
                bias: biases.remove(&token).unwrap_or(0.0),
                is_seen: 1,
                penalty,
            }
        });
    let mut edits: Vec<_> = seen.collect();
    edits.extend(biases.into_iter().map(|(token, bias)| Edit {
        token,
        bias,
        ..Edit::default()
    }));
    edits
}

impl Cuda {
    pub(crate) fn pick(&mut self, logits: &Tensor, picks: &[SamplingMetadata]) {
        let vocabulary = logits.columns;
        let mut first = 0;
        let alternatives =
            |pick: &SamplingMetadata| pick.logprobs.map(|count| count.min(vocabulary));
        while first < picks.len() {
            let sizes = picks[first..]
                .iter()
                .take(self.scratch.spare.bytes / (4 * vocabulary))
                .scan(0, |bytes, pick| {
                    let edits = if let Choice::Draw(draw) = &pick.choice {
                        draw.bias.len() + draw.seen.len()
                    } else {
                        0
                    };
                    *bytes += outcome_bytes(alternatives(pick))
                        + vocabulary / 8
                        + edits * size_of::<Edit>();
                    Some(*bytes)
                });
            let picks = &picks[first..][..sizes
                .take_while(|&bytes| bytes <= MESSAGE_BYTES)
                .count()
                .max(1)];
            let asked: Asked = picks.iter().map(alternatives).collect();
            let reply_bytes = asked.iter().copied().map(outcome_bytes).sum();
            let mut next = self.queue.put(Section::Loose, &vec![0u8; reply_bytes]);
            let mut rules = Vec::new();
            for (pick, &asked) in picks.iter().zip(&asked) {
                let rule = self.rule(&pick.choice, vocabulary);
                rules.push(Rule {
                    outcome: next,
                    alternatives: asked.unwrap_or(0) as u32,
                    is_scored: asked.is_some().into(),
                    ..rule
                });
                next += outcome_bytes(asked) as u64;
            }
            let job = Sample {
                logits: logits.view().skip_rows(first),
                rules: self.queue.put(Section::Steady, &rules),
                copies: self.scratch.spare.address,
                picked: self.scratch.picked.address
                    + 4 * self.asked.iter().map(Vec::len).sum::<usize>() as u64,
                vocabulary: vocabulary as u32,
                unused: 0,
            };
            self.queue
                .launch(self.kernels.sample, [picks.len(), 1, 1], job);
            self.queue.ask(reply_bytes);
            self.asked.push(asked);
            first += picks.len();
        }
    }

    fn rule(&mut self, choice: &Choice, vocabulary: usize) -> Rule {
        let draw = match choice {
            Choice::Given(given) => {
                return Rule {
                    given: *given,
                    ..Rule::default()
                };
            }
            Choice::Draw(draw) => draw,
        };
        let mask = mask(draw, vocabulary);
        let edits = edits(draw);
        let sampling = draw.sampling;
        Rule {
            mask: if mask.is_empty() {
                0
            } else {
                self.queue.put(Section::Loose, &mask)
            },
            edits: self.queue.put(Section::Loose, &edits),
            edit_count: edits.len() as u32,
            uniform: draw.uniform,
            given: NO_TOKEN,
            temperature: sampling.temperature,
            min_p: sampling.min_p,
            top_k: if sampling.top_k < vocabulary {
                sampling.top_k as u32
            } else {
                0
            },
            top_p: sampling.top_p,
            repetition: draw.penalties.repetition,
            ..Rule::default()
        }
    }
}

pub fn read_reply(asked: &Asked, mut reply: &[u8]) -> Vec<Option<SamplerOutput>> {
    let read = |&asked: &Option<usize>| {
        let (outcome, rest) = reply
            .split_off(..outcome_bytes(asked))?
            .split_at(size_of::<Outcome>());
        let Outcome {
            token,
            logprob,
            rank,
            alternatives,
        } = pod_read_unaligned(outcome);
        let mut top: Vec<Alternative> = rest
            .chunks_exact(size_of::<Alternative>())
            .take(alternatives as usize)
            .map(pod_read_unaligned)
            .collect();
        top.sort_unstable_by(|a, b| b.logprob.total_cmp(&a.logprob).then(a.token.cmp(&b.token)));
        let top = top
            .iter()
            .zip(1..)
            .map(|(&Alternative { token, logprob }, rank)| Logprob {
                token,
                logprob,
                rank,
            })
            .collect();
        (token != NO_TOKEN).then(|| SamplerOutput {
            token,
            logprobs: asked.map(|_| Logprobs {
                chosen: Logprob {
                    token,
                    logprob,
                    rank,
                },
                top,
            }),
        })
    };
    asked.iter().map(read).collect()
}
