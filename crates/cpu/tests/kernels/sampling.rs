//! The sampler.

use std::collections::HashMap;

use ops::{Backend, Choice, Penalties, SamplerOutput, Sampling, SamplingInputs, SamplingMetadata};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level};

use crate::{MAX_ROWS, cases, cpu, random_values, tensor};

const GREEDY: Sampling = Sampling {
    temperature: 0.0,
    min_p: 0.0,
    top_k: 0,
    top_p: 1.0,
};

fn draw(sampling: Sampling, uniform: f64, seen: &HashMap<u32, u32>) -> SamplingInputs<'_> {
    SamplingInputs {
        sampling,
        uniform,
        allowed: &[],
        mask: &[],
        banned: &[],
        bias: &[],
        penalties: Penalties::NONE,
        seen,
    }
}

fn sample(
    cpu: &mut Cpu,
    logits: &[f32],
    choice: Choice,
    logprobs: Option<usize>,
) -> Option<SamplerOutput> {
    let mut logits = tensor(cpu, logits.len(), logits);
    cpu.sample(&mut logits, &[SamplingMetadata { choice, logprobs }]);
    cpu.collect().unwrap().remove(0)
}

/// The distribution, by sorting.
fn expected(logits: &[f32], sampling: Sampling) -> Vec<f64> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    let row_max = logits[order[0]];
    let weight = |token: &usize| f64::from((logits[*token] - row_max) / sampling.temperature).exp();
    order.retain(|token| weight(token) >= sampling.min_p.into());
    if sampling.top_k > 0 {
        order.truncate(sampling.top_k);
    }
    let mut left = order.iter().map(weight).sum::<f64>() * f64::from(sampling.top_p);
    order.retain(|token| {
        let is_needed = left > 0.0;
        left -= weight(token);
        is_needed
    });
    let row_sum: f64 = order.iter().map(weight).sum();
    (0..logits.len())
        .map(|token| {
            if order.contains(&token) {
                weight(&token) / row_sum
            } else {
                0.0
            }
        })
        .collect()
}

proptest! {
    #![proptest_config(cases(150))]

    /// Evenly spaced draws give each token its share to within one draw.
    #[test]
    fn draws_follow_the_filtered_distribution(
        size in 1..400usize,
        temperature in 0.2..2.0f32,
        min_p in select(vec![0.0, 0.0, 0.05, 1.0]),
        top_k in select(vec![0, 0, 1, 5, 50, 1000]),
        top_p in select(vec![1.0, 1.0, 0.9, 0.3, 1e-6]),
        seed: u64,
    ) {
        check_distribution(size, Sampling { temperature, min_p, top_k, top_p }, seed);
    }

    #[test]
    fn logprobs_are_the_log_softmax_with_ranks(
        size in 1..3000usize, count in 0..21usize, seed: u64,
    ) {
        check_logprobs(size, count, seed);
    }
}

fn check_distribution(size: usize, sampling: Sampling, seed: u64) {
    let logits: Vec<f32> = random_values(size, seed)
        .iter()
        .map(|value| value.powi(5) * 9.0)
        .collect();
    let seen = HashMap::new();
    let mut metadata = Vec::new();
    for row in 0..MAX_ROWS {
        let uniform = (row as f64 + 0.5) / MAX_ROWS as f64;
        metadata.push(SamplingMetadata {
            choice: Choice::Sample(draw(sampling, uniform, &seen)),
            logprobs: None,
        });
    }
    for level in Level::available() {
        let cpu = &mut cpu(level, 2);
        let mut rows = tensor(cpu, size, &logits.repeat(MAX_ROWS));
        cpu.sample(&mut rows, &metadata);
        let mut counts = vec![0.0; size];
        for output in cpu.collect().unwrap() {
            counts[output.unwrap().token as usize] += 1.0;
        }
        for (count, probability) in counts.into_iter().zip(expected(&logits, sampling)) {
            let error = (count - probability * MAX_ROWS as f64).abs();
            assert!(
                error < 1.01 && (probability > 0.0 || count == 0.0),
                "{level:?}: {count} for {probability}"
            );
        }
    }
}

fn check_logprobs(size: usize, count: usize, seed: u64) {
    let logits: Vec<f32> = random_values(size, seed)
        .iter()
        .map(|value| (value * 40.0).round() / 4.0 + 0.125)
        .collect();
    let log_sum_exp = logits
        .iter()
        .map(|&logit| f64::from(logit).exp())
        .sum::<f64>()
        .ln();
    let mut order: Vec<u32> = (0..size as u32).collect();
    order.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    for level in Level::available() {
        let output = sample(&mut cpu(level, 1), &logits, Choice::Given(0), Some(count));
        let got = output.unwrap().logprobs.unwrap();
        let top_tokens: Vec<u32> = got.top.iter().map(|entry| entry.token).collect();
        assert_eq!(top_tokens, &order[..count.min(size)]);
        assert_eq!(
            got.chosen.rank as usize,
            1 + order.iter().position(|&token| token == 0).unwrap()
        );
        for entry in got.top.iter().chain([&got.chosen]) {
            let expected = f64::from(logits[entry.token as usize]) - log_sum_exp;
            assert!((f64::from(entry.logprob) - expected).abs() < 1e-5);
        }
    }
}

#[test]
fn adjustments_move_the_choice() {
    let cpu = &mut cpu(Level::available()[0], 1);
    let logits = [4.0, 3.0, -1.0, 2.5, -1.5];
    // Token 0 was generated twice, and token 1 is only in the prompt.
    let seen = HashMap::from([(0, 2), (1, 0), (2, 0)]);
    let plain = || draw(GREEDY, 0.0, &seen);
    let penalized = |repetition, frequency, presence| SamplingInputs {
        penalties: Penalties {
            repetition,
            frequency,
            presence,
        },
        ..plain()
    };
    let cases = [
        (plain(), 0),
        (
            SamplingInputs {
                banned: &[0],
                ..plain()
            },
            1,
        ),
        (
            SamplingInputs {
                allowed: &[2, 4],
                ..plain()
            },
            2,
        ),
        (
            SamplingInputs {
                mask: &[0b10100],
                ..plain()
            },
            2,
        ),
        (
            SamplingInputs {
                bias: &[(4, 5.6)],
                ..plain()
            },
            4,
        ),
        (penalized(2.0, 0.0, 0.0), 3),
        (
            SamplingInputs {
                allowed: &[2, 4],
                ..penalized(2.0, 0.0, 0.0)
            },
            4,
        ),
        (penalized(1.0, 0.6, 0.0), 1),
        (penalized(1.0, 0.0, 0.6), 0),
        (penalized(1.0, 0.0, 1.1), 1),
    ];
    for (index, (draw, token)) in cases.into_iter().enumerate() {
        let output = sample(cpu, &logits, Choice::Sample(draw), Some(1)).unwrap();
        assert_eq!(output.token, token, "case {index}");
        assert_eq!(output.logprobs.unwrap().top[0].token, 0, "case {index}");
    }
    assert_eq!(
        sample(cpu, &[f32::NAN; 5], Choice::Sample(plain()), None),
        None
    );
}
