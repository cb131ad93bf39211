//! Progress bars and standard output.

use std::fmt;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use ops::Bytes;

/// The status that a shell reports for a process that SIGPIPE killed.
const EXIT_BROKEN_PIPE: i32 = 141;
/// The time between progress lines when there is no terminal.
const LOG_INTERVAL: Duration = Duration::from_secs(20);

/// Writes to standard output and flushes. If the reader has closed the pipe, as `head` does, the
/// process exits quietly.
pub fn print(text: impl fmt::Display) {
    let mut out = std::io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Ok(()) => {}
        Err(cause) if cause.kind() == ErrorKind::BrokenPipe => std::process::exit(EXIT_BROKEN_PIPE),
        Err(cause) => {
            tracing::error!("cannot write to standard output: {cause}");
            std::process::exit(1)
        }
    }
}

/// Prints a command's report as indented JSON.
pub fn print_json(json: &serde_json::Value) {
    print(format_args!("{json:#}\n"));
}

/// Prints generated text. On a terminal, control characters are removed, so that the model cannot
/// send escape sequences.
pub fn print_generated(text: &str) {
    if std::io::stdout().is_terminal() {
        let is_unsafe = |c: char| c.is_control() && !matches!(c, '\n' | '\t');
        print(text.replace(is_unsafe, ""));
    } else {
        print(text);
    }
}

fn new_bar(total: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or(ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style)
}

/// Shows a download as a progress bar, or as one log line when there is no terminal.
pub fn show_download(file: &str, done: u64, total: u64) {
    static CURRENT: Mutex<Option<ProgressBar>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let bar = current.get_or_insert_with(|| {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        let bar = new_bar(total, template).with_position(done);
        if bar.is_hidden() {
            tracing::info!("downloading {file} ({})", Bytes(total));
        }
        bar.with_message(file.escape_debug().to_string())
    });
    bar.set_position(done);
    if done >= total {
        bar.finish();
        *current = None;
    }
}

struct StepProgress {
    bar: ProgressBar,
    last_logged: Instant,
}

/// Shows a step of a long job as a progress bar, or as periodic log lines when there is no
/// terminal.
pub fn show_progress(step: &str, done: usize, total: usize) {
    static CURRENT: Mutex<Option<StepProgress>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let step = step.escape_debug().to_string();
    current.take_if(|progress| progress.bar.message() != step);
    let progress = current.get_or_insert_with(|| {
        let bar = new_bar(total as u64, "{msg} {wide_bar} {percent}% {eta}");
        if bar.is_hidden() {
            tracing::info!("{step}");
        }
        StepProgress {
            bar: bar.with_message(step.clone()),
            last_logged: Instant::now(),
        }
    });
    progress.bar.set_position(done as u64);
    if done >= total {
        *current = None;
    } else if progress.bar.is_hidden() && progress.last_logged.elapsed() > LOG_INTERVAL {
        progress.last_logged = Instant::now();
        tracing::info!("{step}: {}%", 100 * done / total);
    }
}
