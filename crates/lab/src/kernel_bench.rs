//! Times each form's projection on weights too many for the caches, beside the machine's ceilings.

use std::fmt;
use std::time::Instant;

use cpu::{Arena, Ceilings, Cpu, CpuFootprint, Level, Probe, Settings};
use ops::{
    Backend, Device, Epilogue, Float, Footprint, Form, Part, Projection, Result, Stored,
    WeightSpec, bail,
};

/// For each form, so that a weight has left the caches before its next turn.
const COLD_BYTES: u64 = 192 << 20;
/// One timing stops after about this many multiplications, if it has not run out of weights.
const PRODUCTS: usize = 1 << 34;
const WHOLE_ROW: usize = usize::MAX;

const FORMS: &[(&str, Form, usize, Float)] = &[
    ("bf16", Form::Dense(Float::Bf16), WHOLE_ROW, Float::F32),
    ("f16", Form::Dense(Float::F16), WHOLE_ROW, Float::F32),
    (
        "int8 by row (on load, W8A8)",
        Form::symmetric(8),
        WHOLE_ROW,
        Float::F32,
    ),
    ("int8 by 128 (GPTQ)", Form::symmetric(8), 128, Float::F16),
    ("fp8 by row", Form::Fp8, WHOLE_ROW, Float::F32),
    ("fp8 by 128 (block)", Form::Fp8, 128, Float::F32),
    ("codebook by 64 (on load)", Form::Codebook, 64, Float::F16),
    ("codebook by 64 (nf4)", Form::Codebook, 64, Float::F32),
    (
        "codebook by 64 (nf4's q, k, v)",
        Form::Codebook,
        64,
        Float::F32,
    ),
    ("codebook by 16 (NVFP4)", Form::Codebook, 16, Float::E4m3),
    (
        "int4 by 128 (GPTQ, W4A16)",
        Form::symmetric(4),
        128,
        Float::F16,
    ),
    (
        "int4 by 128, zeros (AWQ)",
        Form::with_zeros(4),
        128,
        Float::F16,
    ),
];

pub struct KernelBench {
    pub rows: Vec<usize>,
    pub outputs: usize,
    pub inputs: usize,
    /// Only forms whose names contain one of these, or all.
    pub forms: Vec<String>,
    pub rounds: usize,
}

pub struct KernelReport {
    level: Level,
    threads: usize,
    rows: Vec<usize>,
    ceilings: Ceilings,
    forms: Vec<Timed>,
}

struct Timed {
    name: &'static str,
    spec: WeightSpec,
    /// The best time of one product, for each number of rows.
    seconds: Vec<f64>,
}

