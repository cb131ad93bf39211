//! When `bench serve` sends each request.

use std::time::Duration;

use fastrand::Rng;

/// Intervals are even long before this, and infinity would make them NaN.
pub(super) const MAX_BURSTINESS: f64 = 1e6;

#[derive(Clone, Copy)]
pub struct Arrivals {
    pub rate: RequestRate,
    /// The shape of the gamma distribution of request intervals. 1 is a Poisson process.
    pub burstiness: f64,
}

/// Requests per second. A ramp has those of its first and its last request.
#[derive(Clone, Copy)]
pub enum RequestRate {
    /// May be infinite.
    Constant(f64),
    Linear([f64; 2]),
    Exponential([f64; 2]),
}

impl RequestRate {
    /// `progress` goes from 0 to 1.
    fn at(self, progress: f64) -> f64 {
        match self {
            Self::Constant(rate) => rate,
            Self::Linear([start, end]) => start + (end - start) * progress,
            Self::Exponential([start, end]) => start * (end / start).powf(progress),
        }
    }
}

impl Arrivals {
    /// The time of each request, from the start.
    pub(super) fn times(&self, count: usize, rng: &mut Rng) -> Vec<Duration> {
        let mut times = Vec::new();
        let mut total = 0.0;
        for index in 0..count {
            let progress = index as f64 / (count - 1).max(1) as f64;
            total += self.sample_unit_interval(rng) / self.rate.at(progress);
            times.push(total);
        }
        // As in vLLM, the run's length does not depend on the seed.
        if let RequestRate::Constant(rate) = self.rate
            && total > 0.0
        {
            for time in &mut times {
                *time = *time / total * count as f64 / rate;
            }
        }
        times.into_iter().map(Duration::from_secs_f64).collect()
    }

    /// An interval whose mean is 1.
    fn sample_unit_interval(&self, rng: &mut Rng) -> f64 {
        if self.burstiness >= MAX_BURSTINESS {
            return 1.0;
        }
        sample_gamma(self.burstiness, rng) / self.burstiness
    }
}

/// Samples Gamma(`shape`, 1) by Marsaglia and Tsang's method (2000).
fn sample_gamma(shape: f64, rng: &mut Rng) -> f64 {
    // The method needs a shape of at least 1.
    if shape < 1.0 {
        let factor = rng.f64().powf(shape.recip());
        return sample_gamma(shape + 1.0, rng) * factor;
    }
    let d = shape - 1.0 / 3.0;
    loop {
        let x = sample_normal(rng);
        let v = (1.0 + x / (9.0 * d).sqrt()).powi(3);
        if v > 0.0 && rng.f64().ln() < x * x / 2.0 + d * (1.0 - v + v.ln()) {
            return d * v;
        }
    }
}

/// The Box-Muller transform.
fn sample_normal(rng: &mut Rng) -> f64 {
    let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
    let angle = std::f64::consts::TAU * rng.f64();
    radius * angle.cos()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::stats::{mean, std_dev};

    fn times(rate: RequestRate, burstiness: f64) -> Vec<f64> {
        let times = Arrivals { rate, burstiness }.times(3, &mut Rng::with_seed(1));
        times.iter().map(Duration::as_secs_f64).collect()
    }

    #[test]
    fn a_constant_rate_is_met_exactly() {
        assert!((times(RequestRate::Constant(2.0), 0.5)[2] - 1.5).abs() < 1e-6);
        assert_eq!(times(RequestRate::Constant(f64::INFINITY), 1.0), [0.0; 3]);
    }

    #[test]
    fn a_ramp_goes_from_its_first_rate_to_its_last() {
        let linear = times(RequestRate::Linear([1.0, 4.0]), f64::INFINITY);
        let exponential = times(RequestRate::Exponential([1.0, 4.0]), f64::INFINITY);
        assert_eq!(linear, [1.0, 1.4, 1.65]);
        assert_eq!(exponential, [1.0, 1.5, 1.75]);
    }

    #[test]
    fn gamma_samples_have_the_mean_and_variance_of_their_shape() {
        for shape in [0.3, 1.0, 4.0] {
            let mut rng = Rng::with_seed(1);
            let samples: Vec<f64> = (0..40_000).map(|_| sample_gamma(shape, &mut rng)).collect();
            let variance = std_dev(&samples).powi(2);
            assert!((mean(&samples) / shape - 1.0).abs() < 0.03, "{shape}");
            assert!((variance / shape - 1.0).abs() < 0.08, "{shape}");
        }
    }
}
