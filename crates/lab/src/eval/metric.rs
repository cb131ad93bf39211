//! Metrics and their standard errors.

#[derive(Clone, Debug)]
pub struct Metric {
    pub name: &'static str,
    pub value: f64,
    /// `None` if there is only one item.
    pub stderr: Option<f64>,
}

/// A ratio estimator, such as loss per word: each item adds to a numerator and a denominator.
pub struct RatioOfSums {
    items: Vec<Fraction>,
}

#[derive(Clone, Copy, Default)]
struct Fraction {
    numerator: f64,
    denominator: f64,
}

impl RatioOfSums {
    pub fn new(num_items: usize) -> Self {
        Self {
            items: vec![Fraction::default(); num_items],
        }
    }

    pub fn add(&mut self, item_index: usize, numerator: f64, denominator: f64) {
        let item = &mut self.items[item_index];
        item.numerator += numerator;
        item.denominator += denominator;
    }

    /// The standard error treats the items as independent samples.
    pub fn metric(&self, name: &'static str) -> Metric {
        let count = self.items.len() as f64;
        let numerator: f64 = self.items.iter().map(|item| item.numerator).sum();
        let denominator: f64 = self.items.iter().map(|item| item.denominator).sum();
        let denominator = denominator.max(1.0);
        let value = numerator / denominator;
        let squared_residuals: f64 = self
            .items
            .iter()
            .map(|item| (item.numerator - value * item.denominator).powi(2))
            .sum();
        let stderr =
            (count > 1.0).then(|| (squared_residuals * count / (count - 1.0)).sqrt() / denominator);
        Metric {
            name,
            value,
            stderr,
        }
    }
}
