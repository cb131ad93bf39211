//! Microbenchmarks of the GEMM and attention kernels.

use std::sync::Arc;
use std::time::Instant;

use ops::{
    Attention, BLOCK_TOKENS, Backend, Batch, CacheSpec, Device, Epilogue, Float, Form, Heads,
    KvCacheDtype, LayerCacheSpec, Part, Projection, Result, Slice, Stored, Superblock, WeightSpec,
};

use crate::format::Format;
use crate::memory::Tensor;
use crate::{Cuda, Gpu, PlannedSizes, Settings};

/// Copies of each weight, so that it has left L2 before it is read again.
const COPIES: usize = 8;
const ROUNDS: usize = 6;

pub struct Timing {
    pub name: String,
    pub seconds: f64,
    /// The minimum bytes to read, and the floating-point operations.
    pub bytes: f64,
    pub operations: f64,
}

/// The best time per operation, where `work` runs `COPIES` of them. The later rounds replay CUDA
/// graphs, as decode steps do.
fn time(cuda: &mut Cuda, mut work: impl FnMut(&mut Cuda)) -> Result<f64> {
    let mut best = f64::MAX;
    for _ in 0..ROUNDS {
        let start = Instant::now();
        work(cuda);
        cuda.submit()?;
        cuda.collect()?;
        best = best.min(start.elapsed().as_secs_f64() / COPIES as f64);
    }
    Ok(best)
}

/// For a model with hidden size `width`, on up to half as many tokens.
pub fn time_kernels(gpu: &'static Gpu, settings: &Settings, width: usize) -> Result<Vec<Timing>> {
    let outputs = 4 * width;
    let max_tokens = width / 2;

    let sizes = PlannedSizes {
        workspace: (2 * max_tokens * width) as u64,
        largest_tensor: (4 * max_tokens * outputs) as u64,
        ..PlannedSizes::default()
    };
    let mut cuda = Cuda::new(gpu, settings.clone(), sizes, None)?;
    let x = cuda.alloc_tensor(max_tokens, 3 * width)?;
    let out = cuda.alloc_tensor(max_tokens, outputs)?;
    let mut random = fastrand::Rng::with_seed(0);
    let noise: Vec<f32> = (0..3 * max_tokens * width)
        .map(|_| random.f32() - 0.5)
        .collect();
    let mut bench = Bench {
        cuda,
        x,
        out,
        noise,
        width,
        max_tokens,
    };
    let mut timings = bench.time_gemms(outputs)?;
    timings.extend(bench.time_attention()?);
    Ok(timings)
}

struct Bench {
    cuda: Cuda,
    x: Tensor,
    out: Tensor,
    noise: Vec<f32>,
    width: usize,
    max_tokens: usize,
}

impl Bench {
    fn time_gemms(&mut self, outputs: usize) -> Result<Vec<Timing>> {
        let Self {
            cuda,
            x,
            out,
            noise,
            ..
        } = self;
        let width = self.width;
        let max_tokens = self.max_tokens;
        let mut timings = Vec::new();
        let forms = [
            (Form::Dense(Float::Bf16), width),
            (Form::Fp8, width),
            (Form::symmetric(8), width),
            (Form::with_zeros(4), 128),
            (Form::Codebook, 64),
        ];
        let one_level = forms
            .map(|(form, group)| WeightSpec::quantized(outputs, width, form, group, Float::F16));
        // The two types of a Q4_K_M file, which only models of such a width have.
        let two_levels = [Superblock::Q4K, Superblock::Q6K]
            .into_iter()
            .filter(|_| width.is_multiple_of(Superblock::INPUTS))
            .map(|superblock| WeightSpec::in_superblocks(outputs, width, superblock));
        for spec in one_level.into_iter().chain(two_levels) {
            let mut load = |seed| {
                let parts = vec![Part {
                    weight: Stored::random("bench", spec, seed as u64),
                    bias: None,
                    column: 0,
                    first_input: 0,
                    scale: 1.0,
                }];
                cuda.load_linear(Projection {
                    parts,
                    epilogue: Epilogue::Plain,
                    gather_output: false,
                    max_rows: max_tokens,
                })
            };
            let linears = (0..COPIES).map(&mut load).collect::<Result<Vec<_>>>()?;
            for rows in [1, 16, 64]
                .into_iter()
                .filter(|&rows| rows < max_tokens)
                .chain([max_tokens])
            {
                cuda.upload(&noise[..rows * width], width, x);
                let seconds = time(cuda, |cuda| {
                    for linear in &linears {
                        cuda.linear(x, None, linear, outputs, out);
                    }
                })?;
                let name = format!("{}, {rows} rows", Format::of(&spec));
                let operations = 2.0 * (rows * width * outputs) as f64;
                timings.push(Timing {
                    name,
                    seconds,
                    bytes: spec.bytes() as f64,
                    operations,
                });
            }
        }

        Ok(timings)
    }

    fn time_attention(&mut self) -> Result<Vec<Timing>> {
        let Self {
            cuda,
            x,
            out,
            noise,
            ..
        } = self;
        let width = self.width;
        let max_tokens = self.max_tokens;
        let mut timings = Vec::new();
        let heads = Heads {
            query: width / 128,
            kv: if width.is_multiple_of(512) {
                width / 512
            } else {
                1
            },
            dim: 128,
        };
        let streams = 32;
        let blocks = max_tokens / BLOCK_TOKENS;
        let columns = heads.value_column(heads.kv);
        let spec = CacheSpec::whole(
            &[LayerCacheSpec::attention(heads, None)],
            KvCacheDtype::Bf16,
        );
        let attention = Attention::new(0, heads, 0.1);
        let slice = |stream: usize, len| {
            Slice::causal(
                max_tokens - len,
                len,
                Arc::new(vec![
                    (stream * blocks..(stream + 1) * blocks)
                        .map(|block| block as u32)
                        .collect(),
                ]),
            )
        };
        let mut cache = cuda.alloc_cache(&spec, streams * blocks)?;
        cuda.upload(&noise[..max_tokens * columns], columns, x);
        for stream in 0..streams {
            cuda.rope_and_cache_kv(
                &attention,
                &Batch {
                    slices: vec![slice(stream, max_tokens)],
                    ..Batch::default()
                },
                None,
                x,
                &mut cache,
            );
        }
        for (name, count, len) in [
            ("a prompt of", 1, max_tokens),
            ("32 streams at", streams, 1),
        ] {
            let batch = Batch {
                slices: (0..count).map(|stream| slice(stream, len)).collect(),
                ..Batch::default()
            };
            cuda.upload(&noise[..count * len * columns], columns, x);
            let seconds = time(cuda, |cuda| {
                for _ in 0..COPIES {
                    cuda.attention(&attention, &batch, x, None, &cache, out);
                }
            })?;
            let bytes = count * max_tokens * heads.kv * heads.dim * 4;
            let pairs = count * len * (2 * max_tokens - len) / 2;
            timings.push(Timing {
                name: format!("attention, {name} {max_tokens}"),
                seconds,
                bytes: bytes as f64,
                operations: (4 * pairs * width) as f64,
            });
        }
        Ok(timings)
    }
}
