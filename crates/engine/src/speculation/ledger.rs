//! Whether drafting pays: what it has saved, less what it has cost, counted in steps without
//! guesses.

/// What each plain step earns for another try. Drafting that never pays loses no more than this
/// share of the time.
const ALLOWANCE: f64 = 0.01;
/// Good times and bad are remembered only so far, so that a change is soon felt.
const MOST_CREDIT: f64 = 6.0;
const MOST_DEBT: f64 = 6.0;
const FIRST_CREDIT: f64 = 2.0;
/// A plain step's time is measured again after this many with guesses.
const FRESH_STEPS: usize = 64;

pub struct Ledger {
    credit: f64,
    /// The number of streams that it was measured with, and a plain step's time.
    plain: Option<(usize, f64)>,
    since_plain: usize,
}

impl Default for Ledger {
    fn default() -> Self {
        Self {
            credit: FIRST_CREDIT,
            plain: None,
            since_plain: 0,
        }
    }
}

impl Ledger {
    /// A plain step's time, if the next step may guess.
    pub fn permit(&self, streams: usize) -> Option<f64> {
        let (_, plain) = self
            .plain
            .filter(|&(measured, _)| measured == streams && self.since_plain < FRESH_STEPS)?;
        (self.credit > 0.0).then_some(plain)
    }

    pub fn spend(&mut self, steps: f64) {
        self.credit = (self.credit - steps).max(-MOST_DEBT);
    }

    pub fn note(&mut self, streams: usize, seconds: f64, guessed: usize, right: usize) {
        let plain = self
            .plain
            .filter(|&(measured, _)| measured == streams)
            .map(|(_, plain)| plain);
        if guessed == 0 {
            self.plain = Some((
                streams,
                plain.map_or(seconds, |plain| (plain + seconds.min(2.0 * plain)) / 2.0),
            ));
            self.since_plain = 0;
            self.credit += ALLOWANCE;
        } else if let Some(plain) = plain {
            // A row costs no more than a step of its own, whatever else held the step up.
            let slowed = (seconds / plain - 1.0).clamp(0.0, guessed as f64);
            self.credit += right as f64 / streams as f64 - slowed;
            self.since_plain += 1;
        }
        self.credit = self.credit.min(MOST_CREDIT);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens a second, where a plain step takes 1 and a guess of three adds 0.5.
    fn speed(ledger: &mut Ledger, right: usize) -> f64 {
        let mut tokens = 0;
        let mut seconds = 0.0;
        while tokens < 500 {
            if ledger.permit(1).is_some() {
                ledger.spend(0.4);
                ledger.note(1, 1.1, 3, right);
                tokens = tokens + 1 + right;
                seconds = seconds + 1.5;
            } else {
                ledger.note(1, 1.0, 0, 0);
                tokens = tokens + 1;
                seconds = seconds + 1.0;
            }
        }
        tokens as f64 / seconds
    }

    #[test]
    fn it_backs_off_while_guesses_fail_and_comes_back_when_they_hold() {
        let ledger = &mut Ledger::default();
        assert!(speed(ledger, 2) > 1.95);
        assert!(speed(ledger, 0) > 0.97);
        assert!(speed(ledger, 2) > 1.75);
    }
}
