//! `plan` and `check`. Both take all of `serve`'s flags, so that a command line can be tried by
//! changing one word.

use std::ffi::OsString;

use clap::Args;
use engine::Error;
use serde_json::json;

use super::serve::Serve;
use crate::{Outcome, Reported, flags, terminal};

#[derive(Args)]
pub struct Plan {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serve: Serve,
}

#[derive(Args)]
pub struct Check {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also read every value
    #[arg(long)]
    deep: bool,
    #[command(flatten)]
    serve: Serve,
}

fn print_failed_plan(Error { code, message }: &Error) {
    terminal::print(format_args!(
        "{:#}\n",
        json!({"fits": false, "error": {"code": code, "message": message}})
    ));
}

fn print_failed_check(Error { code, message }: &Error) {
    let finding = json!({"severity": "error", "code": code, "message": message});
    terminal::print(format_args!(
        "{:#}\n",
        json!({"ok": false, "groups": [], "findings": [finding]})
    ));
}

/// A program that asks for JSON gets it also where the command line cannot be read.
pub fn refuse_flags(words: &[OsString], error: &(dyn std::error::Error + 'static)) {
    let is_help = error
        .downcast_ref::<clap::Error>()
        .is_some_and(|usage| !usage.use_stderr());
    if is_help || !words.iter().any(|word| word == "--json") {
        return;
    }
    let error = error
        .downcast_ref()
        .cloned()
        .unwrap_or_else(|| Error::new("bad-flag", flags::cause(error)));
    match words.get(1).and_then(|word| word.to_str()) {
        Some("plan") => print_failed_plan(&error),
        Some("check") => print_failed_check(&error),
        _ => {}
    }
}

impl Plan {
    pub fn run(self) -> Outcome {
        let report = self
            .serve
            .engine
            .options()
            .and_then(|options| plan::plan(&options));
        if let (true, Err(error)) = (self.json, &report) {
            print_failed_plan(error);
        }
        let report = report?;
        terminal::print(if self.json {
            format!("{:#}\n", report.json())
        } else {
            report.to_string()
        });
        if report.fits() {
            Ok(())
        } else {
            Err(Reported.into())
        }
    }
}

impl Check {
    pub fn run(self) -> Outcome {
        let options = self.serve.engine.options();
        if let (true, Err(error)) = (self.json, &options) {
            print_failed_check(error);
        }
        let check = plan::Check::run(&options?, self.deep);
        terminal::print(if self.json {
            format!("{:#}\n", check.json())
        } else {
            check.to_string()
        });
        if check.is_ok() {
            Ok(())
        } else {
            Err(Reported.into())
        }
    }
}
