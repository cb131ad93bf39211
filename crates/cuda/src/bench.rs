//! Times the kernels that a step spends its time in.

use std::sync::Arc;
use std::time::Instant;

use ops::{
    Attention, BLOCK_TOKENS, Backend, Batch, CacheSpec, Device, Epilogue, Float, Form, Heads,
    LayerCacheSpec, Part, Projection, Result, Slice, Stored, WeightSpec,
};

use crate::layout::Format;
use crate::{Cuda, Gpu, Settings, Sizes};

/// Of each weight, so that it has left the second-level cache before its next turn.
const COPIES: usize = 8;
const ROUNDS: usize = 6;

pub struct Timing {
    pub name: String,
    pub seconds: f64,
    /// What must be read, and the multiplications and additions that must be done.
    pub bytes: f64,
    pub operations: f64,
}

/// The best time of one of `work`'s `COPIES` operations. The later rounds are graphs, as decode
/// steps are.
fn time(cuda: &mut Cuda, mut work: impl FnMut(&mut Cuda)) -> Result<f64> {
    (0..ROUNDS).try_fold(f64::MAX, |best, _| {
        let began = Instant::now();
        work(cuda);
        cuda.submit().and_then(|()| cuda.collect())?;
        Ok(best.min(began.elapsed().as_secs_f64() / COPIES as f64))
    })
}

/// For a model whose stream is `width` wide, on up to half as many tokens.
pub fn time_kernels(gpu: &'static Gpu, settings: &Settings, width: usize) -> Result<Vec<Timing>> {
    let outputs = 4 * width;
    let most = width / 2;
    let mut timings = Vec::new();
    let sizes = Sizes {
        workspace: (2 * most * width) as u64,
        largest_tensor: (4 * most * outputs) as u64,
        ..Sizes::default()
    };
    let mut cuda = Cuda::new(gpu, settings.clone(), sizes, None)?;
    let mut x = cuda.alloc_tensor(most, 3 * width)?;
    let mut out = cuda.alloc_tensor(most, outputs)?;
    let mut random = fastrand::Rng::with_seed(0);
    let noise: Vec<f32> = (0..3 * most * width).map(|_| random.f32() - 0.5).collect();
    let forms = [
        (Form::Dense(Float::Bf16), width),
        (Form::Fp8, width),
        (Form::symmetric(8), width),
        (Form::with_zeros(4), 128),
        (Form::Codebook, 64),
    ];
    for (form, group) in forms {
        let spec = WeightSpec::quantized(outputs, width, form, group, Float::F16);
        let mut load = |seed| {
            let parts = vec![Part {
                weight: Stored::random("bench", spec, seed as u64),
                bias: None,
                column: 0,
                first_input: 0,
            }];
            cuda.load_linear(Projection {
                parts,
                epilogue: Epilogue::Plain,
                gather_output: false,
                max_rows: most,
            })
        };
        let linears = (0..COPIES).map(&mut load).collect::<Result<Vec<_>>>()?;
        for rows in [1, 16, 64]
            .into_iter()
            .filter(|&rows| rows < most)
            .chain([most])
        {
            cuda.upload(&noise[..rows * width], width, &mut x);
            let seconds = time(&mut cuda, |cuda| {
                linears
                    .iter()
                    .for_each(|linear| cuda.linear(&x, None, linear, outputs, &mut out))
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
    let blocks = most / BLOCK_TOKENS;
    let columns = heads.value_column(heads.kv);
    let spec = CacheSpec::whole(&[LayerCacheSpec::attention(heads, None)], Float::Bf16);
    let attention = Attention::new(0, heads, 0.1);
    let slice = |stream: usize, len| {
        Slice::causal(
            most - len,
            len,
            Arc::new(vec![
                (stream * blocks..(stream + 1) * blocks)
                    .map(|block| block as u32)
                    .collect(),
            ]),
        )
    };
    let mut cache = cuda.alloc_cache(&spec, streams * blocks)?;
    cuda.upload(&noise[..most * columns], columns, &mut x);
    for stream in 0..streams {
        cuda.rope_and_cache_kv(
            &attention,
            &Batch {
                slices: vec![slice(stream, most)],
                ..Batch::default()
            },
            None,
            &mut x,
            &mut cache,
        );
    }
    for (name, count, len) in [("a prompt of", 1, most), ("32 streams at", streams, 1)] {
        let batch = Batch {
            slices: (0..count).map(|stream| slice(stream, len)).collect(),
            ..Batch::default()
        };
        cuda.upload(&noise[..count * len * columns], columns, &mut x);
        let seconds = time(&mut cuda, |cuda| {
            (0..COPIES).for_each(|_| cuda.attention(&attention, &batch, &x, &cache, &mut out))
        })?;
        let bytes = count * most * heads.kv * heads.dim * 4;
        let pairs = count * len * (2 * most - len) / 2;
        timings.push(Timing {
            name: format!("attention, {name} {most}"),
            seconds,
            bytes: bytes as f64,
            operations: (4 * pairs * width) as f64,
        });
    }
    Ok(timings)
}
