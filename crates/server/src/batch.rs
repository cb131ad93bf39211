//! OpenAI's batch files, for `run-batch`. Each line goes through the server's own routes, and fails
//! alone.

mod input;
mod line;
mod resume;

use std::collections::HashSet;
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::Router;
use engine::Engine;
use futures_util::{Stream, StreamExt, stream};
use output::{Inputs, OutputFile, Start, Writer};
use tokio::sync::Semaphore;

use self::input::BatchInput;
use self::line::{BatchLine, LineResult};
use self::resume::{Fingerprinter, SavedResults};
use crate::app::{self, AppState, Settings};
use crate::routes;

/// Results are written in order, so those after a slow line count among these.
const MAX_LINES_IN_FLIGHT: usize = 2048;
const MAX_BYTES_IN_FLIGHT: usize = 256 << 20;
/// The lines in flight may also fill at most the requests' memory divided by this.
const IN_FLIGHT_DIVISOR: usize = 16;

pub struct BatchFile {
    input: BatchInput,
    output: OutputFile,
    output_path: PathBuf,
}

pub struct BatchSummary {
    pub lines: usize,
    pub failed: usize,
}

/// Writes a run's results.
struct ResultWriter {
    writer: Writer,
    summary: BatchSummary,
    first_error: Option<String>,
    /// Whether finishing would replace successful results of an earlier run.
    replaces_successes: bool,
}

impl BatchFile {
    /// Opens both files and erases nothing, so that a mistake shows before the model is loaded.
    pub fn open(input_path: &Path, output_path: &Path, inputs: Inputs) -> Result<Self, String> {
        let inputs = inputs.with([input_path.into()]);
        let output = OutputFile::claim(output_path, resume::RESULTS, &inputs)
            .map_err(|error| error.message)?;
        Ok(Self {
            input: BatchInput::open(input_path)?,
            output,
            output_path: output_path.into(),
        })
    }

    /// Writes a result for each line that is not blank, in order and as soon as it can. `progress`
    /// is told how many. It resumes an interrupted run that had the same `setup`. Fails if every
    /// line does.
    pub fn run(
        mut self,
        engine: Engine,
        settings: Settings,
        setup: &str,
        progress: impl Fn(usize),
    ) -> Result<BatchSummary, String> {
        let fingerprinter = Fingerprinter::new(setup);
        let max_line_bytes = settings.max_body_bytes;
        let (start, saved) = self.find_saved_results(fingerprinter, max_line_bytes)?;
        let mut writer = ResultWriter::new(self.output, &self.output_path, start, &saved)?;

        let pool_bytes = engine.plan().request_bytes() as usize;
        let max_bytes = MAX_BYTES_IN_FLIGHT.min(pool_bytes / IN_FLIGHT_DIVISOR);
        let settings = Settings {
            max_requests: MAX_LINES_IN_FLIGHT,
            stores_responses: false,
            ..settings
        };
        let router = routes::router(Arc::new(AppState::new(engine, settings)));
        let mut custom_ids = HashSet::new();
        // Lines that have their results are still parsed, so that no later line can take their
        // custom_id.
        let lines = self.input.lines(max_line_bytes).map(|line| {
            let line = line.map_err(|cause| cause.to_string())?;
            Ok(BatchLine::parse(line, fingerprinter, &mut custom_ids))
        });
        let results = run_lines(lines.skip(saved.lines), router, max_bytes);
        let runtime = app::runtime().map_err(|cause| cause.to_string())?;
        runtime.block_on(writer.write_all(results, progress))?;
        writer.finish(&self.output_path)
    }

