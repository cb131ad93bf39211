//! Gated DeltaNet, Kimi delta attention (KDA), Mamba, Mamba2 and convolutions.

use std::ops::Range;
use std::sync::{Arc, Barrier, Mutex};

use ops::{
    Activation, Backend, Batch, CacheSpec, CausalConv1d, Conv1dShape, DeltaGates, Device, Error,
    GatedDeltaHeads, GatedDeltaNet, Heads, KvCacheDtype, LayerCacheSpec, MAX_CONV_KERNEL_SIZE,
    Mamba, Mamba2, Mamba2Heads, MambaInputs, MambaShape, NormKind, ProcessGroup, Rank, Result,
    ShortConv, ShortConvShape, Slice, State, StateSpec, States,
};
use proptest::prelude::*;
use proptest::sample::select;
use tokenmill_cpu::{Cpu, Level, Peers};

use crate::{
    assert_close, cases, cpu, cpu_with_peers, dot, download, random_norm, random_values,
    reference_norm, sigmoid, silu, softplus, tensor, widen,
};

/// The layer under test follows one of another kind, so its cells begin within a block.
const CACHE_LAYER: usize = 1;
const NUM_STATES: usize = 4;
/// The columns that come before Mamba's `B` and `C`, and are not read.
const DT_RANK: usize = 3;

fn channels() -> impl Strategy<Value = usize> {
    prop_oneof![1..50usize, 250..600usize]
}

fn dims() -> impl Strategy<Value = usize> {
    select(vec![1, 6, 16, 40, 64, 90])
}

prop_compose! {
    fn gated_delta_specs(decays_by_channel: bool)(
        key in 1..3usize,
        group in 1..4usize,
        key_dim in dims(),
        value_dim in dims(),
        conv_kernel_size in 1..=MAX_CONV_KERNEL_SIZE,
    ) -> StateSpec {
        let value = key * group;
        let heads = GatedDeltaHeads {
            key, value, key_dim, value_dim, conv_kernel_size, decays_by_channel,
        };
        StateSpec::GatedDeltaNet(heads)
    }
}

prop_compose! {
    fn mamba2_specs()(
        n_groups in 1..3usize,
        group in 1..4usize,
        head_dim in dims(),
        state_size in dims(),
        conv_kernel_size in 1..=MAX_CONV_KERNEL_SIZE,
    ) -> StateSpec {
        let num_heads = n_groups * group;
        let heads = Mamba2Heads { num_heads, head_dim, n_groups, state_size, conv_kernel_size };
        StateSpec::Mamba2(heads)
    }
}

prop_compose! {
    fn mamba_specs()(channels in channels(), state_size in dims()) -> StateSpec {
        StateSpec::Mamba(MambaShape { channels, state_size })
    }
}

prop_compose! {
    fn causal_conv1d_specs()(
        channels in channels(),
        kernel_size in 2..=MAX_CONV_KERNEL_SIZE,
        dilation in select(vec![1, 3, 7]),
    ) -> StateSpec {
        StateSpec::CausalConv1d(Conv1dShape { channels, kernel_size, dilation })
    }
}

prop_compose! {
    fn short_conv_specs()(
        channels in channels(),
        conv_kernel_size in 2..=MAX_CONV_KERNEL_SIZE,
    ) -> StateSpec {
        StateSpec::ShortConv(ShortConvShape { channels, conv_kernel_size })
    }
}

enum Layer {
    GatedDeltaNet(GatedDeltaNet<Cpu>),
    Mamba2(Mamba2<Cpu>),
    Mamba(Mamba<Cpu>),
    ShortConv(ShortConv<Cpu>),
    CausalConv1d(CausalConv1d<Cpu>),
}

/// A layer, and the rows of one sequence.
struct Case {
    spec: StateSpec,
    layer: Layer,
    input_width: usize,
    output_width: usize,
    len: usize,
    inputs: Vec<f32>,
}

