//! What this machine has, and whether its GPUs compute right and how fast.

use config::{HostMemory, machine};
use cpu::Level;
use cuda::{Gpu, Library, Program, Timing};
use executor::{gpu_settings, reference};
use ops::{Bytes, Result, bail};
use weight_cache::WeightCache;

pub struct Doctor {
    pub cache: Option<WeightCache>,
    /// Only the kernels whose names contain one of these, or all.
    pub kernels: Vec<String>,
    /// Of the model whose kernels are timed, if any are.
    pub timed_width: Option<usize>,
}

impl Doctor {
    fn programs(&self) -> Result<Vec<Program>> {
        let all = cuda::usual_programs();
        let is_named = |program: &Program, part: &String| program.to_string().contains(part);
        if let Some(part) = self
            .kernels
            .iter()
            .find(|part| !all.iter().any(|program| is_named(program, part)))
        {
            bail!(
                "bad-flag",
                "no kernel's name contains {part:?}; they are: {}",
                Vec::from_iter(all.iter().map(Program::to_string)).join("; ")
            );
        }
        Ok(all
            .into_iter()
            .filter(|program| {
                self.kernels.is_empty() || self.kernels.iter().any(|part| is_named(program, part))
            })
            .collect())
    }

    /// Gives `say` the report, a line at a time. Returns whether all is well, as it is on a machine
    /// with no GPU.
    pub fn examine(&self, say: &mut dyn FnMut(String)) -> Result<bool> {
        let HostMemory { total, available } = HostMemory::measure();
        let programs = self.programs()?;
        say(format!(
            "{:10}{} threads, {}",
            "cpu",
            machine::threads()?,
            Level::chosen()?.name()
        ));
        say(format!(
            "{:10}{} available of {}",
            "memory",
            Bytes(available),
            Bytes(total)
        ));
        say(format!(
            "{:10}{}",
            "cache",
            self.cache
                .as_ref()
                .map_or("none".into(), |cache| cache.folder.display().to_string())
        ));
        if let Err(error) = Gpu::count() {
            say(format!("{:10}{error}", "driver"));
            return Ok(error.code == "no-cuda");
        }
        Library::ALL.iter().for_each(|(library, name)| {
            say(format!(
                "{name:10}{}",
                library.version().unwrap_or_else(|error| error.message)
            ))
        });
        let mut is_well = true;
        for ordinal in 0..Gpu::count()? {
            is_well &= self
                .examine_gpu(ordinal, &programs, say)
                .unwrap_or_else(|error| {
                    say(format!("FAIL  {}", Gpu::blame(ordinal, error)));
                    false
                });
        }
        Ok(is_well)
    }

    fn examine_gpu(
        &self,
        ordinal: usize,
        programs: &[Program],
        say: &mut dyn FnMut(String),
    ) -> Result<bool> {
        let gpu = Gpu::open(ordinal)?;
        let settings = gpu_settings(machine::threads()?, self.cache.as_ref());
        let mut is_well = true;
        let [free, total] = gpu.memory()?.map(Bytes);
        let bandwidth = gpu.bandwidth()?;
        say(format!(
            "\nGPU {ordinal:<5}{gpu}, {} multiprocessors, {free} free of {total}, {:.0} GB/s",
            gpu.multiprocessors,
            bandwidth / 1e9
        ));
        cuda::check_gpu(gpu, &settings, programs, &reference, &mut |verdict| {
            is_well &= verdict.is_pass();
            let remedy = if verdict.has_fallback {
                "; a slower way works"
            } else {
                ""
            };
            say(format!(
                "{}  {verdict}{remedy}",
                if verdict.is_pass() { "ok  " } else { "FAIL" }
            ));
        })?;
        let Some(width) = self.timed_width.filter(|_| is_well) else {
            return Ok(is_well);
        };
        let timings = cuda::time_kernels(gpu, &settings, width)?;
        let dense = timings
            .iter()
            .filter(|timing| timing.name.starts_with("bf16"));
        let compute = dense
            .map(|timing| timing.operations / timing.seconds)
            .fold(0.0, f64::max);
        say(format!(
            "\nAs shares of that bandwidth, and of the best bf16 product's {:.0} TFLOP/s:",
            compute / 1e12
        ));
        say(format!(
            "{:36}{:>10}{:>11}{:>9}",
            "", "µs", "bandwidth", "compute"
        ));
        for Timing {
            name,
            seconds,
            bytes,
            operations,
        } in timings
        {
            let [read, computed] =
                [bytes / bandwidth, operations / compute].map(|least| 100.0 * least / seconds);
            say(format!(
                "{name:36}{:10.1}{read:10.0}%{computed:8.0}%",
                seconds * 1e6
            ));
        }
        Ok(true)
    }

    /// Compiles the kernels for each architecture, which needs no GPU. Returns whether none spills
    /// registers.
    pub fn assemble(&self, architectures: &[String], say: &mut dyn FnMut(String)) -> Result<bool> {
        let programs = self.programs()?;
        let mut is_well = true;
        for (architecture, program) in architectures
            .iter()
            .flat_map(|architecture| programs.iter().map(move |program| (architecture, program)))
        {
            let log = program.assemble(architecture)?;
            let words: Vec<_> = log.split_whitespace().collect();
            let figures = |after: &'static [&str]| {
                words
                    .windows(1 + after.len())
                    .filter(move |run| run[1..] == *after)
                    .filter_map(|run| run[0].parse::<u32>().ok())
            };
            let registers = figures(&["registers,"]).max().unwrap_or(0);
            let spills = Vec::from_iter(figures(&["bytes", "spill", "stores,"]));
            let is_clean = !spills.is_empty()
                && spills.iter().all(|&bytes| bytes == 0)
                && !log.contains("warning");
            let details = if is_clean {
                String::new()
            } else {
                format!("\n{log}")
            };
            say(format!(
                "{}  {architecture}, {program}: {} kernels, at most {registers} registers{details}",
                if is_clean { "ok  " } else { "FAIL" },
                spills.len()
            ));
            is_well &= is_clean;
        }
        Ok(is_well)
    }
}
