//! The time between a stream's tokens while long prompts arrive.

use std::fmt;
use std::sync::mpsc;
use std::time::Instant;

use engine::{Engine, Error, Params, Result};

use crate::bench::percentile;

pub struct GapBench {
    pub streams: usize,
    pub prompts: usize,
    pub input_len: usize,
}

pub struct Gaps {
    gaps: Vec<f64>,
    prompt_tokens_a_second: f64,
}

impl GapBench {
    /// The streams start first. Then the prompts come one after another, and every gap until the
    /// last ends is counted.
    pub fn run(&self, engine: &Engine) -> Result<Gaps> {
        let mut random = fastrand::Rng::with_seed(0);
        let mut requests = |count: usize, len: usize, params: Params| {
            let prompts: Vec<Vec<u32>> = (0..count)
                .map(|_| {
                    (0..len)
                        .map(|_| random.u32(..engine.vocabulary() as u32))
                        .collect()
                })
                .collect();
            engine
                .requests(
                    prompts,
                    &Params {
                        ignore_eos: true,
                        ..params
                    },
                )
                .map_err(|invalid| Error::new("bad-flag", invalid.message))
        };
        let (sender, arrivals) = mpsc::channel();
        let streams = requests(
            self.streams,
            8,
            Params {
                stream: true,
                ..Params::default()
            },
        )?;
        let ticket = engine.submit(streams, move |output| {
            _ = sender.send((output.index, Instant::now()))
        });
        arrivals.recv().ok();
        let began = Instant::now();
        for _ in 0..self.prompts {
            engine.run(
                requests(
                    1,
                    self.input_len,
                    Params {
                        max_tokens: Some(1),
                        ..Params::default()
                    },
                )?,
                drop,
            )?;
        }
        let prompt_tokens_a_second =
            (self.prompts * self.input_len) as f64 / began.elapsed().as_secs_f64();
        drop(ticket);
        let mut latest = vec![None; self.streams];
        let gaps: Vec<_> = arrivals
            .iter()
            .filter_map(|(stream, time)| Some((time - latest[stream].replace(time)?).as_secs_f64()))
            .collect();
        if gaps.is_empty() {
            return Err(Error::new(
                "bad-flag",
                "no stream gave two tokens; raise --max-model-len",
            ));
        }
        Ok(Gaps {
            gaps,
            prompt_tokens_a_second,
        })
    }
}

impl fmt::Display for Gaps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, high, longest] =
            [50, 99, 100].map(|percent| 1000.0 * percentile(&self.gaps, percent));
        writeln!(
            f,
            "Gaps between tokens: median {median:.0} ms, 99th percentile {high:.0} ms, longest \
             {longest:.0} ms"
        )?;
        writeln!(
            f,
            "Prompts meanwhile: {:.0} tokens/s",
            self.prompt_tokens_a_second
        )
    }
}
