// GEMM kernels. Weights are the MMA's A operand and tokens its B operand, so eight tokens fill an
// MMA tile.

// Unaligned groups are read one weight at a time, and unrolling that would spill registers.
constexpr int UNROLLED_FRAGMENTS = ALIGNED ? FRAGMENTS : 1;

// For few tokens, which is memory-bound. A block reads 16 weight rows once, directly into
// registers, and its warps split K.
KERNEL(gemm_skinny, GemmParams, SKINNY_THREADS) {
    constexpr u32 WARPS = SKINNY_THREADS / 32;
    // As many K tiles as leave two blocks room in the registers.
    constexpr u32 PREFETCH_DEPTH = !ALIGNED ? 1 : BITS >= 3 && BITS < 8 ? 2 : 4;
    __shared__ float totals[WARPS][SKINNY_M][17];
    const BlockTile block = block_tile(params, blockIdx.z, blockIdx.y, SKINNY_M);
    const u32 first_n = 16 * blockIdx.x;
    const u32 warp = threadIdx.x / 32;
    const u32 quad = threadIdx.x % 32 / 4;
    const u32 chunk = threadIdx.x % 4;
    if (block.is_idle(first_n)) {
        return;
    }
    const WeightRow rows[2] = {block.row(first_n + quad), block.row(first_n + quad + 8)};
    const Codebook codebooks[2] = {block.first, block.second};
    const u32 k_tiles = params.stride / TILE_K;
    auto inputs = [&](u32 token) {
        return params.inputs +
               (u64)(block.first_token + min_u32(token, block.tokens - 1)) * params.stride;
    };
    const u16* tokens[2] = {inputs(quad), inputs(quad + 8)};
    float acc[2][4] = {};
    for (u32 first_k_tile = warp; first_k_tile < k_tiles; first_k_tile += WARPS * PREFETCH_DEPTH) {
        Chunk codes[PREFETCH_DEPTH][2];
        ChunkQuantParams quant[PREFETCH_DEPTH][2];
#pragma unroll
        for (u32 i = 0; i < 2 * PREFETCH_DEPTH; i++) {
            u32 k_tile = first_k_tile + i / 2 * WARPS;
            if (k_tile >= k_tiles) {
                continue;
            }
            codes[i / 2][i % 2].load(rows[i % 2].codes, 4 * k_tile + chunk);
            quant[i / 2][i % 2].load(rows[i % 2].scales, TILE_K * k_tile + CHUNK_K * chunk);
        }
#pragma unroll
        for (u32 i = 0; i < PREFETCH_DEPTH; i++) {
            u32 k_tile = first_k_tile + i * WARPS;
            u32 input = TILE_K * k_tile + CHUNK_K * chunk;
            if (k_tile >= k_tiles) {
                continue;
            }
#pragma unroll UNROLLED_FRAGMENTS
            for (u32 fragment = 0; fragment < FRAGMENTS; fragment++) {
                Vec128 upper =
                    dequantize(rows[0], codebooks[0], codes[i][0], quant[i][0], input, fragment);
                Vec128 lower =
                    dequantize(rows[1], codebooks[1], codes[i][1], quant[i][1], input, fragment);
                mma_fragment(acc[0], upper, lower,
                             Vec128(*(const Vec128*)(tokens[0] + input + 8 * fragment)));
                if (block.tokens > 8) {
                    mma_fragment(acc[1], upper, lower,
                                 Vec128(*(const Vec128*)(tokens[1] + input + 8 * fragment)));
                }
            }
        }
    }
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
        totals[warp][i / 4 * 8 + 2 * chunk + i % 2][quad + i % 4 / 2 * 8] = acc[i / 4][i % 4];
    }
    __syncthreads();
    store_block<16, SKINNY_THREADS>(params, block, first_n, 0, [&](u32 token, u32 n) {
        float total = 0;
        for (u32 w = 0; w < WARPS; w++) {
            total += totals[w][token][n];
        }
        return total;
    });
}

