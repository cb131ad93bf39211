// Projections. Weights are the rows of each tensor-core tile and tokens its columns, so eight tokens fill one.
//
// A block multiplies some lines, which are rows of its matrix. Under a gate, each sixteen lines are eight rows of the
// first matrix and the same eight of the second.

// Ragged groups are read a weight at a time, and unrolling that would run out of registers.
constexpr int UNROLLED_UNITS = ALIGNED ? UNITS : 1;

struct Work {
    const Matrix *first, *second;
    u32 part, first_token, tokens;
    bool is_gated;

    DEVICE u32 output(u32 line) const { return is_gated ? line / 16 * 8 + line % 8 : line; }

    DEVICE Row row(u32 line) const { return Row(line & 8 ? second : first, output(line)); }

    DEVICE bool is_idle(u32 line) const { return !first || !tokens || output(line) >= first->outputs; }
};

// For the `index`th run of up to `most` tokens.
DEVICE Work work_of(const Product& job, u32 part, u32 index, u32 most) {
    bool is_gated = job.ending.combine == COMBINE_GATE;
    if (job.runs) {
        Run run = job.runs[index];
        return {job.table[2 * run.expert], job.table[2 * run.expert + is_gated], 0, run.first, run.rows, is_gated};
    }
    const Matrix* first = part == 0 ? job.parts[0] : part == 1 ? job.parts[1] : job.parts[2];
    return {first, is_gated ? job.parts[1] : first, part, index * most, least(most, job.rows - index * most), is_gated};
}

DEVICE float activate(const Ending& ending, float x) {
    const u32 activation = ending.activation;
    if (activation == ACTIVATION_SIGMOID) return 1 / (1 + fast_exp2(-LOG2_E * x));
    if (activation == ACTIVATION_CLAMPED) return x = x > ending.cap ? ending.cap : x, x / (1 + fast_exp2(-LOG2_E * ending.slope * x));
    if (activation == ACTIVATION_SILU) return x / (1 + fast_exp2(-LOG2_E * x));
    if (activation == ACTIVATION_GELU) return 0.5f * x * (1 + erff(0.70710678f * x));
    if (activation == ACTIVATION_GELU_TANH) return x / (1 + fast_exp2(-LOG2_E * x * (1.5957692f + 0.071354816f * x * x)));
    if (activation == ACTIVATION_RELU_SQUARED) return x < 0 ? 0 : x * x;
    return x < 0 ? 0 : x;
}

// What a gate makes of its second part.
DEVICE float second_of(const Ending& ending, float x) {
    if (ending.activation != ACTIVATION_CLAMPED) return x;
    return 1 + (fabsf(x) > ending.cap ? copysignf(ending.cap, x) : x);
}

// From sums to a result. `gated` is the second matrix's sum.
DEVICE void emit(const Ending& ending, const Work& work, u32 token, u32 output, float value, float gated) {
    u32 column = work.first->column + output, addend = ending.addend_rows ? ending.addend_rows[token] : NO_ROW;
    auto extra = [&](const Matrix* matrix, bool is_second) {
        float bias = matrix->bias ? matrix->bias[output] : 0;
        return addend == NO_ROW ? bias : bias + get(ending.addend, addend, column + is_second * ending.columns);
    };
    value += extra(work.first, ending.combine == COMBINE_MULTIPLY);
    if (ending.combine == COMBINE_ACTIVATE || ending.combine == COMBINE_SCALE || work.is_gated) value = activate(ending, value);
    if (work.is_gated) value *= second_of(ending, gated + extra(work.second, true));
    if (ending.combine == COMBINE_ADD) value += get(ending.out, token, column);
    if (ending.combine == COMBINE_MULTIPLY) value = second_of(ending, value);
    if (ending.combine == COMBINE_MULTIPLY || ending.combine == COMBINE_SCALE) value *= get(ending.out, token, column);
    if (ending.combine == COMBINE_SOFT_CAP) value = ending.cap * tanhf(value / ending.cap);
    put(ending.out, token, column, value);
}

