//! `bench kernels`: the CPU's GEMM for each weight format, on cold weights, against the roofline.

use std::fmt;
use std::time::Instant;

use cpu::{Arena, Cpu, CpuFootprint, CpuSettings, Level, Probe, Roofline};
use ops::{
    Backend, Device, Epilogue, Float, Footprint, Form, Part, Projection, Result, Stored,
    Superblock, WeightSpec, bail,
};

/// Each format cycles through this many bytes of weights, so that none is still in the CPU's
/// caches.
const COLD_BYTES: u64 = 192 << 20;
/// One timing stops after about this many multiply-adds, or when it has used every weight.
const MAX_MULTIPLY_ADDS: usize = 1 << 34;

/// The others are timed only by name, since each format takes [`COLD_BYTES`] of memory.
const COMMON_SUPERBLOCKS: [Superblock; 5] = [
    Superblock::Q2K,
    Superblock::Q4K,
    Superblock::Q6K,
    Superblock::Iq4Xs,
    Superblock::Iq3Xxs,
];

/// Each format's name, and a weight in it. Those in superblocks need a width that they divide.
fn formats(outputs: usize, inputs: usize) -> Vec<(&'static str, WeightSpec)> {
    use Float::{Bf16, E4m3, F16, F32};
    let dense = |float| WeightSpec::dense(outputs, inputs, float);
    let spec =
        |form, group_size, scale| WeightSpec::quantized(outputs, inputs, form, group_size, scale);
    let nf4 = spec(Form::Codebook, 64, F32);
    let mut formats = vec![
        ("bf16", dense(Bf16)),
        ("f16", dense(F16)),
        (
            "int8 by row (on load, W8A8)",
            spec(Form::symmetric(8), inputs, F32),
        ),
        ("int8 by 128 (GPTQ)", spec(Form::symmetric(8), 128, F16)),
        ("fp8 by row", spec(Form::Fp8, inputs, F32)),
        ("fp8 by 128 (block)", spec(Form::Fp8, 128, F32)),
        ("codebook by 64 (on load)", spec(Form::Codebook, 64, F16)),
        ("codebook by 64 (nf4)", nf4),
        (
            "codebook by 64 (nf4's q, k, v)",
            WeightSpec {
                precise: true,
                ..nf4
            },
        ),
        ("codebook by 16 (NVFP4)", spec(Form::Codebook, 16, E4m3)),
        (
            "int4 by 128 (GPTQ, W4A16)",
            spec(Form::symmetric(4), 128, F16),
        ),
        (
            "int4 by 128, zeros (AWQ)",
            spec(Form::with_zeros(4), 128, F16),
        ),
        (
            "int4 by 64, offsets (MLX)",
            spec(Form::with_offsets(4), 64, Bf16),
        ),
        ("int3 by 128 (GPTQ)", spec(Form::symmetric(3), 128, F16)),
        ("Q8_0", spec(Form::symmetric(8), 32, F16)),
        ("Q5_0", spec(Form::symmetric(5), 32, F16)),
        ("Q4_0", spec(Form::symmetric(4), 32, F16)),
    ];
    if inputs.is_multiple_of(Superblock::INPUTS) {
        let spec = |kind| WeightSpec::in_superblocks(outputs, inputs, kind);
        formats.extend(Superblock::ALL.map(|kind| (kind.name(), spec(kind))));
    }
    formats
}

pub struct KernelBench {
    /// The batch sizes, in tokens.
    pub rows: Vec<usize>,
    pub outputs: usize,
    pub inputs: usize,
    /// Only formats whose names contain one of these are timed. Empty means the common ones.
    pub forms: Vec<String>,
    pub rounds: usize,
}

pub struct KernelReport {
    level: Level,
    threads: usize,
    rows: Vec<usize>,
    ceilings: Roofline,
    timings: Vec<FormatTiming>,
}

struct FormatTiming {
    name: &'static str,
    spec: WeightSpec,
    /// The best time of one GEMM, for each batch size.
    seconds: Vec<f64>,
}

