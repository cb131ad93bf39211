use clap::Args;

use crate::flags::values::count;
use crate::{Outcome, Reported, flags, terminal};

#[derive(Args)]
pub struct Doctor {
    /// Check only the kernels whose names contain this; it may be repeated
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Check the kernels, and do not time them
    #[arg(long)]
    no_bench: bool,
    /// The width of the model whose kernels are timed
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = count::<16384>, conflicts_with = "no_bench")]
    bench_width: usize,
    /// Only compile the kernels, for GPUs that need not be here, and fail if one spills registers
    #[arg(long, value_name = "sm_80,…", value_delimiter = ',', conflicts_with_all = ["no_bench", "bench_width"])]
    compile_for: Vec<String>,
}

impl Doctor {
    pub fn run(self) -> Outcome {
        let timed_width = (!self.no_bench).then_some(self.bench_width.next_multiple_of(128));
        let doctor = lab::doctor::Doctor {
            cache: flags::weight_cache()?,
            kernels: self.kernel,
            timed_width,
        };
        let say = &mut |line| terminal::print(format_args!("{line}\n"));
        let is_well = if self.compile_for.is_empty() {
            doctor.examine(say)
        } else {
            doctor.assemble(&self.compile_for, say)
        };
        if is_well? {
            Ok(())
        } else {
            Err(Reported.into())
        }
    }
}