DEVICE u64 partial_at(const Product& job, u32 split, u32 part, u32 token, u32 output) {
    return ((u64)(split * job.part_count + part) * job.rows + token) * job.partial_stride + output;
}

// Takes a block's sums from `sum(token, line)`, in the order that the results lie in memory.
template <u32 LINES, u32 THREADS, class Sums>
DEVICE void drain(const Product& job, const Work& work, u32 first_line, u32 split, Sums sum) {
    u32 line = threadIdx.x % LINES, output = work.output(first_line + line);
    if (output >= work.first->outputs || (work.is_gated && line & 8)) return;
    float scale = Row(work.first, output).sum_scale(), second_scale = Row(work.second, output).sum_scale();
    for (u32 at = threadIdx.x / LINES; at < work.tokens; at += THREADS / LINES) {
        u32 token = work.first_token + at;
        float value = scale * sum(at, line), gated = work.is_gated ? second_scale * sum(at, line + 8) : 0;
        if (job.splits == 1) {
            emit(job.ending, work, token, output, value, gated);
            continue;
        }
        ((float*)job.partials)[partial_at(job, split, work.part, token, output)] = value;
        if (work.is_gated) ((float*)job.partials)[partial_at(job, split, 1, token, output)] = gated;
    }
}

// Bound by memory: a block reads sixteen lines once, straight into registers, with its warps along the inputs.
KERNEL(project_few, Product, FEW_THREADS) {
    constexpr u32 WARPS = FEW_THREADS / 32, AHEAD = !ALIGNED ? 1 : BITS == 4 ? 2 : 4;
    __shared__ float totals[WARPS][FEW_TOKENS][17];
    const Work work = work_of(job, blockIdx.z, blockIdx.y, FEW_TOKENS);
    const u32 first_line = 16 * blockIdx.x, warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, run = threadIdx.x % 4;
    if (work.is_idle(first_line)) return;
    const Row rows[2] = {work.row(first_line + quad), work.row(first_line + quad + 8)};
    const Codebook codebooks[2] = {work.first, work.second};
    const u32 slabs = work.first->row_bytes / 64;
    auto inputs = [&](u32 token) { return job.inputs + (u64)(work.first_token + least(token, work.tokens - 1)) * job.stride; };
    const u16* tokens[2] = {inputs(quad), inputs(quad + 8)};
    float sums[2][4] = {};
    for (u32 first = warp; first < slabs; first += WARPS * AHEAD) {
        Words codes[AHEAD][2];
        RunScalings scalings[AHEAD][2];
#pragma unroll
        for (u32 at = 0; at < 2 * AHEAD; at++) {
            u32 slab = first + at / 2 * WARPS;
            if (slab >= slabs) continue;
            codes[at / 2][at % 2] = load_once(rows[at % 2].codes + 64 * slab + 16 * run);
            scalings[at / 2][at % 2].load(rows[at % 2], SLAB * slab + RUN * run);
        }
#pragma unroll
        for (u32 at = 0; at < AHEAD; at++) {
            u32 slab = first + at * WARPS, input = SLAB * slab + RUN * run;
            if (slab >= slabs) continue;
#pragma unroll UNROLLED_UNITS
            for (u32 unit = 0; unit < UNITS; unit++) {
                Words upper = dequantize(rows[0], codebooks[0], codes[at][0], scalings[at][0], input, unit);
                Words lower = dequantize(rows[1], codebooks[1], codes[at][1], scalings[at][1], input, unit);
                multiply(sums[0], upper, lower, Words(*(const Words*)(tokens[0] + input + 8 * unit)));
                if (work.tokens > 8) multiply(sums[1], upper, lower, Words(*(const Words*)(tokens[1] + input + 8 * unit)));
            }
        }
    }
#pragma unroll
    for (u32 at = 0; at < 8; at++) totals[warp][at / 4 * 8 + 2 * run + at % 2][quad + at % 4 / 2 * 8] = sums[at / 4][at % 4];
    __syncthreads();
    drain<16, FEW_THREADS>(job, work, first_line, 0, [&](u32 token, u32 line) {
        float total = 0;
        for (u32 each = 0; each < WARPS; each++) total += totals[each][token][line];
        return total;
    });
}

