// The indexer of sparse attention (https://arxiv.org/abs/2512.02556). It scores blocks of a
// sequence's entries with each token's queries on tensor cores, and selects the best.

// The token of a row of the grid.
struct IndexToken {
    TokenContext context;
    u32 entries;
    u32 blocks;
};

DEVICE IndexToken index_token(const IndexerParams& params) {
    const TokenContext context = params.entries.tokens[blockIdx.y];
    const u32 entries = (context.position + 1) / params.entries.tokens_per_entry;
    return {context, entries, ceil_div(entries, params.block_entries)};
}

DEVICE float* scores_of(const IndexerParams& params, u32 group) {
    return params.scores + (u64)(blockIdx.y * params.groups + group) * params.score_stride;
}

// Sixteen heads' queries, in a warp's registers. A lane has eight neighbours of every 32 numbers,
// here and in an entry, so that it reads the entry 16 bytes at a time.
struct HeadTile {
    Vec128 fragments[ENTRY_DIM / 16];

    DEVICE HeadTile(const IndexerParams& params, u32 first_head) {
#pragma unroll
        for (u32 i = 0; i < ENTRY_DIM / 4; i++) {
            u32 head = first_head + threadIdx.x % 32 / 4 + i % 2 * 8;
            u32 column = i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8 / 2 * 2;
            auto half = [&](u32 at) -> u32 {
                return head < params.num_heads && at < DIM
                           ? to_finite_f16(load_value(params.queries, blockIdx.y, head * DIM + at))
                           : 0;
            };
            fragments[i / 4].word[i % 4] = half(column) | half(column + 1) << 16;
        }
    }

    // With eight entries, of which those from `end` on repeat the last. A lane gets heads
    // `lane / 4` and `lane / 4 + 8`, each by entries `lane % 4 * 2` and the next.
    DEVICE void multiply(const IndexerParams& params, const IndexToken& token, u32 first, u32 end,
                         float (&products)[4]) const {
        const u32 entry = min_u32(first + threadIdx.x % 32 / 4, end - 1);
        const Vec128* key = (const Vec128*)entry_address(params.entries, token.context, entry);
#pragma unroll
        for (u32 step = 0; step < ENTRY_DIM / 32; step++) {
            const Vec128 halves = key[4 * step + threadIdx.x % 4];
            mma_f16(products, fragments[2 * step], halves.word[0], halves.word[1]);
            mma_f16(products, fragments[2 * step + 1], halves.word[2], halves.word[3]);
        }
    }
};

// The lightning indexer's sum over heads of `weight * relu(query · entry)`.
KERNEL(lightning_scores, IndexerParams, INDEX_THREADS) {
    const IndexToken token = index_token(params);
    const u32 lane = threadIdx.x % 32;
    const u32 first = (blockIdx.x * INDEX_THREADS + threadIdx.x) / 32 * WARP_ENTRIES;
    if (token.blocks <= params.top_k || first >= token.entries) {
        return;
    }
    float sums[WARP_ENTRIES / 8][2] = {};
    for (u32 first_head = 0; first_head < params.num_heads; first_head += 16) {
        const HeadTile heads(params, first_head);
        float weights[2];
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            u32 head = min_u32(first_head + lane / 4 + 8 * i, params.num_heads - 1);
            weights[i] = params.weights.values ? load_value(params.weights, blockIdx.y, head) : 1;
        }
#pragma unroll
        for (u32 tile = 0; tile < WARP_ENTRIES / 8; tile++) {
            float products[4] = {};
            heads.multiply(params, token, first + 8 * tile, token.entries, products);
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                sums[tile][i % 2] += weights[i / 2] * fmaxf(products[i], 0);
            }
        }
    }
#pragma unroll
    for (u32 i = 0; i < WARP_ENTRIES / 4; i++) {
        float sum = sums[i / 2][i % 2];
#pragma unroll
        for (int mask = 4; mask < 32; mask *= 2) {
            sum += shuffle_xor(sum, mask);
        }
        u32 entry = first + i / 2 * 8 + lane * 2 + i % 2;
        if (lane < 4 && entry < token.entries) {
            scores_of(params, 0)[entry] = sum;
        }
    }
}