// A pipeline stage holds one K tile of each weight row, then a plane of inputs for each fragment.
// The padding avoids bank conflicts.
constexpr u32 PLANE_BYTES = TILE_M * 64 + 128 / FRAGMENTS;
constexpr u32 STAGE_BYTES = STAGED_CODE_BYTES + FRAGMENTS * PLANE_BYTES;
static_assert(STAGES * STAGE_BYTES <= TILE_SHARED && TILE_M * (TILE_N + 4) * 4 <= TILE_SHARED, "");

// For many tokens, which is compute-bound. Each warp multiplies 32 weight rows by all of the
// block's tokens.
KERNEL(gemm_tiled, GemmParams, TILE_N) {
    constexpr u32 THREADS = TILE_N;
    constexpr u32 COLUMNS = TILE_M / 8;
    // Adjacent blocks share their weights, so they hit in L2.
    const BlockTile block = block_tile(params, blockIdx.z / params.splits, blockIdx.x, TILE_M);
    const u32 first_n = TILE_N * blockIdx.y;
    const u32 split = blockIdx.z % params.splits;
    if (block.is_idle(first_n)) {
        return;
    }
    const u32 chunk = threadIdx.x % 4;
    const u32 n = threadIdx.x / 32 * 32 + threadIdx.x % 32 / 4;
    const u32 k_tiles = params.stride / TILE_K;
    const u32 begin = k_tiles * split / params.splits;
    const u32 end = k_tiles * (split + 1) / params.splits;
    auto thread_row = [&](u32 i) { return block.row(first_n + n + 8 * i); };
    const WeightRow rows[4] = {thread_row(0), thread_row(1), thread_row(2), thread_row(3)};
    const Codebook codebooks[2] = {block.first, block.second};
    u8* shared = shared_memory();
    auto prefetch = [&](u32 k_tile) {
        u8* stage = shared + (k_tile - begin) % STAGES * STAGE_BYTES;
        if (k_tile < end) {
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                stage_codes(stage, n + 8 * i, rows[i].codes, k_tile, chunk);
            }
#pragma unroll
            for (u32 step = 0; step < TILE_M * 4 * FRAGMENTS / THREADS; step++) {
                u32 i = step * THREADS + threadIdx.x;
                u32 token = i / (4 * FRAGMENTS);
                u32 piece = i % (4 * FRAGMENTS);
                const u16* from =
                    params.inputs +
                    (u64)(block.first_token + min_u32(token, block.tokens - 1)) * params.stride;
                u8* to = stage + STAGED_CODE_BYTES + piece % FRAGMENTS * PLANE_BYTES + 64 * token +
                         piece / FRAGMENTS * 16;
                cp_async(to, (const u8*)(from + TILE_K * k_tile + 8 * piece), token < block.tokens);
            }
        }
        cp_async_commit();
    };
    float acc[2][COLUMNS][4] = {};
    ChunkQuantParams quant[4];
    ChunkQuantParams next[4];
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
        next[i].load(rows[i].scales, TILE_K * begin + CHUNK_K * chunk);
    }
    for (u32 stage = 0; stage < STAGES - 1; stage++) {
        prefetch(begin + stage);
    }
    for (u32 k_tile = begin; k_tile < end; k_tile++) {
        cp_async_wait<STAGES - 2>();
        __syncthreads();
        prefetch(k_tile + STAGES - 1);
        const u8* stage = shared + (k_tile - begin) % STAGES * STAGE_BYTES;
        const u32 input = TILE_K * k_tile + CHUNK_K * chunk;
        Chunk codes[4];
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            codes[i].read_staged(stage, 4 * (n + 8 * i) + chunk);
            quant[i] = next[i];
            next[i].load(rows[i].scales, input + TILE_K);
        }
#pragma unroll UNROLLED_FRAGMENTS
        for (u32 fragment = 0; fragment < FRAGMENTS; fragment++) {
            Vec128 weights[4];
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                weights[i] =
                    dequantize(rows[i], codebooks[i % 2], codes[i], quant[i], input, fragment);
            }