// A stage holds one slab of each line, and then a plane of inputs for each unit. The gap keeps planes in different banks.
constexpr u32 PLANE_BYTES = TILE_TOKENS * 64 + 128 / UNITS, STAGE_BYTES = TILE_LINES * 64 + UNITS * PLANE_BYTES;
static_assert(STAGES * STAGE_BYTES <= TILE_SHARED && TILE_TOKENS * (TILE_LINES + 4) * 4 <= TILE_SHARED, "");

// Bound by the tensor cores: each warp takes 32 lines by all of the block's tokens.
KERNEL(project_tiles, Product, TILE_LINES) {
    constexpr u32 THREADS = TILE_LINES, COLUMNS = TILE_TOKENS / 8;
    // Neighbouring blocks share their weights, and so find them in the second-level cache.
    const Work work = work_of(job, blockIdx.z / job.splits, blockIdx.x, TILE_TOKENS);
    const u32 first_line = TILE_LINES * blockIdx.y, split = blockIdx.z % job.splits;
    if (work.is_idle(first_line)) return;
    const u32 run = threadIdx.x % 4, line = threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4, slabs = work.first->row_bytes / 64;
    const u32 begin = slabs * split / job.splits, end = slabs * (split + 1) / job.splits;
    auto own = [&](u32 at) { return work.row(first_line + line + 8 * at); };
    const Row rows[4] = {own(0), own(1), own(2), own(3)};
    const Codebook codebooks[2] = {work.first, work.second};
    u8* shared = shared_memory();
    auto fetch = [&](u32 slab) {
        u8* stage = shared + (slab - begin) % STAGES * STAGE_BYTES;
        if (slab < end) {
#pragma unroll
            for (u32 at = 0; at < 4; at++) copy_async(stage + 64 * (line + 8 * at) + 16 * run, rows[at].codes + 64 * slab + 16 * run);
#pragma unroll
            for (u32 turn = 0; turn < TILE_TOKENS * 4 * UNITS / THREADS; turn++) {
                u32 at = turn * THREADS + threadIdx.x, token = at / (4 * UNITS), piece = at % (4 * UNITS);
                const u16* from = job.inputs + (u64)(work.first_token + least(token, work.tokens - 1)) * job.stride;
                u8* to = stage + TILE_LINES * 64 + piece % UNITS * PLANE_BYTES + 64 * token + piece / UNITS * 16;
                copy_async(to, (const u8*)(from + SLAB * slab + 8 * piece), token < work.tokens);
            }
        }
        commit_copies();
    };
    float sums[2][COLUMNS][4] = {};
    RunScalings scalings[4], next[4];
#pragma unroll
    for (u32 at = 0; at < 4; at++) next[at].load(rows[at], SLAB * begin + RUN * run);
    for (u32 ahead = 0; ahead < STAGES - 1; ahead++) fetch(begin + ahead);
    for (u32 slab = begin; slab < end; slab++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        fetch(slab + STAGES - 1);
        const u8* stage = shared + (slab - begin) % STAGES * STAGE_BYTES;
        const u32 input = SLAB * slab + RUN * run;
        Words codes[4];
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            codes[at] = *(const Words*)(stage + 64 * (line + 8 * at) + 16 * run), scalings[at] = next[at];
            next[at].load(rows[at], input + SLAB);
        }
#pragma unroll UNROLLED_UNITS
        for (u32 unit = 0; unit < UNITS; unit++) {
            Words weights[4];
#pragma unroll
            for (u32 at = 0; at < 4; at++) weights[at] = dequantize(rows[at], codebooks[at % 2], codes[at], scalings[at], input, unit);
#pragma unroll
            for (u32 column = 0; column < COLUMNS; column++) {
                if (column >= COLUMNS / 2 && work.tokens <= TILE_TOKENS / 2) continue;
                Words inputs = *(const Words*)(stage + TILE_LINES * 64 + unit * PLANE_BYTES + 512 * column + threadIdx.x % 32 * 16);
                multiply(sums[0][column], weights[0], weights[1], inputs);
                multiply(sums[1][column], weights[2], weights[3], inputs);
            }
        }
    }
    __syncthreads();
    float(*totals)[TILE_LINES + 4] = (float(*)[TILE_LINES + 4])shared;
