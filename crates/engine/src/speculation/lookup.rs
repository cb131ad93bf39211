//! Guesses the next tokens from what the sequence has already said.

use config::NgramConfig;

/// The most steps for which a request that keeps guessing wrong stops guessing.
const LONGEST_PAUSE: u32 = 32;

/// How one request's guesses have fared.
#[derive(Clone, Copy, Default)]
pub struct Record {
    /// Tokens that it may guess beyond two.
    earned: usize,
    misses: u32,
    pause: u32,
}

/// Looks up the sequence's last tokens in its earlier ones, and guesses that the same follows.
pub struct Lookup {
    pub config: NgramConfig,
}

impl Lookup {
    /// Up to `most` tokens that followed the longest, and of those the latest, earlier match.
    pub fn guess(&self, tokens: &[u32], most: usize, record: &mut Record) -> Vec<u32> {
        let most = most.min(2 + record.earned);
        if most == 0 || record.pause > 0 {
            record.pause = record.pause.saturating_sub(1);
            return Vec::new();
        }
        let matched = |end: usize| {
            tokens[..end]
                .iter()
                .rev()
                .zip(tokens.iter().rev())
                .take(self.config.prompt_lookup_max)
                .take_while(|(a, b)| a == b)
                .count()
        };
        let best = (1..tokens.len())
            .map(|end| (matched(end), end))
            .max()
            .filter(|&(len, _)| len >= self.config.prompt_lookup_min);
        best.map_or(Vec::new(), |(_, end)| {
            tokens[end..].iter().cycle().take(most).copied().collect()
        })
    }
}

impl Record {
    pub fn note(&mut self, guessed: usize, right: usize) {
        self.earned = if right == guessed { 2 * guessed } else { right };
        self.misses = if right > 0 {
            0
        } else {
            self.misses.saturating_add(1)
        };
        self.pause = 2u32
            .saturating_pow(self.misses)
            .min(LONGEST_PAUSE + 2)
            .saturating_sub(2);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_grow_while_they_are_right_and_pause_while_they_are_wrong() {
        let lookup = Lookup {
            config: NgramConfig {
                prompt_lookup_min: 2,
                prompt_lookup_max: 3,
            },
        };
        let record = &mut Record::default();
        let tokens = [1, 2, 3, 4, 5, 6, 7, 8, 2, 3, 9, 1, 2, 3];
        assert!(lookup.guess(&tokens[..9], 9, record).is_empty());
        assert_eq!(lookup.guess(&tokens, 9, record), [4, 5]);
        record.note(2, 2);
        assert_eq!(lookup.guess(&tokens, 5, record), [4, 5, 6, 7, 8]);
        (0..3).for_each(|_| record.note(2, 0));
        assert_eq!(
            (0..20).position(|_| !lookup.guess(&tokens, 9, record).is_empty()),
            Some(6)
        );
    }
}
