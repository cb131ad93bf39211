//! `eval`: scores a model on tasks as lm-evaluation-harness does, and compares its logits with a
//! baseline's.

mod metric;
mod report;
mod scoring;
mod task;
mod wikitext;
mod winogrande;

use engine::Options;
use metric::RatioOfSums;
use ops::{Result, bail};
use report::TaskReport;
pub use report::{EvalReport, EvalResults};
use scoring::Totals;
pub use task::Task;
use task::{Item, Window};

use crate::Progress;
use crate::layerwise::{Activations, Layerwise};

pub(crate) use scoring::Baseline;

pub struct Eval {
    pub tasks: Vec<Task>,
    /// The maximum number of items of each task.
    pub limit: Option<usize>,
    pub activations: Activations,
}

/// The tasks, with their data loaded.
pub(crate) struct Suite {
    pub tasks: Vec<LoadedTask>,
}

pub(crate) struct LoadedTask {
    pub task: Task,
    pub items: Vec<Item>,
}

impl Eval {
    /// The data files.
    pub fn inputs(&self) -> output::Inputs {
        output::Inputs::default().with(self.tasks.iter().filter_map(|task| task.file.clone()))
    }

    pub fn run(
        &self,
        model: &Options,
        baseline: Option<&Options>,
        progress: Progress,
    ) -> Result<EvalReport> {
        let model = Layerwise::open(model, self.activations)?;
        let baseline_model = match baseline {
            Some(options) => Some(Layerwise::open(options, self.activations)?),
            None => None,
        };
        let mut baseline = baseline_model
            .as_ref()
            .map(|model| Baseline::new(model, None));
        let suite = self.load_suite(model.options())?;
        suite.run(&model, baseline.as_mut(), progress)
    }

    pub(crate) fn load_suite(&self, options: &Options) -> Result<Suite> {
        let mut tasks = Vec::new();
        for task in &self.tasks {
            let items = task.load_items(self.limit, &options.hub)?;
            tasks.push(LoadedTask {
                task: task.clone(),
                items,
            });
        }
        Ok(Suite { tasks })
    }
}

impl Suite {
    pub fn run(
        &self,
        model: &Layerwise,
        mut baseline: Option<&mut Baseline>,
        progress: Progress,
    ) -> Result<EvalReport> {
        let mut max_model_len = model.max_model_len();
        if let Some(baseline) = &baseline {
            check_same_vocab(model, baseline.model)?;
            baseline.model.fetch()?;
            max_model_len = max_model_len.min(baseline.model.max_model_len());
        }
        model.fetch()?;
        let mut tasks = Vec::new();
        for task in &self.tasks {
            tasks.push(task.run(model, baseline.as_deref_mut(), max_model_len, progress)?);
        }
        Ok(EvalReport {
            model: model.options().model.clone(),
            storage: model.storage()?,
            activations: model.activations(),
            baseline: baseline.map(|baseline| baseline.model.options().model.clone()),
            max_model_len,
            tasks,
        })
    }
}

impl LoadedTask {
    fn run(
        &self,
        model: &Layerwise,
        baseline: Option<&mut Baseline>,
        max_model_len: usize,
        progress: Progress,
    ) -> Result<TaskReport> {
        let name = self.task.name();
        let items = &self.items;
        let has_baseline = baseline.is_some();
        let mut windows = Vec::new();
        for (index, item) in items.iter().enumerate() {
            windows.extend(item.windows(index, model, max_model_len)?);
        }
        windows.retain(|window| window.scored > 0);
        let progress = |done, total| progress(name, done, total);
        let totals = scoring::score(model, baseline, &windows, &progress)?;

        let mut logprobs: Vec<_> = items
            .iter()
            .map(|item| vec![0.0; item.num_texts()])
            .collect();
        for (window, totals) in windows.iter().zip(&totals) {
            logprobs[window.item_index][window.text_index] += totals.logprob;
        }
        let mut metrics = (self.task.spec.metrics)(items, &logprobs);
        if has_baseline {
            let divergence = self.per_token(&windows, &totals, |totals| totals.divergence);
            let agreement = self.per_token(&windows, &totals, |totals| totals.agreements);
            metrics.push(divergence.metric("kl_divergence"));
            metrics.push(agreement.metric("top1_agreement"));
        }
        let samples = items
            .iter()
            .zip(&logprobs)
            .map(|(item, logprobs)| item.logged_sample(logprobs));
        Ok(TaskReport {
            name,
            scored_tokens: windows.iter().map(|window| window.scored).sum(),
            metrics,
            samples: samples.collect(),
        })
    }

    /// The mean of `field` over all scored tokens.
    fn per_token(
        &self,
        windows: &[Window],
        totals: &[Totals],
        field: fn(&Totals) -> f64,
    ) -> RatioOfSums {
        let mut ratio = RatioOfSums::new(self.items.len());
        for (window, totals) in windows.iter().zip(totals) {
            ratio.add(window.item_index, field(totals), window.scored as f64);
        }
        ratio
    }
}

fn check_same_vocab(model: &Layerwise, baseline: &Layerwise) -> Result<()> {
    let size = model.architecture().vocab_size;
    let baseline_size = baseline.architecture().vocab_size;
    let differs = |token: u32| model.tokenizer().name(token) != baseline.tokenizer().name(token);
    if size != baseline_size || (0..size as u32).any(differs) {
        bail!(
            "baseline-differs",
            "{} and its baseline {} have different vocabularies ({size} and {baseline_size} \
             tokens), so their logits cannot be compared; choose a baseline with the same \
             tokenizer",
            model.options().model,
            baseline.options().model
        );
    }
    Ok(())
}
