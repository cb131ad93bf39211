//! Scores a model on tasks as lm-evaluation-harness does, and against a baseline.

mod report;
mod scoring;
mod task;
mod wikitext;
mod winogrande;

use engine::Options;
use ops::{Result, bail};
pub use report::EvalReport;
use report::TaskReport;
use scoring::Totals;
pub use task::Task;
use task::{Item, Metric, ratio};

use crate::Progress;
use crate::layerwise::{Activations, Layerwise};

pub(crate) use scoring::Baseline;

pub struct Eval {
    pub tasks: Vec<Task>,
    /// The most items of each task.
    pub limit: Option<usize>,
    pub activations: Activations,
}

/// Tasks with their data.
pub(crate) struct Suite(pub Vec<(Task, Vec<Item>)>);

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
        let other = baseline
            .map(|options| Layerwise::open(options, self.activations))
            .transpose()?;
        self.suite(model.options())?.run(
            &model,
            other
                .as_ref()
                .map(|other| Baseline::new(other, None))
                .as_mut(),
            progress,
        )
    }

    pub(crate) fn suite(&self, options: &Options) -> Result<Suite> {
        let tasks = self
            .tasks
            .iter()
            .map(|task| Ok((task.clone(), task.items(self.limit, &options.hub)?)));
        tasks.collect::<Result<_>>().map(Suite)
    }
}

impl Suite {
    pub fn run(
        &self,
        model: &Layerwise,
        mut baseline: Option<&mut Baseline>,
        progress: Progress,
    ) -> Result<EvalReport> {
        let other = baseline.as_ref().map(|baseline| baseline.model);
        other
            .iter()
            .try_for_each(|other| check_alike(model, other))?;
        other
            .into_iter()
            .chain([model])
            .try_for_each(Layerwise::fetch)?;
        let length = model
            .max_model_len()
            .min(other.map_or(usize::MAX, Layerwise::max_model_len));
        let mut tasks = Vec::new();
        for (task, items) in &self.0 {
            let mut windows = Vec::new();
            for (index, item) in items.iter().enumerate() {
                windows.extend(
                    item.windows(index, model, length)?
                        .into_iter()
                        .filter(|window| window.scored > 0),
                );
            }
            let totals = scoring::score(model, baseline.as_deref_mut(), &windows, &|done, all| {
                progress(task.name(), done, all)
            })?;
            let mut logprobs: Vec<Vec<f64>> =
                items.iter().map(|item| vec![0.0; item.texts()]).collect();
            windows.iter().zip(&totals).for_each(|(window, totals)| {
                logprobs[window.place.0][window.place.1] += totals.logprob
            });
            let mut metrics = (task.kind.metrics)(items, &logprobs);
            let by_token = |name, sum: fn(&Totals) -> f64| {
                let mut pairs = vec![(0.0, 0.0); items.len()];
                for (window, totals) in windows.iter().zip(&totals) {
                    let (top, bottom) = &mut pairs[window.place.0];
                    *top = *top + sum(totals);
                    *bottom = *bottom + window.scored as f64;
                }
                let (value, stderr) = ratio(&pairs);
                Metric {
                    name,
                    value,
                    stderr,
                }
            };
            if other.is_some() {
                metrics.extend([
                    by_token("kl_divergence", |totals| totals.divergence),
                    by_token("top1_agreement", |totals| totals.agreements),
                ]);
            }
            let samples = items
                .iter()
                .zip(&logprobs)
                .map(|(item, logprobs)| item.sample(logprobs))
                .collect();
            tasks.push(TaskReport {
                name: task.name(),
                tokens: windows.iter().map(|window| window.scored).sum(),
                metrics,
                samples,
            });
        }
        let storage = model.storage()?;
        let baseline = other.map(|other| other.options().model.clone());
        Ok(EvalReport {
            model: model.options().model.clone(),
            storage,
            activations: model.activations(),
            baseline,
            length,
            tasks,
        })
    }
}

fn check_alike(model: &Layerwise, baseline: &Layerwise) -> Result<()> {
    let [own, other] = [model, baseline].map(|model| model.architecture().vocab_size);
    let differs = |token: &u32| model.tokenizer().name(*token) != baseline.tokenizer().name(*token);
    if own != other || (0..own as u32).any(|token| differs(&token)) {
        bail!(
            "baseline-differs",
            "{} and its baseline {} have different vocabularies ({own} and {other} tokens), so \
             their logits cannot be compared; choose a baseline with the same tokenizer",
            model.options().model,
            baseline.options().model
        );
    }
    Ok(())
}