impl Case {
    fn new(spec: StateSpec, len: usize, seed: u64) -> Self {
        let vector = |len: usize, salt: u64| random_values(len, seed ^ salt);
        let rates = |len: usize| {
            vector(len, 2)
                .iter()
                .map(|log| (2.0 * log - 1.5).exp())
                .collect()
        };
        let bias = |len: usize| seed.is_multiple_of(2).then(|| vector(len, 4));
        let (layer, input_width, output_width) = match spec {
            StateSpec::GatedDeltaNet(heads) => {
                let layer = GatedDeltaNet {
                    cache_layer: CACHE_LAYER,
                    heads,
                    conv_weight: vector(heads.conv_kernel_size * heads.columns().z, 1),
                    decay_rate: rates(heads.value),
                    dt_bias: vector(heads.value * heads.decays_per_head(), 3),
                    norm: random_norm(NormKind::Rms, heads.value_dim, seed ^ 5),
                    gates: DeltaGates {
                        output: if seed.is_multiple_of(2) {
                            Activation::Silu
                        } else {
                            Activation::Sigmoid
                        },
                        max_beta: if seed.is_multiple_of(3) { 2.0 } else { 1.0 },
                        lower_bound: (heads.decays_by_channel && seed % 5 < 2).then_some(-3.0),
                    },
                };
                (
                    Layer::GatedDeltaNet(layer),
                    heads.columns().width,
                    heads.value * heads.value_dim,
                )
            }
            StateSpec::Mamba2(heads) => {
                let columns = heads.columns();
                let channels = columns.dt - columns.x;
                let layer = Mamba2 {
                    cache_layer: CACHE_LAYER,
                    heads,
                    conv_weight: vector(heads.conv_kernel_size * channels, 1),
                    conv_bias: bias(channels),
                    decay_rate: rates(heads.num_heads),
                    dt_bias: vector(heads.num_heads, 3),
                    dt_limit: if seed.is_multiple_of(3) {
                        0.5..=0.9
                    } else {
                        0.0..=f32::INFINITY
                    },
                    skip: vector(heads.num_heads, 5),
                    is_gated: seed % 5 < 3,
                };
                (Layer::Mamba2(layer), columns.width, columns.x)
            }
            StateSpec::Mamba(shape) => {
                let layer = Mamba {
                    cache_layer: CACHE_LAYER,
                    shape,
                    decay_rate: rates(shape.state_size * shape.channels),
                    skip: vector(shape.channels, 5),
                };
                // A row is `x`, `dt` and `bc`.
                let width = 2 * shape.channels + DT_RANK + 2 * shape.state_size;
                (Layer::Mamba(layer), width, shape.channels)
            }
            StateSpec::CausalConv1d(shape) => {
                let layer = CausalConv1d {
                    cache_layer: CACHE_LAYER,
                    shape,
                    weight: vector(shape.kernel_size * shape.channels, 1),
                    bias: bias(shape.channels),
                };
                (Layer::CausalConv1d(layer), shape.channels, shape.channels)
            }
            StateSpec::ShortConv(shape) => {
                let layer = ShortConv {
                    cache_layer: CACHE_LAYER,
                    shape,
                    conv_weight: vector(shape.conv_kernel_size * shape.channels, 1),
                    conv_bias: bias(shape.channels),
                };
                (Layer::ShortConv(layer), 3 * shape.channels, shape.channels)
            }
        };
        let inputs = random_values(len * input_width, seed);
        Self {
            spec,
            layer,
            input_width,
            output_width,
            len,
            inputs,
        }
    }

    fn expected(&self) -> Vec<f64> {
        let rows: Vec<Vec<f64>> = self.inputs.chunks(self.input_width).map(widen).collect();
        match &self.layer {
            Layer::GatedDeltaNet(layer) => reference_gated_delta_net(layer, &rows),
            Layer::Mamba2(layer) => reference_mamba2(layer, &rows),
            Layer::Mamba(layer) => reference_mamba(layer, &rows),
            Layer::ShortConv(layer) => reference_short_conv(layer, &rows),
            Layer::CausalConv1d(layer) => reference_causal_conv1d(layer, &rows),
        }
    }
}

