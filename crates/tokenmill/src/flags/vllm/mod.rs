//! Tables of the vLLM flags and environment variables that tokenmill recognizes but does not
//! implement. `docs/vllm-flags.md` is generated from them.

mod conditions;
mod ignored;
mod refused;
pub mod substitutes;
mod variables;

use conditions::Condition;
pub use ignored::IGNORED_FLAGS;
pub use refused::REFUSED_FLAGS;
pub use variables::{REFUSED_VARIABLES, SUPPORTED_VARIABLES};

/// Flags that are ignored or refused for the same reason.
pub struct FlagGroup {
    /// Follows "--flag has no effect: " or "--flag is not supported: ".
    pub reason: &'static str,
    pub flags: &'static [VllmFlag],
}

pub struct VllmFlag {
    /// Without the leading `--`.
    pub name: &'static str,
    /// With its dash, as in `-cc`.
    pub short: Option<&'static str>,
    pub arity: Arity,
    /// Values with which a refused flag is still accepted, because they ask for the default.
    pub accepted_values: &'static [&'static str],
    /// A refused flag is accepted too if this holds.
    pub condition: Option<&'static Condition>,
}

#[derive(Clone, Copy)]
pub enum Arity {
    /// `--flag` or `--no-flag`.
    Switch,
    /// As `Switch`, or `--flag VALUE`.
    SwitchOrValue,
    /// `--flag VALUE`.
    Value,
    /// `--flag` and any number of values.
    List,
}

/// All ignored and refused flags.
pub fn flags() -> impl Iterator<Item = &'static VllmFlag> {
    let groups = IGNORED_FLAGS.iter().chain(REFUSED_FLAGS);
    groups.flat_map(|group| group.flags)
}

const fn switch(name: &'static str) -> VllmFlag {
    VllmFlag::new(name, Arity::Switch)
}

const fn switch_or_value(name: &'static str) -> VllmFlag {
    VllmFlag::new(name, Arity::SwitchOrValue)
}

const fn value(name: &'static str) -> VllmFlag {
    VllmFlag::new(name, Arity::Value)
}

const fn list(name: &'static str) -> VllmFlag {
    VllmFlag::new(name, Arity::List)
}

impl VllmFlag {
    const fn new(name: &'static str, arity: Arity) -> Self {
        Self {
            name,
            short: None,
            arity,
            accepted_values: &[],
            condition: None,
        }
    }

    const fn short(mut self, short: &'static str) -> Self {
        self.short = Some(short);
        self
    }

    const fn unless(mut self, accepted_values: &'static [&'static str]) -> Self {
        self.accepted_values = accepted_values;
        self
    }

    const fn accepted_if(mut self, condition: &'static Condition) -> Self {
        self.condition = Some(condition);
        self
    }

    /// The name that turns a switch off.
    pub fn negated_name(&self) -> Option<String> {
        match self.arity {
            Arity::Switch | Arity::SwitchOrValue => Some(format!("no-{}", self.name)),
            Arity::Value | Arity::List => None,
        }
    }
}
