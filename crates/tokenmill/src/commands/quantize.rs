//! `quantize`: writes a quantized checkpoint.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use lab::{Quantize, Recipe};

use crate::flags::{SourceFlags, TuningFlags};
use crate::{CommandResult, terminal};

#[derive(Args)]
pub struct QuantizeArgs {
    /// The quantization recipe
    #[arg(long, value_parser = recipe_parser())]
    recipe: Recipe,
    /// The folder to write
    #[arg(long, short, value_name = "DIR")]
    output: PathBuf,
    /// Overwrite a model in the output folder
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    tuning: TuningFlags,
}

fn recipe_parser() -> impl TypedValueParser<Value = Recipe> {
    let names = Recipe::ALL.map(|recipe| recipe.name);
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Recipe>())
}

impl QuantizeArgs {
    pub fn run(self) -> CommandResult {
        let job = Quantize {
            model: self.source.options(),
            recipe: self.recipe,
            tuning: self.tuning.tuning(&[self.recipe]),
            output: self.output,
            force: self.force,
        };
        let report = job.run(&terminal::show_progress)?;
        if self.json {
            terminal::print_json(&report.json());
        } else {
            terminal::print(report);
        }
        Ok(())
    }
}