/// The last row of the convolution of some of the columns of `rows`.
fn causal_conv1d(
    rows: &[Vec<f64>],
    columns: Range<usize>,
    weight: &[f32],
    bias: Option<&[f32]>,
) -> Vec<f64> {
    let mut sums = bias.map_or_else(|| vec![0.0; columns.len()], widen);
    for (tap, row) in weight.chunks(columns.len()).rev().zip(rows.iter().rev()) {
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum += f64::from(tap[channel]) * row[columns.start + channel];
        }
    }
    sums
}

fn l2_normalize(x: &[f64]) -> Vec<f64> {
    let length = (dot(x, x) + 1e-6).sqrt();
    x.iter().map(|x| x / length).collect()
}

/// What each of a head's key dimensions is multiplied by. `a` is the inputs of all heads' decays.
fn decays(layer: &GatedDeltaNet<Cpu>, head: usize, a: &[f64]) -> Vec<f64> {
    let rate = f64::from(layer.decay_rate[head]);
    let decay = |index: usize| {
        let x = a[index] + f64::from(layer.dt_bias[index]);
        match layer.gates.lower_bound {
            Some(bound) => (f64::from(bound) * sigmoid(rate * x)).exp(),
            None => (-rate * softplus(x)).exp(),
        }
    };
    let key_dim = layer.heads.key_dim;
    if layer.heads.decays_by_channel {
        (head * key_dim..(head + 1) * key_dim).map(decay).collect()
    } else {
        vec![decay(head); key_dim]
    }
}

fn reference_gated_delta_net(layer: &GatedDeltaNet<Cpu>, rows: &[Vec<f64>]) -> Vec<f64> {
    let GatedDeltaHeads {
        key_dim, value_dim, ..
    } = layer.heads;
    let columns = layer.heads.columns();
    let mut states = vec![vec![vec![0.0; key_dim]; value_dim]; layer.heads.value];
    let mut out = Vec::new();
    for (position, row) in rows.iter().enumerate() {
        let convolved = causal_conv1d(&rows[..=position], 0..columns.z, &layer.conv_weight, None);
        let qkv: Vec<f64> = convolved.into_iter().map(silu).collect();
        for (head, state) in states.iter_mut().enumerate() {
            let key_head = head / (layer.heads.value / layer.heads.key);
            let q = l2_normalize(&qkv[key_head * key_dim..][..key_dim]);
            let k = l2_normalize(&qkv[columns.k + key_head * key_dim..][..key_dim]);
            let v = &qkv[columns.v + head * value_dim..][..value_dim];
            let z = &row[columns.z + head * value_dim..][..value_dim];
            let beta = f64::from(layer.gates.max_beta) * sigmoid(row[columns.b + head]);
            let decays = decays(layer, head, &row[columns.a..]);
            let mut output = Vec::new();
            for (column, v) in state.iter_mut().zip(v) {
                for (entry, decay) in column.iter_mut().zip(&decays) {
                    *entry *= decay;
                }
                let delta = beta * (v - dot(column, &k));
                for (entry, k) in column.iter_mut().zip(&k) {
                    *entry += delta * k;
                }
                output.push(dot(column, &q) / (key_dim as f64).sqrt());
            }
            let normed = reference_norm(&layer.norm, &output);
            let gate = if layer.gates.output == Activation::Silu {
                silu
            } else {
                sigmoid
            };
            out.extend(normed.iter().zip(z).map(|(value, &z)| value * gate(z)));
        }
    }
    out
}

