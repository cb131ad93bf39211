//! The token budget of chunked prefill (Sarathi-Serve, Agrawal et al., 2024), from measured step
//! times. It keeps steps short while clients stream, so that a long prompt does not stall them.

use std::time::Duration;

/// What prefill may add to a step, unless decoding alone takes longer.
const MAX_PREFILL_SECONDS: f64 = 0.1;
/// A smaller chunk is bound by memory bandwidth, and the prompt would take much longer.
const MIN_CHUNK_TOKENS: usize = 32;

/// Both fields are moving averages.
#[derive(Default)]
pub struct ChunkedPrefillBudget {
    /// The time of a step that only decodes.
    decode_seconds: Option<f64>,
    /// What one prefill token adds to that.
    seconds_per_token: Option<f64>,
}

fn update_average(average: &mut Option<f64>, sample: f64) {
    *average = Some(average.map_or(sample, |old| (old + sample) / 2.0));
}

impl ChunkedPrefillBudget {
    pub fn record_step(&mut self, num_prefill_tokens: usize, step_time: Duration) {
        let seconds = step_time.as_secs_f64();
        if num_prefill_tokens == 0 {
            update_average(&mut self.decode_seconds, seconds);
        } else if num_prefill_tokens >= MIN_CHUNK_TOKENS {
            // The decode time may be stale, so it is never trusted to explain all of a step.
            let prefill_seconds = (seconds - self.decode_seconds.unwrap_or(0.0)).max(seconds / 8.0);
            let seconds_per_token = prefill_seconds / num_prefill_tokens as f64;
            update_average(&mut self.seconds_per_token, seconds_per_token);
        }
    }

    pub fn max_prefill_tokens(&self) -> usize {
        let Some(seconds_per_token) = self.seconds_per_token else {
            return MIN_CHUNK_TOKENS;
        };
        let max_seconds = self.decode_seconds.unwrap_or(0.0).max(MAX_PREFILL_SECONDS);
        MIN_CHUNK_TOKENS.max((max_seconds / seconds_per_token) as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is its prefill tokens and its milliseconds.
    fn budget_after(steps: &[(usize, u64)]) -> usize {
        let mut budget = ChunkedPrefillBudget::default();
        for &(num_tokens, millis) in steps {
            budget.record_step(num_tokens, Duration::from_millis(millis));
        }
        budget.max_prefill_tokens()
    }

    #[test]
    fn the_budget_follows_what_prefill_adds_to_a_step() {
        assert_eq!(budget_after(&[(0, 10)]), MIN_CHUNK_TOKENS);
        assert_eq!(budget_after(&[(0, 10), (512, 260)]), 204);
        assert_eq!(
            budget_after(&[(0, 10), (512, 260), (64, 9000)]),
            MIN_CHUNK_TOKENS
        );

        let mut steps = vec![(0, 10), (64, 9000)];
        steps.extend([(32, 26); 12]);
        assert!(budget_after(&steps) > 150, "it recovers from a stall");

        let disk_bound = [(0, 8000), (32, 8000)];
        assert_eq!(
            budget_after(&disk_bound),
            256,
            "a slow decode allows a larger chunk"
        );
    }
}
