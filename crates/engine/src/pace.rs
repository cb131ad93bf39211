//! Keeps steps short while streams are waiting on them, so that a long prompt does not freeze them.

use std::time::Duration;

/// What prompts may add to a step.
const PROMPT_TIME: Duration = Duration::from_millis(100);
/// Fewer rows would leave the kernels waiting for memory, and the prompt would take much longer.
const FEWEST_TOKENS: usize = 32;

#[derive(Default)]
pub struct Pace {
    /// A running mean, over steps that were mostly prompts.
    seconds_a_token: Option<f64>,
}

impl Pace {
    pub fn note(&mut self, tokens: usize, sequences: usize, time: Duration) {
        if tokens >= 2 * sequences && tokens >= FEWEST_TOKENS {
            let seconds = time.as_secs_f64() / tokens as f64;
            self.seconds_a_token = Some(self.seconds_a_token.map_or(seconds, |mean| (mean + seconds) / 2.0));
        }
    }

    /// Prompt tokens for the next step. At least as many as there are decoding sequences, or prompts could not keep up.
    pub fn prompt_tokens(&self, decoding: usize) -> usize {
        self.seconds_a_token
            .map_or(0, |seconds| (PROMPT_TIME.as_secs_f64() / seconds) as usize)
            .max(FEWEST_TOKENS)
            .max(decoding)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_follows_the_time_of_steps_with_prompts() {
        let mut pace = Pace::default();
        pace.note(40, 40, Duration::from_millis(1));
        assert_eq!(pace.prompt_tokens(1), FEWEST_TOKENS);
        pace.note(512, 2, Duration::from_millis(250));
        assert_eq!([1, 300].map(|decoding| pace.prompt_tokens(decoding)), [204, 300]);
        pace.note(64, 2, Duration::from_secs(9));
        assert_eq!(pace.prompt_tokens(1), FEWEST_TOKENS);
    }
}