#pragma unroll
    for (u32 at = 0; at < 8 * COLUMNS; at++) {
        u32 column = at / 8, tile = at / 4 % 2, value = at % 4;
        totals[8 * column + 2 * run + value % 2][line + 16 * tile + value / 2 * 8] = sums[tile][column][value];
    }
    __syncthreads();
    drain<TILE_LINES, THREADS>(job, work, first_line, split, [&](u32 token, u32 line) { return totals[token][line]; });
}

// What the others fall back on: no tensor cores, and no tricks with bits.
KERNEL(project_simply, Product, FEW_THREADS) {
    __shared__ float totals[FEW_TOKENS][16];
    const Work work = work_of(job, blockIdx.z, blockIdx.y, FEW_TOKENS);
    if (work.is_idle(16 * blockIdx.x)) return;
    constexpr u32 LANES = FEW_THREADS / 16;
    const Row row = work.row(16 * blockIdx.x + threadIdx.x / LANES);
    for (u32 token = 0; token < work.tokens; token++) {
        const u16* inputs = job.inputs + (u64)(work.first_token + token) * job.stride;
        float sum = 0;
        for (u32 at = threadIdx.x % LANES; at < work.first->inputs; at += LANES) {
            sum += row[at] * (INPUT == TYPE_F16 ? from_f16(inputs[at]) : from_bf16(inputs[at]));
        }
        sum = reduce<Sum, LANES>(sum);
        if (threadIdx.x % LANES == 0) totals[token][threadIdx.x / LANES] = sum;
    }
    __syncthreads();
    drain<16, FEW_THREADS>(job, work, 16 * blockIdx.x, 0, [&](u32 token, u32 line) { return totals[token][line]; });
}

// From the sums that split tiles or cuBLASLt have left, to results.
KERNEL(finish, Product, ROW_THREADS) {
    const Work work = work_of(job, blockIdx.z, blockIdx.x, 1);
    const u32 token = blockIdx.x, end = least(work.first->outputs, (blockIdx.y + 1) * FINISH_OUTPUTS);
    for (u32 output = blockIdx.y * FINISH_OUTPUTS + threadIdx.x; output < end; output += ROW_THREADS) {
        auto total = [&](const Matrix* matrix, u32 part) {
            float sum = 0;
            for (u32 split = 0; split < job.splits; split++) {
                u64 at = partial_at(job, split, part, token, output);
                sum += job.partial_type == TYPE_BF16  ? from_bf16(((const u16*)job.partials)[at])
                       : job.partial_type == TYPE_F32 ? ((const float*)job.partials)[at]
                                                      : ((const int*)job.partials)[at];
            }
            return job.token_scales ? sum * job.token_scales[token] * Row(matrix, output).sum_scale() : sum;
        };
        emit(job.ending, work, token, output, total(work.first, work.part), work.is_gated ? total(work.second, 1) : 0);
    }
}

// A token that another rank holds gets zeros.
KERNEL(embed, Embed, ROW_THREADS) {
    u32 id = job.ids[blockIdx.x], index = (id & PENDING ? job.picked[id & ~PENDING] : id) - job.table->column;
    const Matrix* table = job.table;
    for (u32 at = threadIdx.x; at < table->inputs; at += ROW_THREADS) {
        u32 column = table->order ? section<u32>(table, table->order)[at] : at;
        float value = table->input_scale ? section<float>(table, table->input_scale)[column] * job.scale : job.scale;
        put(job.out, blockIdx.x, column, index < table->outputs ? value * Row(table, index)[at] * Row(table, index).sum_scale() : 0);
    }
}
