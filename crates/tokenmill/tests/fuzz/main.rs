//! Fuzzers for tokenmill's own parsers. Damaged input must give an error or a correct result, never
//! a panic.
//!
//! `FUZZ_SECONDS` runs each fuzzer for that long. `FUZZ_SEED` sets the first case's seed, for
//! example to repeat a failure.

mod configs;
mod gguf;
mod json;
mod model;
mod pickle;
mod requests;
mod stops;
mod tool_calls;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use fastrand::Rng;

const MAX_FAILURES: usize = 20;

fn env_number(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap())
}

/// `case` returns whether its input was accepted. A run must both accept and reject some inputs,
/// or it tests too little.
fn fuzz(default_cases: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let first_seed = env_number("FUZZ_SEED").unwrap_or(0);
    let seconds = env_number("FUZZ_SECONDS");
    let start = Instant::now();
    let is_finished = |cases: u64| match seconds {
        Some(seconds) => start.elapsed().as_secs() >= seconds,
        None => cases >= default_cases,
    };
    let mut cases = 0;
    let mut accepted = 0;
    let mut failed = Vec::new();
    while failed.len() < MAX_FAILURES && !is_finished(cases) {
        let seed = first_seed + cases;
        let case_start = Instant::now();
        match catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))) {
            Ok(true) => accepted += 1,
            Ok(false) => {}
            Err(_) => failed.push(seed),
        }
        if case_start.elapsed().as_secs() > 2 {
            println!("FUZZ_SEED={seed} took {:.1?}", case_start.elapsed());
        }
        cases += 1;
    }
    println!("{cases} cases, of which {accepted} were accepted");
    assert!(
        failed.is_empty(),
        "these values of FUZZ_SEED fail: {failed:?}"
    );
    assert!(
        (cases / 200..cases - cases / 200).contains(&accepted),
        "the cases must reach both outcomes"
    );
}

/// Prints the input of a case that panics.
struct ShownOnPanic<T: std::fmt::Display>(T);

impl<T: std::fmt::Display> Drop for ShownOnPanic<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("the input was {}", self.0);
        }
    }
}
