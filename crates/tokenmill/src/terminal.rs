//! The log, progress bars and standard output.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use engine::Bytes;
use indicatif::{ProgressBar, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// One line an event, with no more before it than its severity.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static> FormatEvent<S, F> for Plain {
    fn format_event(&self, context: &FmtContext<'_, S, F>, mut writer: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        writer.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

pub fn start_log() {
    let level = match std::env::var("VLLM_LOGGING_LEVEL").unwrap_or_default().to_uppercase().as_str() {
        "WARNING" | "WARN" => Level::WARN,
        "ERROR" | "CRITICAL" => Level::ERROR,
        _ => Level::INFO,
    };
    let log = tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).log_internal_errors(false);
    log.event_format(Plain).init();
}

/// Writes to standard output at once. If its reader has gone, as `head` does, the process ends quietly.
pub fn print(text: impl fmt::Display) {
    let mut out = std::io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Ok(()) => {}
        Err(cause) if cause.kind() == std::io::ErrorKind::BrokenPipe => std::process::exit(141),
        Err(cause) => {
            tracing::error!("cannot write to standard output: {cause}");
            std::process::exit(1)
        }
    }
}

/// Prints a model's text. On a terminal, control characters that could steer it are left out.
pub fn print_generated(text: &str) {
    let is_terminal = std::io::stdout().is_terminal();
    print(text.replace(|letter: char| is_terminal && letter.is_control() && !matches!(letter, '\n' | '\t'), ""));
}

/// Shows a download as a bar, or as one line where there is no terminal.
pub fn show_download(file: &str, done: u64, len: u64) {
    static CURRENT: Mutex<Option<ProgressBar>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let bar = current.get_or_insert_with(|| {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::new(len).with_style(style.unwrap_or(ProgressStyle::default_bar())).with_position(done);
        if bar.is_hidden() {
            tracing::info!("downloading {file} ({})", Bytes(len));
        }
        bar.with_message(file.escape_debug().to_string())
    });
    bar.set_position(done);
    if done >= len {
        bar.finish();
        *current = None;
    }
}

/// Shows a step of a long job as a bar or, where there is no terminal, as a line now and then.
pub fn show_progress(step: &str, done: usize, all: usize) {
    const PAUSE: Duration = Duration::from_secs(20);
    static CURRENT: Mutex<Option<(ProgressBar, Instant)>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let step = step.escape_debug().to_string();
    current.take_if(|(bar, _)| bar.message() != step);
    let (bar, logged) = current.get_or_insert_with(|| {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}");
        let bar = ProgressBar::new(all as u64).with_style(style.unwrap_or(ProgressStyle::default_bar()));
        if bar.is_hidden() {
            tracing::info!("{step}");
        }
        (bar.with_message(step.clone()), Instant::now())
    });
    bar.set_position(done as u64);
    if done >= all {
        *current = None;
    } else if bar.is_hidden() && logged.elapsed() > PAUSE {
        *logged = Instant::now();
        tracing::info!("{step}: {}%", 100 * done / all);
    }
}
