//! Damaged input to each parser that is ours gives an error or a right result, and never a panic.
//!
//! `FUZZ_SECONDS` runs each for that long, and `FUZZ_SEED` starts from another case, such as one
//! that failed.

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

/// `case` says whether its input was accepted. A run that never reaches one of the outcomes tests
/// too little.
fn fuzz(usual_cases: u64, mut case: impl FnMut(&mut Rng) -> bool) {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    let first = setting("FUZZ_SEED").unwrap_or(0);
    let seconds = setting("FUZZ_SECONDS");
    let began = Instant::now();
    let mut cases = 0;
    let mut accepted = 0;
    let mut failed = Vec::new();
    while failed.len() < 20
        && seconds.map_or(cases < usual_cases, |seconds| {
            began.elapsed().as_secs() < seconds
        })
    {
        let seed = first + cases;
        let case_began = Instant::now();
        match catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))) {
            Ok(is_accepted) => accepted += u64::from(is_accepted),
            Err(_) => failed.push(seed),
        }
        if case_began.elapsed().as_secs() > 2 {
            println!("FUZZ_SEED={seed} took {:.1?}", case_began.elapsed());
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

struct ShownOnPanic<T: std::fmt::Display>(T);

impl<T: std::fmt::Display> Drop for ShownOnPanic<T> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("the input was {}", self.0);
        }
    }
}
