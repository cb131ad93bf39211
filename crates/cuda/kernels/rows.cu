// Work on one row at a time.

KERNEL(move_rows, Move, ROW_THREADS) {
    u32 index = blockIdx.x, row = job.to_rows ? job.to_rows[index] : index / job.joined;
    Normed from = normed<ROW_THREADS>(job.norm, job.from, job.from_rows ? job.from_rows[index] : index, 0, job.columns);
    for (u32 at = threadIdx.x; at < job.columns; at += ROW_THREADS) {
        u32 column = index % job.joined * job.columns + at;
        float value = job.factor ? from[at] * *job.factor : from[at];
        put(job.to, row, column, job.adds ? get(job.to, row, column) + value : value);
    }
}

// Makes a row what a product reads: normed, scaled and ordered as the weight wants, narrow, and padded with zeros.
KERNEL(prepare, Prepare, ROW_THREADS) {
    u32 slot = blockIdx.x;
    const Matrix* matrix = job.experts ? job.table[2 * job.experts[slot]] : job.matrix;
    if (!matrix) return;
    const u32 inputs = matrix->inputs, *order = matrix->order ? section<u32>(matrix, matrix->order) : nullptr;
    const float* factors = matrix->input_scale ? section<float>(matrix, matrix->input_scale) : nullptr;
    Normed from = normed<ROW_THREADS>(job.norm, job.from, job.rows ? job.rows[slot] : slot, 0, inputs);
    auto input = [&](u32 at) {
        if (at >= inputs) return 0.0f;
        if (order) at = order[at];
        return factors ? from[at] * factors[at] : from[at];
    };
    u64 start = (u64)slot * job.stride;
    if (job.kind == TYPE_BF16 || job.kind == TYPE_F16) {
#pragma unroll 4
        for (u32 at = threadIdx.x; at < job.stride; at += ROW_THREADS) {
            float value = input(at);
            // What f16 cannot hold saturates, and NaN stays.
            float held = fabsf(value) > 65504 ? copysignf(65504, value) : value;
            ((u16*)job.to)[start + at] = job.kind == TYPE_BF16 ? pack_bf16(value, 0) : to_f16(held);
        }
        return;
    }
    // As bits, so that NaN is the largest, and spoils the row as it should.
    u32 largest = __float_as_uint(1e-30f);
    for (u32 at = threadIdx.x; at < inputs; at += ROW_THREADS) largest = Largest::of(largest, __float_as_uint(fabsf(input(at))));
    float scale = __uint_as_float(reduce<Largest, ROW_THREADS>(largest)) / (job.kind == TYPE_FP8 ? 448 : 127);
    if (threadIdx.x == 0) job.scales[slot] = scale;
    for (u32 at = threadIdx.x; at < job.stride; at += ROW_THREADS) {
        float value = is_finite(scale) ? input(at) / scale : 0;
        job.to[start + at] = job.kind == TYPE_FP8 ? to_fp8(value) : (u8)(int)rintf(value);
    }
}

KERNEL(angles, Angles, 64) {
    const Place& place = job.places[blockIdx.x];
    for (u32 pair = threadIdx.x; pair < job.pairs; pair += 64) {
        float frequency = job.frequencies[place.is_long * job.pairs + pair];
        if (place.stretch != 1) frequency *= powf(place.stretch, -(float)pair / (job.pairs - 1));
        float angle = place.coordinates[job.axes[pair]] * frequency;
        put(job.out, blockIdx.x, pair, cosf(angle) * job.magnitude);
        put(job.out, blockIdx.x, job.pairs + pair, sinf(angle) * job.magnitude);
    }
}

// Copies this rank's columns to its place among all ranks' shares, or the others' back.
KERNEL(exchange, Exchange, ROW_THREADS) {
    u32 row = blockIdx.x, rank = job.gathers ? blockIdx.y : job.rank, slot = rank * gridDim.x + row;
    if (job.gathers && rank == job.rank) return;
    for (u32 first = job.starts[rank], at = threadIdx.x; first + at < job.starts[rank + 1]; at += ROW_THREADS) {
        if (job.gathers) {
            put(job.tensor, row, first + at, get(job.shares, slot, at));
        } else {
            put(job.shares, slot, at, get(job.tensor, row, first + at));
        }
    }
}