impl KernelBench {
    /// The formats take turns in each round, so that a drift in machine speed affects them equally.
    pub fn run(self) -> Result<KernelReport> {
        let level = Level::chosen()?;
        let threads = config::machine::threads()?;
        let max_rows = self.rows.iter().copied().max().unwrap_or(1);
        let mut probe = Probe::new(level, threads)?;
        let mut ceilings = Roofline::default();
        let mut timings = self.selected_formats()?;

        let footprint = CpuFootprint {
            level,
            threads,
            ranks: 1,
        };
        let num_copies = |spec: &WeightSpec| COLD_BYTES.div_ceil(footprint.weight(spec));
        let total_bytes = timings
            .iter()
            .map(|timing| num_copies(&timing.spec) * footprint.weight(&timing.spec))
            .sum();
        let settings = CpuSettings {
            level,
            threads,
            peers: None,
        };
        let mut cpu = Cpu::new(settings, Arena::new(total_bytes)?)?;
        let mut linears = Vec::new();
        for timing in &timings {
            let mut copies = Vec::new();
            for seed in 0..num_copies(&timing.spec) {
                let weight = Stored::random(timing.name, timing.spec, seed);
                copies.push(cpu.load_linear(plain_projection(weight, max_rows))?);
            }
            linears.push(copies);
        }
        let mut cycles: Vec<_> = linears.iter().map(|copies| copies.iter().cycle()).collect();
        let mut x = cpu.alloc_tensor(max_rows, self.inputs)?;
        let mut out = cpu.alloc_tensor(max_rows, self.outputs)?;

        for _ in 0..self.rounds {
            for (index, &rows) in self.rows.iter().enumerate() {
                probe.measure(&mut ceilings);
                let values: Vec<_> = (0..rows * self.inputs)
                    .map(|_| fastrand::f32() - 0.5)
                    .collect();
                x.fill(self.inputs, &values);
                let max_calls = MAX_MULTIPLY_ADDS.div_ceil(rows * self.inputs * self.outputs);
                for (timing, cycle) in timings.iter_mut().zip(&mut cycles) {
                    let calls = max_calls.min(num_copies(&timing.spec) as usize);
                    let start = Instant::now();
                    for linear in cycle.take(calls) {
                        cpu.linear(&x, None, linear, self.outputs, &mut out);
                    }
                    let seconds = start.elapsed().as_secs_f64() / calls as f64;
                    timing.seconds[index] = timing.seconds[index].min(seconds);
                }
            }
        }
        Ok(KernelReport {
            level,
            threads,
            rows: self.rows,
            ceilings,
            timings,
        })
    }

    fn selected_formats(&self) -> Result<Vec<FormatTiming>> {
        let formats = formats(self.outputs, self.inputs);
        let names: Vec<_> = formats.iter().map(|(name, _)| *name).collect();
        for part in &self.forms {
            if names.iter().any(|name| name.contains(part)) {
                continue;
            }
            if Superblock::ALL
                .iter()
                .any(|kind| kind.name().contains(part))
            {
                bail!(
                    "bad-flag",
                    "{part} needs --inputs to be a multiple of {}",
                    Superblock::INPUTS
                );
            }
            tracing::info!("notice: {part:?} in --forms has no effect: no format has that name");
        }
        let mut timings = Vec::new();
        for &(name, spec) in &formats {
            let is_selected = match self.forms.as_slice() {
                [] => spec
                    .superblock
                    .is_none_or(|kind| COMMON_SUPERBLOCKS.contains(&kind)),
                forms => forms.iter().any(|part| name.contains(part)),
            };
            if is_selected {
                timings.push(FormatTiming {
                    name,
                    spec,
                    seconds: vec![f64::MAX; self.rows.len()],
                });
            }
        }
        if timings.is_empty() {
            bail!("bad-flag", "--forms matches none of: {}", names.join("; "));
        }
        Ok(timings)
    }
}

fn plain_projection(weight: Stored, max_rows: usize) -> Projection {
    let part = Part {
        weight,
        bias: None,
        column: 0,
        first_input: 0,
        scale: 1.0,
    };
    Projection {
        parts: vec![part],
        epilogue: Epilogue::Plain,
        gather_output: false,
        max_rows,
    }
}

impl KernelReport {
    /// The peak operations per second of the instructions that a weight's kernel uses.
    fn peak_compute(&self, spec: &WeightSpec) -> f64 {
        let ceilings = &self.ceilings;
        match spec.form {
            Form::Dense(Float::Bf16) | Form::Fp8 => ceilings.bf16,
            Form::Dense(_) => ceilings.f32,
            Form::Codebook if spec.precise => ceilings.int16,
            _ if spec.superblock.and_then(Superblock::grid).is_some() => ceilings.int4,
            Form::Affine { bits: 8, .. } | Form::Codebook => ceilings.int8,
            // Without VNNI, products of 5- and 6-bit codes can share 16 bits too, though fewer.
            _ => ceilings.int4,
        }
    }
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ceilings = &self.ceilings;
        writeln!(f, "{}, {} threads", self.level.name(), self.threads)?;
        writeln!(
            f,
            "Roofline: {:.1} GB/s read; {:.0} f32, {:.0} bf16, {:.0} int8 and {:.0} int4 GOP/s",
            ceilings.read / 1e9,
            ceilings.f32 / 1e9,
            ceilings.bf16 / 1e9,
            ceilings.int8 / 1e9,
            ceilings.int4 / 1e9
        )?;
        writeln!(
            f,
            "Each cell is GOP/s, and its percentage of the roofline.\n"
        )?;
        write!(f, "{:30}", "rows")?;
        for rows in &self.rows {
            write!(f, "{rows:>14}")?;
        }
        for timing in &self.timings {
            let spec = &timing.spec;
            write!(f, "\n{:30}", timing.name)?;
            for (rows, seconds) in self.rows.iter().zip(&timing.seconds) {
                let operations = 2.0 * (rows * spec.inputs * spec.outputs) as f64;
                let memory_seconds = spec.bytes() as f64 / ceilings.read;
                let compute_seconds = operations / self.peak_compute(spec);
                let gops = operations / seconds / 1e9;
                let percent = 100.0 * memory_seconds.max(compute_seconds) / seconds;
                write!(f, "{gops:>8.0} {percent:>4.0}%")?;
            }
        }
        writeln!(f)
    }
}
