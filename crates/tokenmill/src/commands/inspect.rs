//! `plan` and `check`. Both take all of `serve`'s flags, so that a command line can be tried by changing one word.

use clap::Args;
use serde_json::json;

use super::serve::Serve;
use crate::{Outcome, Reported, terminal};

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

impl Plan {
    pub fn run(self) -> Outcome {
        let report = engine::plan(&self.serve.engine.options()?).inspect_err(|error| {
            if self.json {
                terminal::print(format_args!(
                    "{:#}\n",
                    json!({"fits": false, "error": {"code": error.code, "message": error.message}})
                ));
            }
        })?;
        terminal::print(if self.json { format!("{:#}\n", report.json()) } else { report.to_string() });
        if report.fits() { Ok(()) } else { Err(Reported.into()) }
    }
}

impl Check {
    pub fn run(self) -> Outcome {
        let check = engine::Check::run(&self.serve.engine.options()?, self.deep);
        terminal::print(if self.json { format!("{:#}\n", check.json()) } else { check.to_string() });
        if check.is_ok() { Ok(()) } else { Err(Reported.into()) }
    }
}
