//! Decides whether a draft model or head pays. Its credit is the time that drafting has saved, less the
//! time that it has cost, in *baseline steps*: decode steps without draft tokens.

/// What each baseline step earns for another try. Drafting that never pays loses no more than this
/// share of the time.
const EXPLORATION_CREDIT: f64 = 0.01;
/// The credit is bounded, so that it soon follows a change in the acceptance rate.
const MAX_CREDIT: f64 = 6.0;
const MIN_CREDIT: f64 = -6.0;
const INITIAL_CREDIT: f64 = 2.0;
/// The baseline is measured again after this many steps with draft tokens.
const MAX_BASELINE_AGE: usize = 64;

/// How often a draft token is accepted when nothing more is known.
pub const PRIOR_ACCEPTANCE_RATE: f64 = 0.65;
/// What one more row adds to a step of the target model, as a share of it.
pub const ROW_COST: f64 = 0.05;

pub struct DraftCostModel {
    backs_off: bool,
    credit: f64,
    baseline: Option<BaselineStep>,
    baseline_age: usize,
}

#[derive(Clone, Copy)]
struct BaselineStep {
    batch_size: usize,
    seconds: f64,
}

impl DraftCostModel {
    pub fn new(backs_off: bool) -> Self {
        Self {
            backs_off,
            credit: INITIAL_CREDIT,
            baseline: None,
            baseline_age: 0,
        }
    }

    pub fn backs_off(&self) -> bool {
        self.backs_off
    }

    /// A baseline step's seconds, if the next step may have draft tokens.
    pub fn allow_drafting(&self, batch_size: usize) -> Option<f64> {
        if !self.backs_off {
            Some(f64::INFINITY)
        } else if self.credit > 0.0 && self.baseline_age < MAX_BASELINE_AGE {
            self.baseline_seconds(batch_size)
        } else {
            None
        }
    }

    pub fn spend(&mut self, baseline_steps: f64) {
        self.credit = (self.credit - baseline_steps).max(MIN_CREDIT);
    }

    pub fn record_step(
        &mut self,
        batch_size: usize,
        seconds: f64,
        num_draft_tokens: usize,
        num_accepted: usize,
    ) {
        let baseline = self.baseline_seconds(batch_size);
        if num_draft_tokens == 0 {
            // A moving average, in which an outlier counts as twice the old value at most.
            let seconds = baseline.map_or(seconds, |old| (old + seconds.min(2.0 * old)) / 2.0);
            self.baseline = Some(BaselineStep {
                batch_size,
                seconds,
            });
            self.baseline_age = 0;
            self.credit += EXPLORATION_CREDIT;
        } else if let Some(baseline) = baseline {
            // A draft token costs no more than a step of its own, whatever else slowed this one.
            let overhead = (seconds / baseline - 1.0).clamp(0.0, num_draft_tokens as f64);
            self.credit += num_accepted as f64 / batch_size as f64 - overhead;
            self.baseline_age += 1;
        }
        self.credit = self.credit.min(MAX_CREDIT);
    }

    fn baseline_seconds(&self, batch_size: usize) -> Option<f64> {
        let baseline = self.baseline?;
        (baseline.batch_size == batch_size).then_some(baseline.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Tokens a second, where a baseline step takes 1 and three draft tokens add 0.5.
    fn speed(model: &mut DraftCostModel, num_accepted: usize) -> f64 {
        let mut num_tokens = 0;
        let mut seconds = 0.0;
        while num_tokens < 500 {
            if model.allow_drafting(1).is_some() {
                model.spend(0.4);
                model.record_step(1, 1.1, 3, num_accepted);
                num_tokens += 1 + num_accepted;
                seconds += 1.5;
            } else {
                model.record_step(1, 1.0, 0, 0);
                num_tokens += 1;
                seconds += 1.0;
            }
        }
        num_tokens as f64 / seconds
    }

    #[test]
    fn it_backs_off_while_drafts_are_rejected_and_resumes_when_they_are_accepted() {
        let model = &mut DraftCostModel::new(true);
        assert!(speed(model, 2) > 1.95);
        assert!(speed(model, 0) > 0.97);
        assert!(speed(model, 2) > 1.75);
    }
}
