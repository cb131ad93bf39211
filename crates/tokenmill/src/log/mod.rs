//! Logging: one line for each event on standard error, as text or JSON, with the secrets in URLs
//! redacted.

mod queue;

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

pub use self::queue::{FlushOnDrop, start_writer_thread};
use checkpoint::redact;
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::util::SubscriberInitExt;

/// The log starts before the flags are read, since reading them may log.
static IS_JSON: AtomicBool = AtomicBool::new(false);

/// `tracing-subscriber`'s JSON formatter has no hook to redact a field, and fixes the names of the
/// time and the levels, so both formats are written here.
struct LineFormatter;

/// Collects an event's fields into a JSON object.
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

impl<S, F> FormatEvent<S, F> for LineFormatter
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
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
            Level::DEBUG => "debug",
            _ => "info",
        };
        if IS_JSON.load(Ordering::Relaxed) {
            let time = format!("{:.3}", jiff::Timestamp::now());
            let mut line = JsonLine(json!({"time": time, "level": level}));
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

/// Does nothing if the process already has a subscriber.
pub fn start() {
    let requested = std::env::var("VLLM_LOGGING_LEVEL").unwrap_or_default();
    let level = match requested.to_uppercase().as_str() {
        "WARNING" | "WARN" => Level::WARN,
        "ERROR" | "CRITICAL" => Level::ERROR,
        // Every rank would give the same notices.
        _ if cluster::is_follower() => Level::ERROR,
        _ => Level::INFO,
    };
    // The libraries' own debugging is of no use here.
    let mut filter = Targets::new().with_default(level);
    if requested.eq_ignore_ascii_case("DEBUG") {
        filter = filter.with_target("tokenmill_engine", Level::DEBUG);
    }
    tracing_subscriber::fmt()
        .with_max_level(Level::DEBUG)
        .with_writer(|| queue::LogWriter)
        .log_internal_errors(false)
        .event_format(LineFormatter)
        .finish()
        .with(filter)
        .try_init()
        .ok();
}

pub fn use_json() {
    IS_JSON.store(true, Ordering::Relaxed);
}
