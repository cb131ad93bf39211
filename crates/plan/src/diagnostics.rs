//! Errors, warnings and notices about a model or a command line, collected to be shown together.

use ops::{Error, Result};
use serde_json::{Value, json};

/// Further diagnostics with the same code are only counted.
const MAX_LISTED_PER_CODE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Error,
    Warning,
    Notice,
}

impl Severity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Error => "error",
            Self::Warning => "warning",
            Self::Notice => "notice",
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Diagnostics(Vec<(Severity, Error)>);

/// Diagnostics that have the same code.
struct CodeGroup {
    code: &'static str,
    listed: Vec<Error>,
    num_omitted: usize,
}

impl Diagnostics {
    pub fn error(&mut self, error: Error) {
        self.0.push((Severity::Error, error));
    }

    pub fn warning(&mut self, warning: Error) {
        self.0.push((Severity::Warning, warning));
    }

    pub fn notice(&mut self, notice: Error) {
        self.0.push((Severity::Notice, notice));
    }

    /// Adds several diagnostics, grouped by code and without duplicates.
    pub fn add(&mut self, severity: Severity, diagnostics: impl IntoIterator<Item = Error>) {
        let mut groups: Vec<CodeGroup> = Vec::new();
        for diagnostic in diagnostics {
            match groups
                .iter_mut()
                .find(|group| group.code == diagnostic.code)
            {
                None => groups.push(CodeGroup {
                    code: diagnostic.code,
                    listed: vec![diagnostic],
                    num_omitted: 0,
                }),
                Some(group) if group.listed.contains(&diagnostic) => {}
                Some(group) if group.listed.len() < MAX_LISTED_PER_CODE => {
                    group.listed.push(diagnostic)
                }
                Some(group) => group.num_omitted += 1,
            }
        }
        for group in groups {
            for diagnostic in group.listed {
                self.0.push((severity, diagnostic));
            }
            if group.num_omitted > 0 {
                let message = format!("and {} more of that kind", group.num_omitted);
                self.0.push((severity, Error::new(group.code, message)));
            }
        }
    }

    /// Records the error, if there is one.
    pub fn attempt<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.error(error)).ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = &(Severity, Error)> {
        self.0.iter()
    }

    fn errors(&self) -> impl Iterator<Item = &Error> {
        self.0
            .iter()
            .filter(|(severity, _)| *severity == Severity::Error)
            .map(|(_, error)| error)
    }

    pub fn is_ok(&self) -> bool {
        self.errors().next().is_none()
    }

    /// Logs and removes the warnings and notices. Returns the errors joined into one, or else
    /// `value`, which may be `None` only after an error.
    pub fn into_result<T>(&mut self, value: Option<T>) -> Result<T> {
        for (severity, diagnostic) in self
            .0
            .extract_if(.., |(severity, _)| *severity != Severity::Error)
        {
            if severity == Severity::Warning {
                tracing::warn!("{diagnostic}")
            } else {
                tracing::info!("notice: {diagnostic}")
            }
        }
        let messages: Vec<_> = self.errors().map(|error| error.message.as_str()).collect();
        let code = self.errors().next().map_or("internal", |first| first.code);
        value
            .filter(|_| messages.is_empty())
            .ok_or_else(|| Error::new(code, messages.join("\nerror: ")))
    }

    pub fn json(&self) -> Value {
        let to_json = |(severity, error): &(Severity, Error)| {
            json!({
                "severity": severity.name(),
                "code": error.code,
                "message": error.message,
            })
        };
        self.iter().map(to_json).collect()
    }
}