fn reference_mamba2(layer: &Mamba2<Cpu>, rows: &[Vec<f64>]) -> Vec<f64> {
    let Mamba2Heads {
        num_heads,
        head_dim,
        n_groups,
        state_size,
        ..
    } = layer.heads;
    let width = num_heads * head_dim;
    let conv_columns = width..2 * width + 2 * n_groups * state_size;
    let mut states = vec![vec![0.0; state_size]; width];
    let mut out = Vec::new();
    for (position, row) in rows.iter().enumerate() {
        let bias = layer.conv_bias.as_deref();
        let convolved = causal_conv1d(
            &rows[..=position],
            conv_columns.clone(),
            &layer.conv_weight,
            bias,
        );
        let xbc: Vec<f64> = convolved.into_iter().map(silu).collect();
        for (channel, state) in states.iter_mut().enumerate() {
            let head = channel / head_dim;
            let group = head / (num_heads / n_groups);
            let x = xbc[channel];
            let b = &xbc[width + group * state_size..][..state_size];
            let c = &xbc[width + (n_groups + group) * state_size..][..state_size];
            let dt = softplus(row[conv_columns.end + head] + f64::from(layer.dt_bias[head]));
            let dt = dt.clamp(
                f64::from(*layer.dt_limit.start()),
                f64::from(*layer.dt_limit.end()),
            );
            let decay = (-f64::from(layer.decay_rate[head]) * dt).exp();
            for (entry, b) in state.iter_mut().zip(b) {
                *entry = decay * *entry + dt * b * x;
            }
            let gate = if layer.is_gated {
                silu(row[channel])
            } else {
                1.0
            };
            out.push((dot(state, c) + f64::from(layer.skip[head]) * x) * gate);
        }
    }
    out
}

fn reference_mamba(layer: &Mamba<Cpu>, rows: &[Vec<f64>]) -> Vec<f64> {
    let MambaShape {
        channels,
        state_size,
    } = layer.shape;
    let mut states = vec![vec![0.0; state_size]; channels];
    let mut out = Vec::new();
    for row in rows {
        let (b, c) = row[2 * channels + DT_RANK..].split_at(state_size);
        for (channel, state) in states.iter_mut().enumerate() {
            let x = row[channel];
            let dt = softplus(row[channels + channel]);
            for (index, entry) in state.iter_mut().enumerate() {
                let rate = f64::from(layer.decay_rate[index * channels + channel]);
                *entry = (-rate * dt).exp() * *entry + dt * x * b[index];
            }
            out.push(dot(state, c) + f64::from(layer.skip[channel]) * x);
        }
    }
    out
}

fn reference_causal_conv1d(layer: &CausalConv1d<Cpu>, rows: &[Vec<f64>]) -> Vec<f64> {
    let Conv1dShape {
        channels, dilation, ..
    } = layer.shape;
    let mut dilated_rows = vec![Vec::new(); dilation];
    let mut out = Vec::new();
    for (position, row) in rows.iter().enumerate() {
        let seen = &mut dilated_rows[position % dilation];
        seen.push(row.clone());
        let convolved = causal_conv1d(seen, 0..channels, &layer.weight, layer.bias.as_deref());
        out.extend(convolved.into_iter().map(silu));
    }
    out
}

fn reference_short_conv(layer: &ShortConv<Cpu>, rows: &[Vec<f64>]) -> Vec<f64> {
    let width = layer.shape.channels;
    let mut products = Vec::new();
    let mut out = Vec::new();
    for row in rows {
        products.push(
            (0..width)
                .map(|channel| row[channel] * row[2 * width + channel])
                .collect(),
        );
        let convolved = causal_conv1d(
            &products,
            0..width,
            &layer.conv_weight,
            layer.conv_bias.as_deref(),
        );
        out.extend(
            convolved
                .iter()
                .zip(&row[width..])
                .map(|(value, c)| c * value),
        );
    }
    out
}

/// Some positions of the sequence. States are named by their indices.
struct Chunk {
    positions: Range<usize>,
    before: Option<usize>,
    /// Each state, with the position at which it is saved.
    after: Vec<(usize, usize)>,
}

impl Chunk {
    /// Updates one state in place.
    fn in_place(positions: Range<usize>, state: usize) -> Self {
        Self {
            before: (positions.start > 0).then_some(state),
            after: vec![(positions.end, state)],
            positions,
        }
    }
}

struct Runner<'a> {
    case: &'a Case,
    cpu: Cpu,
    cache: <Cpu as Device>::Cache,
    state_blocks: usize,
}

