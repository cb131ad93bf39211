//! Leaves out a draft head that takes memory which the model needs.

use config::Options;
use ops::error;

use super::Planner;
use super::remedies::REMEDY_MAX_MODEL_LEN;
use crate::Memory;
use crate::diagnostics::Diagnostics;

/// How well a model fits, from worst to best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    None,
    Mapped,
    ShortContext,
    Good,
}

impl Planner {
    /// The head stays if the model would fit no better without it.
    pub(super) fn drop_head_if_crowded(
        &mut self,
        options: &mut Options,
        diagnostics: &mut Diagnostics,
    ) {
        if self.model.architecture.draft_head.is_none() || !diagnostics.is_ok() {
            return;
        }
        let with_head = self.grade(options);
        if with_head == Fit::Good {
            return;
        }
        let head = self.model.detach_draft_head();
        let head_profiles = self.profiles.take();
        if self.grade(options) > with_head {
            options.speculation = None;
            diagnostics.notice(error!(
                "no-effect",
                "--speculative-config has no effect: the draft head does not fit in memory beside \
                 the model and its context. The method \"ngram\" takes no memory"
            ));
        } else {
            self.model.restore_draft_head(head);
            self.profiles.replace(head_profiles);
        }
    }

    fn grade(&self, options: &Options) -> Fit {
        let plan = self.resolve(options).and_then(|config| self.plan(&config));
        let Some(plan) = plan.ok().filter(|plan| plan.fits) else {
            return Fit::None;
        };
        let usual_len = REMEDY_MAX_MODEL_LEN.min(self.model.architecture.context.length);
        if matches!(plan.memory, Memory::Process { mapped: true, .. }) {
            Fit::Mapped
        } else if plan.max_model_len < options.max_model_len.unwrap_or(usual_len) {
            Fit::ShortContext
        } else {
            Fit::Good
        }
    }
}
