//! The log: a line for each event on standard error, as text or as JSON, without the secrets in
//! URLs.

mod queue;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::queue::{FlushOnDrop, never_block};
use checkpoint::redact;
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// The log starts before the flags are read, since reading them may log.
static IS_JSON: AtomicBool = AtomicBool::new(false);

struct Lines;

struct JsonLine(Value);

impl Visit for JsonLine {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0[field.name()] = redact(&format!("{value:?}")).into();
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.0[field.name()] = redact(value).into();
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0[field.name()] = value.into();
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, F: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, F> for Lines
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = match *event.metadata().level() {
            Level::ERROR => "error",
            Level::WARN => "warning",
            _ => "info",
        };
        if IS_JSON.load(Ordering::Relaxed) {
            let mut line =
                JsonLine(json!({"time": format!("{:.3}", jiff::Timestamp::now()), "level": level}));
            event.record(&mut line);
            return writeln!(writer, "{}", line.0);
        }
        if level != "info" {
            write!(writer, "{level}: ")?;
        }
        let mut fields = String::new();
        context.format_fields(Writer::new(&mut fields), event)?;
        writeln!(writer, "{}", redact(&fields))
    }
}

/// Does nothing if the process already has a log.
pub fn start() {
    let level = match std::env::var("VLLM_LOGGING_LEVEL")
        .unwrap_or_default()
        .to_uppercase()
        .as_str()
    {
        "WARNING" | "WARN" => Level::WARN,
        "ERROR" | "CRITICAL" => Level::ERROR,
        // Every rank would give the same notices.
        _ if cluster::is_follower() => Level::ERROR,
        _ => Level::INFO,
    };
    let log = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(|| queue::Sink)
        .log_internal_errors(false);
    log.event_format(Lines).try_init().ok();
}

pub fn use_json() {
    IS_JSON.store(true, Ordering::Relaxed);
}
