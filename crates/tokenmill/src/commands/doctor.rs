//! `doctor`: describes the machine, and checks its GPUs.

use clap::Args;

use crate::flags::values::count;
use crate::{AlreadyReported, CommandResult, flags, terminal};

#[derive(Args)]
pub struct DoctorArgs {
    /// Check only the kernels whose names contain this. May be repeated
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Check the kernels, and do not time them
    #[arg(long)]
    no_bench: bool,
    /// The hidden size to time the kernels at
    #[arg(long, value_name = "N", default_value_t = 4096)]
    #[arg(value_parser = count::<16384>, conflicts_with = "no_bench")]
    bench_width: usize,
    /// Only compile the kernels, for these GPU architectures, and fail if one spills registers.
    /// Needs no GPU
    #[arg(long, value_name = "sm_80,…", value_delimiter = ',')]
    #[arg(conflicts_with_all = ["no_bench", "bench_width"])]
    compile_for: Vec<String>,
}

impl DoctorArgs {
    pub fn run(self) -> CommandResult {
        let bench_hidden_size = (!self.no_bench).then_some(self.bench_width.next_multiple_of(128));
        let doctor = lab::doctor::Doctor {
            cache: flags::weight_cache()?,
            kernel_filters: self.kernel,
            bench_hidden_size,
        };
        let print_line = &mut |line| terminal::print(format_args!("{line}\n"));
        let passed = if self.compile_for.is_empty() {
            doctor.check_machine(print_line)
        } else {
            doctor.compile_for(&self.compile_for, print_line)
        };
        if passed? {
            Ok(())
        } else {
            Err(AlreadyReported.into())
        }
    }
}
