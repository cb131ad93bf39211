//! `bench gaps`: inter-token latency (ITL) of decoding requests while long prompts are prefilled.

use std::fmt;
use std::sync::mpsc;
use std::time::Instant;

use engine::{Engine, Error, Params, Result};
use fastrand::Rng;

use super::stats::percentile;
use super::workload::random_tokens;

const STREAM_INPUT_LEN: usize = 8;

pub struct GapBench {
    pub num_streams: usize,
    pub num_prompts: usize,
    pub input_len: usize,
}

pub struct GapReport {
    itl_seconds: Vec<f64>,
    prompt_tokens_per_second: f64,
}

impl GapBench {
    /// Starts the streams, and then sends the prompts one after another. Every gap between a
    /// stream's tokens counts, until the last prompt is done.
    pub fn run(&self, engine: &Engine) -> Result<GapReport> {
        let mut rng = Rng::with_seed(0);
        let vocab_size = engine.vocabulary() as u32;
        let mut random_requests = |count: usize, len: usize, params: &Params| {
            let prompts: Vec<_> = (0..count)
                .map(|_| random_tokens(len, vocab_size, &mut rng))
                .collect();
            engine
                .requests(prompts, params)
                .map_err(|invalid| Error::new("bad-flag", invalid.message))
        };
        let decode = Params {
            stream: true,
            ignore_eos: true,
            ..Params::default()
        };
        let prefill = Params {
            max_tokens: Some(1),
            ignore_eos: true,
            ..Params::default()
        };

        let (sender, token_times) = mpsc::channel();
        let streams = random_requests(self.num_streams, STREAM_INPUT_LEN, &decode)?;
        let running = engine.submit(streams, move |output| {
            sender.send((output.index, Instant::now())).ok();
        });
        // Wait until the streams decode.
        token_times.recv().ok();
        let start = Instant::now();
        for _ in 0..self.num_prompts {
            engine.run(random_requests(1, self.input_len, &prefill)?, drop)?;
        }
        let prompt_tokens = self.num_prompts * self.input_len;
        let prompt_tokens_per_second = prompt_tokens as f64 / start.elapsed().as_secs_f64();
        // Aborts the streams, which closes the channel.
        drop(running);

        let mut last_token_time = vec![None; self.num_streams];
        let mut itl_seconds = Vec::new();
        for (stream, time) in token_times {
            if let Some(previous) = last_token_time[stream].replace(time) {
                itl_seconds.push((time - previous).as_secs_f64());
            }
        }
        if itl_seconds.is_empty() {
            return Err(Error::new(
                "bad-flag",
                "no stream gave two tokens; raise --max-model-len",
            ));
        }
        Ok(GapReport {
            itl_seconds,
            prompt_tokens_per_second,
        })
    }
}

impl fmt::Display for GapReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let itl_ms = |percent| 1000.0 * percentile(&self.itl_seconds, percent);
        writeln!(
            f,
            "Gaps between tokens: median {:.0} ms, 99th percentile {:.0} ms, longest {:.0} ms",
            itl_ms(50.0),
            itl_ms(99.0),
            itl_ms(100.0)
        )?;
        writeln!(
            f,
            "Prompts meanwhile: {:.0} tokens/s",
            self.prompt_tokens_per_second
        )
    }
}