impl<'a> Runner<'a> {
    fn new(case: &'a Case, mut cpu: Cpu) -> Self {
        let other = StateSpec::ShortConv(ShortConvShape {
            channels: 20,
            conv_kernel_size: 4,
        });
        // Pages make a block large enough for a few cells.
        let kv = (3 * case.spec.cell_bytes()).div_ceil(2048);
        let layers = [
            LayerCacheSpec::State(other),
            LayerCacheSpec::State(case.spec),
            LayerCacheSpec::attention(
                Heads {
                    query: kv,
                    kv,
                    dim: 16,
                },
                None,
            ),
        ];
        let spec = CacheSpec::new(&layers, 0..2, cpu.rank(), KvCacheDtype::Bf16);
        let state_blocks = spec.groups.state_blocks;
        let cache = cpu.alloc_cache(&spec, NUM_STATES * state_blocks).unwrap();
        let mut runner = Self {
            case,
            cpu,
            cache,
            state_blocks,
        };
        // What an earlier request left in the blocks must not matter.
        let damaged: Vec<_> = (0..NUM_STATES)
            .map(|state| Chunk::in_place(0..1, state))
            .collect();
        runner.step_on(&damaged, &vec![f32::NAN; NUM_STATES * case.input_width]);
        runner
    }

    fn state(&self, index: usize) -> State {
        (0..self.state_blocks)
            .rev()
            .map(|block| (block * NUM_STATES + index) as u32)
            .collect()
    }

    fn step(&mut self, chunks: &[Chunk]) -> Vec<f32> {
        let width = self.case.input_width;
        let mut inputs = Vec::new();
        for Chunk { positions, .. } in chunks {
            inputs.extend(&self.case.inputs[positions.start * width..positions.end * width]);
        }
        self.step_on(chunks, &inputs)
    }

    fn step_on(&mut self, chunks: &[Chunk], inputs: &[f32]) -> Vec<f32> {
        let mut batch = Batch::default();
        for chunk in chunks {
            let start = chunk.positions.start;
            let after = chunk
                .after
                .iter()
                .map(|&(position, state)| (position - start, self.state(state)));
            batch.slices.push(Slice {
                states: States {
                    before: chunk.before.map(|state| self.state(state)),
                    after: after.collect(),
                },
                ..Slice::causal(start, chunk.positions.len(), Arc::default())
            });
        }
        let Self {
            case, cpu, cache, ..
        } = self;
        let projected = tensor(cpu, case.input_width, inputs);
        let mut out = tensor(cpu, case.output_width, &[]);
        match &case.layer {
            Layer::GatedDeltaNet(layer) => {
                cpu.gated_delta_net(layer, &batch, &projected, cache, &mut out)
            }
            Layer::Mamba2(layer) => cpu.mamba2(layer, &batch, &projected, cache, &mut out),
            Layer::Mamba(layer) => {
                let channels = layer.shape.channels;
                let parts = [
                    0..channels,
                    channels..2 * channels,
                    2 * channels..case.input_width,
                ];
                let [x, dt, bc] = &parts.map(|columns| {
                    let mut part = tensor(cpu, columns.len(), &[]);
                    cpu.select_columns(&projected, None, columns, &mut part);
                    part
                });
                cpu.mamba(layer, &batch, MambaInputs { x, dt, bc }, cache, &mut out)
            }
            Layer::CausalConv1d(layer) => {
                cpu.causal_conv1d(layer, &batch, &projected, cache, &mut out)
            }
            Layer::ShortConv(layer) => cpu.short_conv(layer, &batch, &projected, cache, &mut out),
        }
        download(cpu, &out)
    }

    fn in_chunks(&mut self, chunk_size: usize) -> Vec<f32> {
        let len = self.case.len;
        let mut out = Vec::new();
        for start in (0..len).step_by(chunk_size) {
            out.extend(self.step(&[Chunk::in_place(start..len.min(start + chunk_size), 0)]));
        }
        out
    }
}

/// A rank that is a thread.
struct ThreadRank {
    rank: Rank,
    messages: Arc<Mutex<Vec<Vec<u8>>>>,
    barrier: Arc<Barrier>,
}

