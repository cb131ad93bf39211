// Row-wise kernels, with one block per row.

// Gathers, scatters, normalizes, scales or accumulates rows. It may run in place.
KERNEL(copy_rows, CopyRowsParams, ROW_THREADS) {
    u32 index = blockIdx.x;
    u32 row = params.to_rows ? params.to_rows[index] : index / params.rows_per_output;
    NormedRow from = normed_row<ROW_THREADS>(params.norm, params.from,
                                             params.from_rows ? params.from_rows[index] : index, 0,
                                             params.columns);
    for (u32 i = threadIdx.x; i < params.columns; i += ROW_THREADS) {
        u32 column = index % params.rows_per_output * params.columns + i;
        float value = params.factor ? from[i] * *params.factor : from[i];
        store_value(params.to, row, column,
                    params.accumulates ? load_value(params.to, row, column) + value : value);
    }
}

// Makes a GEMM's input row: normalized, scaled and permuted to match the weight, converted or
// quantized, and zero-padded.
KERNEL(prepare_input, PrepareInputParams, ROW_THREADS) {
    u32 slot = blockIdx.x;
    const WeightHeader* matrix =
        params.expert_ids ? params.expert_weights[2 * params.expert_ids[slot]] : params.matrix;
    if (!matrix) {
        return;
    }
    const u32 inputs = matrix->inputs;
    const u32* order = matrix->order ? section<u32>(matrix, matrix->order) : nullptr;
    const float* factors =
        matrix->input_scale ? section<float>(matrix, matrix->input_scale) : nullptr;
    NormedRow from = normed_row<ROW_THREADS>(params.norm, params.from,
                                             params.rows ? params.rows[slot] : slot, 0, inputs);
    auto input = [&](u32 i) {
        if (i >= inputs) {
            return 0.0f;
        }
        if (order) {
            i = order[i];
        }
        return factors ? from[i] * factors[i] : from[i];
    };
    u64 start = (u64)slot * params.stride;
    if (params.dtype == TYPE_BF16 || params.dtype == TYPE_F16) {
#pragma unroll 4
        for (u32 i = threadIdx.x; i < params.stride; i += ROW_THREADS) {
            float value = input(i);
            // Overflow saturates, and NaN stays NaN.
            float saturated = fabsf(value) > 65504 ? copysignf(65504, value) : value;
            ((u16*)params.to)[start + i] =
                params.dtype == TYPE_BF16 ? pack_bf16(value, 0) : to_f16(saturated);
        }
        return;
    }
    // Per-token dynamic quantization. Magnitudes are compared as bits, so that a NaN wins and
    // propagates.
    u32 amax = __float_as_uint(1e-30f);
    for (u32 i = threadIdx.x; i < inputs; i += ROW_THREADS) {
        amax = Max::apply(amax, __float_as_uint(fabsf(input(i))));
    }
    float scale =
        __uint_as_float(reduce<Max, ROW_THREADS>(amax)) / (params.dtype == TYPE_FP8 ? 448 : 127);
    if (threadIdx.x == 0) {
        params.scales[slot] = scale;
    }
    for (u32 i = threadIdx.x; i < params.stride; i += ROW_THREADS) {
        float value = is_finite(scale) ? input(i) / scale : 0;
        params.to[start + i] = params.dtype == TYPE_FP8 ? to_fp8(value) : (u8)(int)rintf(value);
    }
}

// The cosines and then the sines of each token's rotary angles.
KERNEL(rope_cos_sin, RopeParams, 64) {
    const RopeTable& rope = params.rope;
    for (u32 pair = threadIdx.x; pair < rope.pairs; pair += 64) {
        float angle = rope_angle(rope, blockIdx.x, pair);
        store_value(params.out, blockIdx.x, pair, cosf(angle) * rope.magnitude);
        store_value(params.out, blockIdx.x, rope.pairs + pair, sinf(angle) * rope.magnitude);
    }
}

// Applies RoPE to each head of a row, in place.
KERNEL(rotate_heads, RotateHeadsParams, ROW_THREADS) {
    const u32 row = blockIdx.x;
    for (u32 i = threadIdx.x; i < params.heads * params.pairs; i += ROW_THREADS) {
        u32 pair = i % params.pairs;
        u32 column = i / params.pairs * params.head_dim + pair;
        float first = load_value(params.x, row, column);
        float second = load_value(params.x, row, column + params.pairs);
        float cos = load_value(params.cos_sin, row, pair);
        float sin = load_value(params.cos_sin, row, params.pairs + pair) * params.direction;
        store_value(params.x, row, column, first * cos - second * sin);
        store_value(params.x, row, column + params.pairs, second * cos + first * sin);
    }
}

// Multiplies each head's columns by its gate, in place.
KERNEL(gate_heads, GateHeadsParams, ROW_THREADS) {
    const u32 row = blockIdx.x;
    const u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column < params.columns) {
        float gate = load_value(params.gates, row, column / params.head_dim);
        store_value(params.x, row, column, load_value(params.x, row, column) * gate);
    }
}

// Mixes residual streams. A thread reads one column of each stream once, and writes it in all.
KERNEL(mix_streams, MixStreamsParams, ROW_THREADS) {
    const u32 row = blockIdx.x;
    const u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= params.width) {
        return;
    }
    float streams[MAX_STREAMS];
#pragma unroll
    for (u32 i = 0; i < MAX_STREAMS; i++) {
        streams[i] = i < params.inputs ? load_value(params.x, row, i * params.width + column) : 0;
    }
    for (u32 output = 0; output < params.outputs; output++) {
        const u32 to = output * params.width + column;
        float sum = params.accumulates ? load_value(params.out, row, to) : 0;
#pragma unroll
        for (u32 i = 0; i < MAX_STREAMS; i++) {
            if (i < params.inputs) {
                sum += streams[i] * load_value(params.weights, row, output * params.inputs + i);
            }
        }
        store_value(params.out, row, to, sum);
    }
}

// Packs this rank's columns into the all-gather buffer, or unpacks the other ranks' columns from
// it.
KERNEL(all_gather_copy, AllGatherParams, ROW_THREADS) {
    u32 row = blockIdx.x;
    u32 rank = params.unpacks ? blockIdx.y : params.rank;
    u32 slot = rank * gridDim.x + row;
    if (params.unpacks && rank == params.rank) {
        return;
    }
    const u32 first = params.starts[rank];
    for (u32 i = threadIdx.x; first + i < params.starts[rank + 1]; i += ROW_THREADS) {
        if (params.unpacks) {
            store_value(params.tensor, row, first + i, load_value(params.shards, slot, i));
        } else {
            store_value(params.shards, slot, i, load_value(params.tensor, row, first + i));
        }
    }
}
