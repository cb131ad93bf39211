//! Progress bars and standard output.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use ops::Bytes;

/// Writes to standard output at once. If its reader has gone, as `head` does, the process ends
/// quietly.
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
    print(text.replace(
        |letter: char| is_terminal && letter.is_control() && !matches!(letter, '\n' | '\t'),
        "",
    ));
}

/// Shows a download as a bar, or as one line where there is no terminal.
pub fn show_download(file: &str, done: u64, len: u64) {
    static CURRENT: Mutex<Option<ProgressBar>> = Mutex::new(None);
    let mut current = CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
    let bar = current.get_or_insert_with(|| {
        let style = ProgressStyle::with_template(
            "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
        );
        let bar = ProgressBar::new(len)
            .with_style(style.unwrap_or(ProgressStyle::default_bar()))
            .with_position(done);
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
        let bar =
            ProgressBar::new(all as u64).with_style(style.unwrap_or(ProgressStyle::default_bar()));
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