impl ProcessGroup for ThreadRank {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn all_gather(&self, message: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        self.messages.lock().unwrap()[self.rank.index] = message;
        self.barrier.wait();
        let messages = self.messages.lock().unwrap().clone();
        self.barrier.wait();
        Ok(messages)
    }

    fn fail(&self, error: Error) -> Error {
        error
    }

    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// Each rank's output.
fn run_sharded(case: &Case, level: Level, tp_size: usize, chunk_size: usize) -> Vec<Vec<f32>> {
    let messages = Arc::new(Mutex::new(vec![Vec::new(); tp_size]));
    let barrier = Arc::new(Barrier::new(tp_size));
    std::thread::scope(|scope| {
        let mut threads = Vec::new();
        for rank in Rank::all(tp_size) {
            let link = Arc::new(ThreadRank {
                rank,
                messages: messages.clone(),
                barrier: barrier.clone(),
            });
            let cpu = cpu_with_peers(
                level,
                1,
                Some(Peers {
                    group: link,
                    buffers: None,
                }),
            );
            threads.push(scope.spawn(move || Runner::new(case, cpu).in_chunks(chunk_size)));
        }
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

/// Saves two state checkpoints in passing, and resumes from them.
fn check_state_checkpoints(runner: &mut Runner, whole: &[f32]) {
    let len = runner.case.len;
    let width = runner.case.output_width;
    let rows = |positions: Range<usize>| &whole[positions.start * width..positions.end * width];
    let early = len / 4;
    let middle = len / 2;
    let late = len - 1;
    let saving = Chunk {
        positions: 0..len,
        before: None,
        after: vec![(early, 1), (late, 2), (len, 0)],
    };
    assert!(runner.step(&[saving]) == whole);

    // Two sequences in one batch, which leave their checkpoints as they are.
    let from_late = Chunk {
        positions: late..len,
        before: Some(2),
        after: vec![(len, 0)],
    };
    let from_early = Chunk {
        positions: early..len,
        before: Some(1),
        after: vec![(len, 3)],
    };
    assert!(runner.step(&[from_late, from_early]) == [rows(late..len), rows(early..len)].concat());

    // A checkpoint may overwrite the state that its slice began from.
    let overwriting = Chunk {
        positions: early..len,
        before: Some(1),
        after: vec![(middle, 1), (len, 0)],
    };
    assert!(runner.step(&[overwriting]) == rows(early..len));
    assert!(runner.step(&[Chunk::in_place(middle..len, 1)]) == rows(middle..len));
}

fn check(spec: StateSpec, len: usize, seed: u64) {
    let case = Case::new(spec, len, seed);
    let expected = case.expected();
    let largest = expected
        .iter()
        .fold(1.0, |largest, value| value.abs().max(largest));
    let mut random = fastrand::Rng::with_seed(seed);
    let chunk_size = [1, 2, 7, 33][random.usize(..4)];
    for level in Level::available() {
        let whole = Runner::new(&case, cpu(level, 1)).in_chunks(len);
        assert_close(level, &whole, &expected, 1e-4 * largest);

        let runner = &mut Runner::new(&case, cpu(level, random.usize(1..4)));
        assert!(runner.in_chunks(chunk_size) == whole, "{level:?}");
        check_state_checkpoints(runner, &whole);
        for output in run_sharded(&case, level, random.usize(2..4), len.div_ceil(2)) {
            assert!(output == whole, "{level:?}");
        }
    }
}

proptest! {
    #![proptest_config(cases(30))]

    #[test]
    fn gated_delta_net_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in gated_delta_specs(false), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }

    #[test]
    fn mamba2_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in mamba2_specs(), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }

    #[test]
    fn kda_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in gated_delta_specs(true), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }

    #[test]
    fn mamba_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in mamba_specs(), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }

    #[test]
    fn causal_conv1d_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in causal_conv1d_specs(), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }

    #[test]
    fn short_conv_matches_its_definition_and_no_chunk_or_shard_changes_a_bit(
        spec in short_conv_specs(), len in 4..80usize, seed: u64,
    ) {
        check(spec, len, seed);
    }
}