impl KernelBench {
    /// Forms take turns, so that a machine whose speed drifts treats them alike.
    pub fn run(self) -> Result<KernelReport> {
        let level = Level::chosen()?;
        let threads = config::machine::threads()?;
        let max_rows = self.rows.iter().copied().max().unwrap_or(1);
        let mut probe = Probe::new(level, threads)?;
        let mut ceilings = Ceilings::default();
        let wanted = FORMS.iter().filter(|(name, ..)| {
            self.forms.is_empty() || self.forms.iter().any(|part| name.contains(part))
        });
        let mut forms: Vec<_> = wanted
            .map(|&(name, form, group, scale)| Timed {
                name,
                spec: WeightSpec {
                    precise: name.contains("q, k, v"),
                    ..WeightSpec::quantized(self.outputs, self.inputs, form, group, scale)
                },
                seconds: vec![f64::MAX; self.rows.len()],
            })
            .collect();
        if forms.is_empty() {
            bail!(
                "bad-flag",
                "--forms matches none of: {}",
                FORMS
                    .iter()
                    .map(|form| form.0)
                    .collect::<Vec<_>>()
                    .join("; ")
            );
        }
        let size = |form: &Timed| {
            CpuFootprint {
                level,
                threads,
                ranks: 1,
            }
            .weight(&form.spec)
        };
        let copies = |form: &Timed| COLD_BYTES.div_ceil(size(form));
        let arena = Arena::new(forms.iter().map(|form| copies(form) * size(form)).sum())?;
        let mut cpu = Cpu::new(
            Settings {
                level,
                threads,
                shared: None,
            },
            arena,
        )?;
        let mut load = |form: &Timed, seed| {
            let parts = vec![Part {
                weight: Stored::random(form.name, form.spec, seed),
                bias: None,
                column: 0,
                first_input: 0,
            }];
            cpu.load_linear(Projection {
                parts,
                epilogue: Epilogue::Plain,
                gather_output: false,
                max_rows,
            })
        };
        let linears = forms
            .iter()
            .map(|form| (0..copies(form)).map(|seed| load(form, seed)).collect());
        let linears: Vec<Vec<_>> = linears.collect::<Result<_>>()?;
        let mut turns: Vec<_> = linears
            .iter()
            .map(|linears| linears.iter().cycle())
            .collect();
        let mut x = cpu.alloc_tensor(max_rows, self.inputs)?;
        let mut out = cpu.alloc_tensor(max_rows, self.outputs)?;
        for _ in 0..self.rounds {
            probe.measure(&mut ceilings);
            for (column, &rows) in self.rows.iter().enumerate() {
                x.fill(
                    self.inputs,
                    &(0..rows * self.inputs)
                        .map(|_| fastrand::f32() - 0.5)
                        .collect::<Vec<_>>(),
                );
                for (form, turn) in forms.iter_mut().zip(&mut turns) {
                    let count = PRODUCTS
                        .div_ceil(rows * self.inputs * self.outputs)
                        .min(copies(form) as usize);
                    let began = Instant::now();
                    turn.take(count)
                        .for_each(|linear| cpu.linear(&x, None, linear, self.outputs, &mut out));
                    form.seconds[column] =
                        form.seconds[column].min(began.elapsed().as_secs_f64() / count as f64);
                }
            }
        }
        Ok(KernelReport {
            level,
            threads,
            rows: self.rows,
            ceilings,
            forms,
        })
    }
}

impl fmt::Display for KernelReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ceilings {
            read,
            f32,
            bf16,
            int8,
            int7,
        } = self.ceilings;
        let [read_g, f32_g, bf16_g, int8_g] = [read, f32, bf16, int8].map(|rate| rate / 1e9);
        writeln!(f, "{}, {} threads", self.level.name(), self.threads)?;
        writeln!(
            f,
            "Ceilings: {read_g:.1} GB/s read; {f32_g:.0} f32, {bf16_g:.0} bf16 and {int8_g:.0} \
             int8 GOP/s"
        )?;
        writeln!(
            f,
            "Each cell is GOP/s, and its share of whichever of reading and multiplying allows \
             less.\n"
        )?;
        write!(f, "{:30}", "rows")?;
        self.rows
            .iter()
            .try_for_each(|rows| write!(f, "{rows:>14}"))?;
        for Timed {
            name,
            spec,
            seconds,
        } in &self.forms
        {
            write!(f, "\n{name:30}")?;
            let rate = match spec.form {
                Form::Dense(Float::Bf16) | Form::Fp8 => bf16,
                Form::Dense(_) => f32,
                Form::Affine { bits: 4, .. } => int7.max(int8),
                Form::Codebook
                    if spec.precise && !matches!(self.level, Level::Avx2 | Level::Avx512Bw) =>
                {
                    int8 / 2.0
                }
                Form::Affine { .. } | Form::Codebook => int8,
            };
            for (rows, seconds) in self.rows.iter().zip(seconds) {
                let operations = 2.0 * (rows * spec.inputs * spec.outputs) as f64;
                let least = (spec.bytes() as f64 / read).max(operations / rate);
                write!(
                    f,
                    "{:>8.0} {:>4.0}%",
                    operations / seconds / 1e9,
                    100.0 * least / seconds
                )?;
            }
        }
        writeln!(f)
    }
}