#pragma unroll
            for (u32 column = 0; column < COLUMNS; column++) {
                if (column >= COLUMNS / 2 && block.tokens <= TILE_M / 2) {
                    continue;
                }
                Vec128 inputs =
                    *(const Vec128*)(stage + STAGED_CODE_BYTES + fragment * PLANE_BYTES +
                                     512 * column + threadIdx.x % 32 * 16);
                mma_fragment(acc[0][column], weights[0], weights[1], inputs);
                mma_fragment(acc[1][column], weights[2], weights[3], inputs);
            }
        }
    }
    __syncthreads();
    float (*totals)[TILE_N + 4] = (float (*)[TILE_N + 4]) shared;
#pragma unroll
    for (u32 i = 0; i < 8 * COLUMNS; i++) {
        u32 column = i / 8;
        u32 tile = i / 4 % 2;
        u32 value = i % 4;
        totals[8 * column + 2 * chunk + value % 2][n + 16 * tile + value / 2 * 8] =
            acc[tile][column][value];
    }
    __syncthreads();
    store_block<TILE_N, THREADS>(params, block, first_n, split,
                                 [&](u32 token, u32 n) { return totals[token][n]; });
}

// The fallback, with no tensor cores and no bit tricks.
KERNEL(gemm_simple, GemmParams, SKINNY_THREADS) {
    __shared__ float totals[SKINNY_M][16];
    const BlockTile block = block_tile(params, blockIdx.z, blockIdx.y, SKINNY_M);
    if (block.is_idle(16 * blockIdx.x)) {
        return;
    }
    constexpr u32 LANES = SKINNY_THREADS / 16;
    const WeightRow row = block.row(16 * blockIdx.x + threadIdx.x / LANES);
    for (u32 token = 0; token < block.tokens; token++) {
        const u16* inputs = params.inputs + (u64)(block.first_token + token) * params.stride;
        float sum = 0;
        for (u32 i = threadIdx.x % LANES; i < block.first->inputs; i += LANES) {
            sum += row[i] * (INPUT == TYPE_F16 ? from_f16(inputs[i]) : from_bf16(inputs[i]));
        }
        sum = reduce<Sum, LANES>(sum);
        if (threadIdx.x % LANES == 0) {
            totals[token][threadIdx.x / LANES] = sum;
        }
    }
    __syncthreads();
    store_block<16, SKINNY_THREADS>(params, block, 16 * blockIdx.x, 0,
                                    [&](u32 token, u32 n) { return totals[token][n]; });
}

// Reduces the partial sums of split-K or of cuBLASLt, and applies the epilogue.
KERNEL(reduce_and_epilogue, GemmParams, ROW_THREADS) {
    const BlockTile block = block_tile(params, blockIdx.z, blockIdx.x, 1);
    const u32 token = blockIdx.x;
    const u32 end = min_u32(block.first->outputs, (blockIdx.y + 1) * REDUCE_BLOCK_OUTPUTS);
    for (u32 output = blockIdx.y * REDUCE_BLOCK_OUTPUTS + threadIdx.x; output < end;
         output += ROW_THREADS) {
        auto total = [&](const WeightHeader* matrix, u32 part) {
            float sum = 0;
            for (u32 split = 0; split < params.splits; split++) {
                u64 offset = partial_offset(params, split, part, token, output);
                sum += params.partial_type == TYPE_BF16
                           ? from_bf16(((const u16*)params.partials)[offset])
                       : params.partial_type == TYPE_F32 ? ((const float*)params.partials)[offset]
                                                         : ((const int*)params.partials)[offset];
            }
            return params.token_scales ? sum * params.token_scales[token] *
                                             WeightRow(matrix, output).channel_scale()
                                       : sum;
        };
        apply_epilogue(params.epilogue, block, token, output, total(block.first, block.part),
                       block.is_gated ? total(block.second, 1) : 0);
    }
}