    fn find_saved_results(
        &mut self,
        fingerprinter: Fingerprinter,
        max_line_bytes: usize,
    ) -> Result<(Start, SavedResults), String> {
        let path = self.output_path.display();
        let mut find = |file: &mut dyn BufRead| {
            let saved = self.input.peek(|input| {
                let lines = input.lines(max_line_bytes);
                SavedResults::find(
                    file,
                    lines.map(|line| Ok(fingerprinter.fingerprint(&line?))),
                )
            });
            saved.map_err(|cause| format!("cannot go on from {path}: {cause}"))
        };
        let in_file = match self.output.earlier() {
            Some(mut file) => find(&mut file)?,
            None => SavedResults::default(),
        };
        let in_draft = match self.output.unfinished() {
            Some(mut file) => find(&mut file)?,
            None => SavedResults::default(),
        };
        Ok(SavedResults::choose(in_file, in_draft))
    }
}

/// Runs lines concurrently, with at most `max_bytes` of them in flight. The results are in order.
fn run_lines(
    lines: impl Iterator<Item = Result<BatchLine, String>>,
    router: Router,
    max_bytes: usize,
) -> impl Stream<Item = Result<LineResult, String>> {
    let in_flight = Arc::new(Semaphore::new(max_bytes));
    let bytes_per_sequence = max_bytes / MAX_LINES_IN_FLIGHT;
    let tasks = stream::iter(lines).then(move |line| {
        let in_flight = in_flight.clone();
        let router = router.clone();
        async move {
            let line = line?;
            let bytes = line.cost(bytes_per_sequence).min(max_bytes);
            let permit = in_flight.acquire_many_owned(bytes as u32).await;
            Ok::<_, String>(tokio::spawn(async move {
                let _permit = permit;
                line.run(router).await
            }))
        }
    });
    tasks
        .map(|task| async { task?.await.map_err(|cause| cause.to_string()) })
        .buffered(MAX_LINES_IN_FLIGHT)
}

impl ResultWriter {
    fn new(
        output: OutputFile,
        path: &Path,
        start: Start,
        saved: &SavedResults,
    ) -> Result<Self, String> {
        let path = path.display();
        if saved.lines > 0 {
            let place = if matches!(start, Start::Draft(_)) {
                "the hidden file beside "
            } else {
                ""
            };
            let count = saved.lines;
            tracing::info!(
                "resuming after the {count} results of an earlier run, in {place}{path}"
            );
        }
        let is_in_place = matches!(start, Start::InPlace(_));
        let replaces_successes =
            !is_in_place && output.earlier().is_some_and(resume::has_successes);
        if replaces_successes {
            tracing::info!("{path} holds earlier results, which stay until this run has ended");
        }
        Ok(Self {
            writer: Writer::new(output, start).map_err(|error| error.message)?,
            summary: BatchSummary {
                lines: saved.lines,
                failed: saved.failed,
            },
            first_error: None,
            replaces_successes,
        })
    }

    async fn write_all(
        &mut self,
        results: impl Stream<Item = Result<LineResult, String>>,
        progress: impl Fn(usize),
    ) -> Result<(), String> {
        let mut results = std::pin::pin!(results);
        while let Some(result) = results.next().await {
            let LineResult { json, error } = result?;
            if let Err(error) = self.writer.append((json + "\n").as_bytes()) {
                let count = self.summary.lines;
                return Err(format!(
                    "{error}. The same command goes on after result {count}"
                ));
            }
            self.summary.lines += 1;
            if let Some(message) = error {
                self.summary.failed += 1;
                self.first_error.get_or_insert(message);
            }
            progress(self.summary.lines);
        }
        Ok(())
    }

    fn finish(self, path: &Path) -> Result<BatchSummary, String> {
        let path = path.display();
        let summary = self.summary;
        let has_successes = summary.failed < summary.lines;
        let failure = match self.first_error {
            _ if summary.lines == 0 => "the input has no requests".into(),
            Some(cause) => format!("every line failed ({cause})"),
            None => "every line failed".into(),
        };
        if !has_successes && self.replaces_successes {
            self.writer.discard();
            return Err(format!("{failure}, so {path} keeps its earlier results"));
        }
        self.writer.finish().map_err(|error| error.message)?;
        if !has_successes && summary.lines > 0 {
            return Err(format!("{failure}; {path} has each line's error"));
        }
        Ok(summary)
    }
}
