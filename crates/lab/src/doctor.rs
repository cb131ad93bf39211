//! `doctor`: describes the machine, checks the CUDA kernels against the CPU's, and times them.

use config::{HostMemory, machine};
use cpu::Level;
use cuda::{Gpu, Library, Program, Timing};
use executor::{gpu_settings, reference};
use ops::{Bytes, Result, bail};
use weight_cache::WeightCache;

pub struct Doctor {
    pub cache: Option<WeightCache>,
    /// Only kernels whose names contain one of these are checked. Empty means all.
    pub kernel_filters: Vec<String>,
    /// The hidden size to time the kernels at. `None` skips the timing.
    pub bench_hidden_size: Option<usize>,
}

/// Receives the report, one line at a time.
type PrintLine<'a> = &'a mut dyn FnMut(String);

fn status(passed: bool) -> &'static str {
    if passed { "ok  " } else { "FAIL" }
}

impl Doctor {
    fn programs(&self) -> Result<Vec<Program>> {
        let mut programs = cuda::representative_programs();
        let names: Vec<_> = programs.iter().map(Program::to_string).collect();
        for filter in &self.kernel_filters {
            if !names.iter().any(|name| name.contains(filter)) {
                bail!(
                    "bad-flag",
                    "no kernel's name contains {filter:?}; they are: {}",
                    names.join("; ")
                );
            }
        }
        if !self.kernel_filters.is_empty() {
            programs.retain(|program| {
                let name = program.to_string();
                self.kernel_filters
                    .iter()
                    .any(|filter| name.contains(filter))
            });
        }
        Ok(programs)
    }

    /// Returns whether every check passed. A machine with no GPU passes.
    pub fn check_machine(&self, print: PrintLine) -> Result<bool> {
        let programs = self.programs()?;
        self.describe_host(print)?;
        let num_gpus = match Gpu::count() {
            Ok(count) => count,
            Err(error) => {
                print(format!("{:10}{error}", "driver"));
                return Ok(error.code == "no-cuda");
            }
        };
        for (library, name) in Library::ALL {
            let version = library.version().unwrap_or_else(|error| error.message);
            print(format!("{name:10}{version}"));
        }
        let mut passed = true;
        for ordinal in 0..num_gpus {
            match self.check_gpu(ordinal, &programs, print) {
                Ok(gpu_passed) => passed &= gpu_passed,
                Err(error) => {
                    print(format!("FAIL  {}", Gpu::blame(ordinal, error)));
                    passed = false;
                }
            }
        }
        Ok(passed)
    }

    fn describe_host(&self, print: PrintLine) -> Result<()> {
        let threads = machine::threads()?;
        let level = Level::chosen()?.name();
        print(format!("{:10}{threads} threads, {level}", "cpu"));
        let memory = HostMemory::measure();
        let available = Bytes(memory.available);
        let total = Bytes(memory.total);
        print(format!("{:10}{available} available of {total}", "memory"));
        let cache = match &self.cache {
            Some(cache) => cache.folder.display().to_string(),
            None => "none".into(),
        };
        print(format!("{:10}{cache}", "cache"));
        Ok(())
    }

    fn check_gpu(&self, ordinal: usize, programs: &[Program], print: PrintLine) -> Result<bool> {
        let gpu = Gpu::open(ordinal)?;
        let settings = gpu_settings(machine::threads()?, self.cache.as_ref());
        let [free, total] = gpu.memory()?.map(Bytes);
        let bandwidth = gpu.bandwidth()?;
        print(format!(
            "\nGPU {ordinal:<5}{gpu}, {} multiprocessors, {free} free of {total}, {:.0} GB/s",
            gpu.multiprocessors,
            bandwidth / 1e9
        ));
        let mut passed = true;
        cuda::check_gpu(gpu, &settings, programs, &reference, &mut |verdict| {
            passed &= verdict.is_pass();
            let fallback = if verdict.has_fallback {
                "; a slower way works"
            } else {
                ""
            };
            print(format!(
                "{}  {verdict}{fallback}",
                status(verdict.is_pass())
            ));
        })?;
        if passed && let Some(hidden_size) = self.bench_hidden_size {
            let timings = cuda::time_kernels(gpu, &settings, hidden_size)?;
            print_timings(&timings, bandwidth, print);
        }
        Ok(passed)
    }

    /// Compiles the kernels for each GPU architecture, which needs no GPU. Returns whether all
    /// compile without warnings or register spills.
    pub fn compile_for(&self, architectures: &[String], print: PrintLine) -> Result<bool> {
        let programs = self.programs()?;
        let mut passed = true;
        for architecture in architectures {
            for program in &programs {
                let log = program.assemble(architecture)?;
                let registers = numbers_before(&log, &["registers,"]);
                let max_registers = registers.into_iter().max().unwrap_or(0);
                // ptxas reports this once for each kernel.
                let spills = numbers_before(&log, &["bytes", "spill", "stores,"]);
                let is_clean = !spills.is_empty()
                    && spills.iter().all(|&bytes| bytes == 0)
                    && !log.contains("warning");
                print(format!(
                    "{}  {architecture}, {program}: {} kernels, at most {max_registers} registers",
                    status(is_clean),
                    spills.len()
                ));
                if !is_clean {
                    print(log);
                    passed = false;
                }
            }
        }
        Ok(passed)
    }
}

fn print_timings(timings: &[Timing], bandwidth: f64, print: PrintLine) {
    let peak_flops = timings
        .iter()
        .filter(|timing| timing.name.starts_with("bf16"))
        .map(|timing| timing.operations / timing.seconds)
        .fold(0.0, f64::max);
    print(format!(
        "\nAs percentages of that bandwidth, and of the best bf16 GEMM's {:.0} TFLOP/s:",
        peak_flops / 1e12
    ));
    print(format!(
        "{:36}{:>10}{:>11}{:>9}",
        "", "µs", "bandwidth", "compute"
    ));
    for timing in timings {
        let microseconds = timing.seconds * 1e6;
        let memory = 100.0 * timing.bytes / bandwidth / timing.seconds;
        let compute = 100.0 * timing.operations / peak_flops / timing.seconds;
        print(format!(
            "{:36}{microseconds:10.1}{memory:10.0}%{compute:8.0}%",
            timing.name
        ));
    }
}

/// Each number in a compiler's log that `suffix` follows.
fn numbers_before(log: &str, suffix: &[&str]) -> Vec<u32> {
    let words: Vec<_> = log.split_whitespace().collect();
    words
        .windows(1 + suffix.len())
        .filter(|window| window[1..] == *suffix)
        .filter_map(|window| window[0].parse().ok())
        .collect()
}