// Each head's largest `query · entry` in a block of entries, which one warp takes.
KERNEL(block_max_scores, IndexerParams, INDEX_THREADS) {
    const IndexToken token = index_token(params);
    const u32 block = (blockIdx.x * INDEX_THREADS + threadIdx.x) / 32;
    if (token.blocks <= params.top_k || block >= token.blocks) {
        return;
    }
    const u32 end = min_u32((block + 1) * params.block_entries, token.entries);
    const bool is_local = block + params.local_blocks >= token.blocks;
    for (u32 first_head = 0; first_head < params.num_heads; first_head += 16) {
        const HeadTile heads(params, first_head);
        float maxima[2] = {minus_infinity(), minus_infinity()};
        for (u32 first = block * params.block_entries; first < end; first += 8) {
            float products[4] = {};
            heads.multiply(params, token, first, end, products);
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                maxima[i / 2] = fmaxf(maxima[i / 2], products[i]);
            }
        }
#pragma unroll
        for (u32 i = 0; i < 2; i++) {
            u32 head = first_head + threadIdx.x % 32 / 4 + 8 * i;
            float score = reduce<Max, 4>(maxima[i]);
            if (threadIdx.x % 4 == 0 && head < params.num_heads) {
                scores_of(params, head)[block] = is_local ? -minus_infinity() : score;
            }
        }
    }
}

struct PrefixSum {
    // Of the earlier threads' values.
    u32 before;
    u32 total;
};

DEVICE PrefixSum prefix_sum(u32 value) {
    __shared__ u32 warps[ROW_THREADS / 32];
    u32 before = 0;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
        u32 other = shuffle_xor(value, mask);
        before += threadIdx.x & mask ? other : 0;
        value += other;
    }
    __syncthreads();
    if (threadIdx.x % 32 == 0) {
        warps[threadIdx.x / 32] = value;
    }
    __syncthreads();
    u32 total = 0;
    for (u32 warp = 0; warp < ROW_THREADS / 32; warp++) {
        before += warp < threadIdx.x / 32 ? warps[warp] : 0;
        total += warps[warp];
    }
    return {before, total};
}

DEVICE u32 score_key(float score) {
    return sort_key(score, 0) >> 32;
}

// The `k`th largest key, and how many of those equal to it are among the `k` largest.
struct Threshold {
    u32 key;
    u32 ties;
};

// Radix select, a byte at a time. Each thread has one value of that byte, from the largest.
DEVICE Threshold find_threshold(const float* scores, u32 count, u32 k) {
    static_assert(ROW_THREADS == 256, "");
    __shared__ u32 histogram[256];
    __shared__ Threshold narrowed;
    Threshold threshold = {0, k};
    for (int shift = 24; shift >= 0; shift -= 8) {
        histogram[threadIdx.x] = 0;
        __syncthreads();
        for (u32 i = threadIdx.x; i < count; i += ROW_THREADS) {
            u32 key = score_key(scores[i]);
            if ((key ^ threshold.key) >> shift < 256) {
                atomicAdd(&histogram[255 - (key >> shift & 255)], 1u);
            }
        }
        __syncthreads();
        const u32 equal = histogram[threadIdx.x];
        const u32 above = prefix_sum(equal).before;
        if (above < threshold.ties && threshold.ties <= above + equal) {
            narrowed = {threshold.key | (255 - threadIdx.x) << shift, threshold.ties - above};
        }
        __syncthreads();
        threshold = narrowed;
    }
    return threshold;
}

// Lists one group's best blocks in rising order, then any incomplete run, and then -1. Ties go to
// the earliest.
KERNEL(select_blocks, IndexerParams, ROW_THREADS) {
    const IndexToken token = index_token(params);
    const u32 len = params.top_k + params.selects_tail;
    const u32 selected = min_u32(token.blocks, params.top_k);
    const bool drops_blocks = selected < token.blocks;
    const bool has_tail =
        params.selects_tail && (token.context.position + 1) % params.entries.tokens_per_entry;
    auto store = [&](u32 index, float block) {
        store_value(params.out, blockIdx.y, blockIdx.x * len + index, block);
    };
    for (u32 i = drops_blocks * selected + threadIdx.x; i < len; i += ROW_THREADS) {
        store(i, i < selected ? i : i == selected && has_tail ? token.blocks : -1.0f);
    }
    if (!drops_blocks) {
        return;
    }
    const float* scores = scores_of(params, blockIdx.x);
    const Threshold threshold = find_threshold(scores, token.blocks, params.top_k);
    for (u32 first = 0, above = 0, ties = 0; first < token.blocks; first += ROW_THREADS) {
        const u32 block = first + threadIdx.x;
        const u32 key = block < token.blocks ? score_key(scores[block]) : 0;
        const bool is_above = key > threshold.key;
        const bool is_tie = key == threshold.key && block < token.blocks;
        // One sum counts both, in its two halves.
        const PrefixSum sum = prefix_sum(is_above | is_tie << 16);
        const u32 earlier_ties = ties + (sum.before >> 16);
        if (is_above || (is_tie && earlier_ties < threshold.ties)) {
            store(above + (sum.before & 0xffff) + min_u32(earlier_ties, threshold.ties), block);
        }
        above += sum.total & 0xffff;
        ties += sum.total >> 16;
    }
}
