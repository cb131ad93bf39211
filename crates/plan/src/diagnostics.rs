//! What is wrong with a model or a command line, or worth knowing about it.

use ops::{Error, Result};
use serde_json::{Value, json};

/// Faults of one kind that are listed before the rest are only counted.
const MOST_ALIKE: usize = 8;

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

impl Diagnostics {
    pub fn add(&mut self, severity: Severity, diagnostics: impl IntoIterator<Item = Error>) {
        let mut groups: Vec<(Vec<Error>, usize)> = Vec::new();
        for finding in diagnostics {
            match groups
                .iter_mut()
                .find(|(listed, _)| listed[0].code == finding.code)
            {
                None => groups.push((vec![finding], 0)),
                Some((listed, _)) if listed.contains(&finding) => {}
                Some((listed, _)) if listed.len() < MOST_ALIKE => listed.push(finding),
                Some((_, more)) => *more += 1,
            }
        }
        for (listed, more) in groups {
            let rest = (more > 0)
                .then(|| Error::new(listed[0].code, format!("and {more} more of that kind")));
            self.0.extend(
                listed
                    .into_iter()
                    .chain(rest)
                    .map(|finding| (severity, finding)),
            );
        }
    }

    /// Keeps the error, if there is one.
    pub fn attempt<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome
            .map_err(|error| self.add(Severity::Error, [error]))
            .ok()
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

    /// Logs and forgets all but the errors. Returns those as one, or else `value`, which only an
    /// error leaves absent.
    pub fn settle<T>(&mut self, value: Option<T>) -> Result<T> {
        for (severity, finding) in self
            .0
            .extract_if(.., |(severity, _)| *severity != Severity::Error)
        {
            if severity == Severity::Warning {
                tracing::warn!("{finding}")
            } else {
                tracing::info!("notice: {finding}")
            }
        }
        let messages: Vec<_> = self.errors().map(|error| error.message.as_str()).collect();
        let code = self.errors().next().map_or("internal", |first| first.code);
        value
            .filter(|_| messages.is_empty())
            .ok_or_else(|| Error::new(code, messages.join("\nerror: ")))
    }

    pub fn json(&self) -> Value {
        self.iter().map(|(severity, Error { code, message })| json!({"severity": severity.name(), "code": code, "message": message})).collect()
    }
}
