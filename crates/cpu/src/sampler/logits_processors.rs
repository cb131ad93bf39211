//! What changes logits before sampling: allowed tokens, the grammar's bitmask, logit bias,
//! penalties and banned tokens, in that order.

use ops::{Penalties, SamplingInputs};

/// `logits` begins as a copy of `raw`.
pub fn apply(draw: &SamplingInputs, raw: &[f32], logits: &mut [f32]) {
    if !draw.allowed.is_empty() {
        logits.fill(f32::NEG_INFINITY);
        for &token in draw.allowed {
            logits[token as usize] = raw[token as usize];
        }
    }
    for (logits, &bits) in logits.chunks_mut(32).zip(draw.mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            let is_allowed = bits >> bit & 1 == 1;
            *logit = if is_allowed {
                *logit
            } else {
                f32::NEG_INFINITY
            };
        }
    }
    for &(token, bias) in draw.bias {
        logits[token as usize] += bias;
    }
    if draw.penalties != Penalties::NONE {
        for (&token, &count) in draw.seen {
            let logit = &mut logits[token as usize];
            if logit.is_finite() {
                *logit = penalize(*logit, count, draw.penalties);
            }
        }
    }
    for &token in draw.banned {
        logits[token as usize] = f32::NEG_INFINITY;
    }
}

/// For a token of the prompt or the output, which has it `count` times.
fn penalize(logit: f32, count: u32, penalties: Penalties) -> f32 {
    let scaled = if logit > 0.0 {
        logit / penalties.repetition
    } else {
        logit * penalties.repetition
    };
    let penalty = penalties.frequency * count as f32 + penalties.presence * count.min(1) as f32;
    scaled.clamp(-1e30, 1e30) - penalty
}
