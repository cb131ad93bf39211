//! Jinja as transformers sets it up for chat templates. MiniJinja has the language, and these
//! modules add what Jinja gets from Python.

mod arguments;
mod filters;
mod format;
mod json;
mod methods;
mod repr;
mod rewrite;
mod strings;
pub mod syntax;
#[cfg(test)]
mod tests;

use minijinja::value::{Serde, Value};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State};
pub use rewrite::prepare;

/// How many bytes minijinja charges one unit of fuel for.
pub const BYTES_PER_FUEL: usize = 64;

/// `fuel` bounds a rendering's time and memory: one unit pays for an instruction, or for
/// [`BYTES_PER_FUEL`] bytes.
pub fn environment(fuel: u64) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(syntax::config()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_fuel(Some(fuel));
    environment.set_formatter(|out, state, value| Ok(out.write_str(&repr::str(state, value)?)?));
    environment.set_unknown_method_callback(methods::call);
    filters::register(&mut environment);
    environment.add_filter("parse_json", parse_json);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(failure(message))
    });
    environment.add_function("strftime_now", |format: &str| {
        // Python's `now()` has no time zone.
        let format = format.replace("%Z", "").replace("%z", "");
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    Ok(environment)
}

/// For Mistral's chat formats. Anything but a text that holds JSON stays as it is.
fn parse_json(value: Value) -> Value {
    match value.as_str().map(checkpoint::parse_counted_json) {
        Some(Ok(json)) => Value::from(Serde(json)),
        _ => value,
    }
}

fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// Fails if the remaining fuel could not pay for a result of this size. Call it before building
/// one that may be much larger than its inputs.
fn ensure_fuel(state: &State, bytes: usize) -> Result<(), Error> {
    match state.fuel_levels() {
        Some((_, remaining)) if (bytes / BYTES_PER_FUEL) as u64 > remaining => {
            Err(ErrorKind::OutOfFuel.into())
        }
        _ => Ok(()),
    }
}
