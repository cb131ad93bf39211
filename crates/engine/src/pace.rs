//! Keeps steps short while streams are waiting on them, so that a long prompt does not freeze them.

use std::time::Duration;

/// What prompts may add to a step, unless decoding alone takes longer.
const PROMPT_SECONDS: f64 = 0.1;
/// Fewer rows would leave the kernels waiting for memory, and the prompt would take much longer.
const FEWEST_TOKENS: usize = 32;

/// Running means of what steps have taken.
#[derive(Default)]
pub struct Pace {
    /// Of a step with no prompt in it.
    decode_seconds: Option<f64>,
    /// What a prompt token adds to that.
    token_seconds: Option<f64>,
}

impl Pace {
    pub fn note(&mut self, prompt_tokens: usize, time: Duration) {
        let seconds = time.as_secs_f64();
        let blend = |mean: Option<f64>, new: f64| Some(mean.map_or(new, |mean| (mean + new) / 2.0));
        if prompt_tokens == 0 {
            self.decode_seconds = blend(self.decode_seconds, seconds);
        } else if prompt_tokens >= FEWEST_TOKENS {
            // The decode time may be out of date, so it is never trusted to explain all of a step.
            let added = (seconds - self.decode_seconds.unwrap_or(0.0)).max(seconds / 8.0);
            self.token_seconds = blend(self.token_seconds, added / prompt_tokens as f64);
        }
    }

    pub fn prompt_tokens(&self) -> usize {
        let allowed = self.decode_seconds.unwrap_or(0.0).max(PROMPT_SECONDS);
        self.token_seconds
            .map_or(0, |seconds| (allowed / seconds) as usize)
            .max(FEWEST_TOKENS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(steps: &[(usize, u64)]) -> usize {
        let mut pace = Pace::default();
        steps
            .iter()
            .for_each(|&(tokens, millis)| pace.note(tokens, Duration::from_millis(millis)));
        pace.prompt_tokens()
    }

    #[test]
    fn the_budget_follows_what_prompts_add_to_a_step() {
        assert_eq!(after(&[(0, 10)]), FEWEST_TOKENS);
        assert_eq!(after(&[(0, 10), (512, 260)]), 204);
        assert_eq!(after(&[(0, 10), (512, 260), (64, 9000)]), FEWEST_TOKENS);
        assert!(
            after(&[&[(0, 10), (64, 9000)][..], &[(32, 26); 12]].concat()) > 150,
            "it recovers from a stall"
        );
        assert_eq!(
            after(&[(0, 8000), (32, 8000)]),
            256,
            "a step that waits for the disk takes more"
        );
    }
}
