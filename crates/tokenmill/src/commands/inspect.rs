//! `plan` and `check`. Both take all of `serve`'s flags, so that a command line can be tried by
//! changing one word.

use std::ffi::OsString;

use clap::Args;
use engine::Error;
use serde_json::json;

use super::serve::ServeArgs;
use crate::{AlreadyReported, CommandResult, flags, terminal};

#[derive(Args)]
pub struct PlanArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    serve: ServeArgs,
}

#[derive(Args)]
pub struct CheckArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also read and check every weight
    #[arg(long)]
    deep: bool,
    #[command(flatten)]
    serve: ServeArgs,
}

fn print_failed_plan(Error { code, message }: &Error) {
    let error = json!({"code": code, "message": message});
    terminal::print_json(&json!({"fits": false, "error": error}));
}

fn print_failed_check(Error { code, message }: &Error) {
    let finding = json!({"severity": "error", "code": code, "message": message});
    terminal::print_json(&json!({"ok": false, "groups": [], "findings": [finding]}));
}

/// `plan --json` and `check --json` print JSON even if the command line does not parse.
pub fn print_flag_error_as_json(args: &[OsString], error: &(dyn std::error::Error + 'static)) {
    let is_help = error
        .downcast_ref::<clap::Error>()
        .is_some_and(|usage| !usage.use_stderr());
    if is_help || !args.iter().any(|arg| arg == "--json") {
        return;
    }
    let error = match error.downcast_ref::<Error>() {
        Some(error) => error.clone(),
        None => Error::new("bad-flag", flags::error_message(error)),
    };
    match args.get(1).and_then(|arg| arg.to_str()) {
        Some("plan") => print_failed_plan(&error),
        Some("check") => print_failed_check(&error),
        _ => {}
    }
}

impl PlanArgs {
    pub fn run(self) -> CommandResult {
        let options = self.serve.engine.options();
        let report = options.and_then(|options| plan::plan_before_exit(&options));
        if self.json
            && let Err(error) = &report
        {
            print_failed_plan(error);
        }
        let report = report?;
        if self.json {
            terminal::print_json(&report.json());
        } else {
            terminal::print(&report);
        }
        if report.fits() {
            Ok(())
        } else {
            Err(AlreadyReported.into())
        }
    }
}

impl CheckArgs {
    pub fn run(self) -> CommandResult {
        let options = self.serve.engine.options();
        if self.json
            && let Err(error) = &options
        {
            print_failed_check(error);
        }
        let check = plan::Check::run(&options?, self.deep);
        if self.json {
            terminal::print_json(&check.json());
        } else {
            terminal::print(&check);
        }
        if check.is_ok() {
            Ok(())
        } else {
            Err(AlreadyReported.into())
        }
    }
}
