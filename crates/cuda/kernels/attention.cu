// Paged attention for heads of DIM numbers, over a cache of the type CACHE.
//
// A page is one head's 32 keys and then its 32 values, padded to WIDTH. If LATENT, the keys are the values too.
// The queries of one slice and KV head form a
// list, token after token and head after head, and a block takes a span of that.

constexpr u32 WIDTH = (DIM + 15) / 16 * 16, ROW_BYTES = WIDTH * (CACHE == TYPE_FP8 ? 1 : 2);
constexpr u32 VALUES_AT = LATENT ? 0 : 32 * ROW_BYTES, PAGE_BYTES = VALUES_AT + 32 * ROW_BYTES;
// In shared memory, where the gap keeps eight rows in different banks.
constexpr u32 PITCH = 2 * WIDTH + 16;
constexpr float NO_PEAK = -1e30f;

DEVICE u8* page_of(const Pages& pages, u32 block, u32 head) { return pages.first + block * pages.block_bytes + head * PAGE_BYTES; }

DEVICE float scale_of(const float* scale) { return CACHE == TYPE_FP8 && scale ? *scale : 1; }

// A warp for each head of each row: queries, then keys, then values.
KERNEL(remember, Remember, 128) {
    const Pages& pages = job.pages;
    u32 row = blockIdx.x, index = 4 * blockIdx.y + threadIdx.x / 32, queries = pages.end_query - pages.first_query;
    if (index >= queries + job.kinds * pages.heads) return;
    bool is_query = index < queries, is_value = index >= queries + pages.heads;
    u32 head = (index - queries) % pages.heads, pairs = is_value ? 0 : job.pairs, slot = job.slots[row];
    u32 first = is_query ? (pages.first_query + index) * DIM : (is_value ? job.value_column : job.key_column) + head * DIM;
    u32 unnormed = LATENT ? 2 * pairs : 0;
    Normed rest = normed<32>(is_value ? job.value_norm : is_query ? job.query_norm : job.key_norm, job.qkv, row, first + unnormed, DIM - unnormed);
    auto value_at = [&](u32 at) { return at < unnormed ? get(job.qkv, row, first + at) : rest[at - unnormed]; };
    u8* cached = page_of(pages, slot / 32, head) + (32 * is_value + slot % 32) * ROW_BYTES;
    float scale = scale_of(is_value ? pages.value_scale : pages.key_scale);
    auto store = [&](u32 at, float value) {
        if (is_query) {
            if (at < DIM) put(job.qkv, row, first + at, value);
        } else if (CACHE == TYPE_FP8) {
            cached[at] = to_fp8(value / scale);
        } else {
            ((u16*)cached)[at] = pack_bf16(value, 0);
        }
    };
    for (u32 at = threadIdx.x % 32; at < WIDTH; at += 32) {
        if (at < pairs) {
            float x = value_at(at), y = value_at(pairs + at), cos = get(job.angles, row, at), sin = get(job.angles, row, pairs + at);
            store(at, x * cos - y * sin), store(pairs + at, y * cos + x * sin);
        } else if (at >= 2 * pairs) {
            store(at, at < DIM ? value_at(at) : 0);
        }
    }
}

struct Query {
    u32 row, column;
    // The positions that it sees.
    u32 begin, end;
    bool is_ours;
};

DEVICE Query query_of(const Attend& job, const Span& span, u32 index) {
    u32 at = span.first + least(index, span.queries - 1), token = at / job.group, end = span.start + token + 1;
    u32 head = (job.first_head + blockIdx.y) * job.group + at % job.group;
    bool is_ours = index < span.queries && head >= job.pages.first_query && head < job.pages.end_query;
    return {span.row + token, head * DIM, span.sees || end < job.window ? 0 : end - job.window, span.sees ? span.sees : end, is_ours};
}

// In powers of two.
DEVICE float score_of(const Attend& job, float product, float scale) {
    return job.cap ? job.cap * LOG2_E * (1 - 2 / (1 + fast_exp2(product * (2 * LOG2_E * scale / job.cap)))) : product * (scale * LOG2_E);
}

// What a query's sink adds to its mass.
DEVICE float sink_of(const Attend& job, const Query& query, float peak) {
    return job.sinks ? fast_exp2(job.sinks[query.column / DIM] * LOG2_E - peak) : 0;
}

// A split's unscaled sums for one query, and then its peak and its mass.
DEVICE float* partial_of(const Attend& job, u32 split, u32 query) {
    return job.partials + ((u64)((blockIdx.x * gridDim.y + blockIdx.y) * job.splits + split) * 16 + query) * (DIM + 2);
}

#if DIM <= WIDEST_TILED_HEAD

// Each warp takes TILES times sixteen queries through the pages, while the next page arrives.
template <u32 WARPS, u32 TILES>
DEVICE void attend(const Attend& job) {
    constexpr u32 THREADS = 32 * WARPS, QUERIES = 16 * TILES * WARPS, PIECES = ROW_BYTES / 16;
    constexpr u32 STAGE_PITCH = CACHE == TYPE_FP8 ? ROW_BYTES : PITCH;
    const Span span = job.spans[blockIdx.x];
    const u32 lane = threadIdx.x % 32, first_query = threadIdx.x / 32 * 16 * TILES;
    const Query first = query_of(job, span, 0), last = query_of(job, span, QUERIES);
    const u32 all_pages = divide_up(last.end, 32) - first.begin / 32, each = divide_up(all_pages, job.splits);
    const u32 begin = first.begin / 32 + least(each * blockIdx.z, all_pages);
    const u32 end = first.begin / 32 + least(each * (blockIdx.z + 1), all_pages);
    u8 *queries = shared_memory(), *stages = queries + QUERIES * PITCH, *widened = stages + 128 * STAGE_PITCH;
    auto block_at = [&](u32 page) { return page < end ? span.blocks[page - span.first_page] : 0; };
    auto fetch = [&](u32 page, u32 block) {
        const u8* from = page_of(job.pages, block, blockIdx.y);
        u8* to = stages + page % 2 * 64 * STAGE_PITCH;
#pragma unroll 8
        for (u32 at = threadIdx.x; at < 64 * PIECES; at += THREADS) {
            // What lies past the end may be anything, and zero times that must be zero.
            copy_async(to + at / PIECES * STAGE_PITCH + at % PIECES * 16, from + 16 * (LATENT ? at % (32 * PIECES) : at), 32 * page + at / PIECES % 32 < last.end);
        }
        commit_copies();
    };
    if (begin < end) fetch(begin, block_at(begin));
    u32 next_block = block_at(begin + 1);
    for (u32 index = first_query; index < first_query + 16 * TILES; index++) {
        Query query = query_of(job, span, index);
#pragma unroll
        for (u32 at = lane; at < WIDTH; at += 32) {
            ((u16*)(queries + index * PITCH))[at] = query.is_ours && at < DIM ? pack_bf16(get(job.qkv, query.row, query.column + at), 0) : 0;
        }
    }

    // A lane holds two rows of each tile.
    float sums[TILES][WIDTH / 8][4] = {}, peaks[2 * TILES], masses[2 * TILES] = {};
    auto index_at = [&](u32 row) { return first_query + 8 * row + lane / 4; };
#pragma unroll
    for (u32 row = 0; row < 2 * TILES; row++) peaks[row] = NO_PEAK;
    const float scale = job.scale * scale_of(job.pages.key_scale);
    for (u32 page = begin; page < end; page++) {
        await_copies<0>();
        __syncthreads();
        if (page + 1 < end) fetch(page + 1, next_block);
        next_block = block_at(page + 2);
        const u8* keys = stages + page % 2 * 64 * STAGE_PITCH;
        if (CACHE == TYPE_FP8) {
#pragma unroll 4
            for (u32 at = threadIdx.x; at < 64 * WIDTH / 8; at += THREADS) {
                u64 codes = ((const u64*)keys)[at];
                Words pairs = {{fp8_to_bf16(codes, 0), fp8_to_bf16(codes, 1), fp8_to_bf16(codes >> 32, 0), fp8_to_bf16(codes >> 32, 1)}};
                *(Words*)(widened + at / (WIDTH / 8) * PITCH + at % (WIDTH / 8) * 16) = pairs;
            }
            __syncthreads();
            keys = widened;
        }
        if (first_query >= span.queries) continue;

        float scores[TILES][4][4] = {};
#pragma unroll
        for (u32 step = 0; step < WIDTH / 16; step++) {
            const u8* key = keys + (lane % 8 + lane / 16 * 8) * PITCH + 32 * step + lane / 8 % 2 * 16;
            Words early = load_matrices(key), late = load_matrices(key + 16 * PITCH);
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                Words query = load_matrices(queries + (first_query + 16 * tile + lane % 16) * PITCH + 32 * step + lane / 16 * 16);
                mma_bf16(scores[tile][0], query, early.at[0], early.at[1]), mma_bf16(scores[tile][1], query, early.at[2], early.at[3]);
                mma_bf16(scores[tile][2], query, late.at[0], late.at[1]), mma_bf16(scores[tile][3], query, late.at[2], late.at[3]);
            }
        }

        const bool is_seen_by_all = 32 * page >= last.begin && 32 * page + 32 <= first.end;
        Words weights[TILES][2];
#pragma unroll
        for (u32 row = 0; row < 2 * TILES; row++) {
            float own[8], peak = peaks[row];
#pragma unroll
            for (u32 at = 0; at < 8; at++) own[at] = score_of(job, scores[row / 2][at / 2][row % 2 * 2 + at % 2], scale);
            if (!is_seen_by_all) {
                Query query = query_of(job, span, index_at(row));
#pragma unroll
                for (u32 at = 0; at < 8; at++) {
                    u32 position = 32 * page + at / 2 * 8 + lane % 4 * 2 + at % 2;
                    if (position < query.begin || position >= query.end) own[at] = minus_infinity();
                }
            }
#pragma unroll
            for (u32 at = 0; at < 8; at++) peak = fmaxf(peak, own[at]);
            peak = reduce<Largest, 4>(peak);
            float fading = fast_exp2(peaks[row] - peak);
            peaks[row] = peak, masses[row] *= fading;
#pragma unroll
            for (u32 at = 0; at < 4; at++) {
                float even = fast_exp2(own[2 * at] - peak), odd = fast_exp2(own[2 * at + 1] - peak);
                masses[row] += even + odd, weights[row / 2][at / 2].at[at % 2 * 2 + row % 2] = pack_bf16(even, odd);
            }
#pragma unroll
            for (u32 at = 0; at < WIDTH / 4; at++) sums[row / 2][at / 2][row % 2 * 2 + at % 2] *= fading;
        }

#pragma unroll
        for (u32 at = 0; at < WIDTH / 8; at++) {
            u32 half = at % 2, step = at / 2;
            Words values = load_transposed(keys + (32 + 16 * half + lane % 16) * PITCH + 32 * step + lane / 16 * 16);
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                mma_bf16(sums[tile][2 * step], weights[tile][half], values.at[0], values.at[1]);
                mma_bf16(sums[tile][2 * step + 1], weights[tile][half], values.at[2], values.at[3]);
            }
        }
    }

#pragma unroll
    for (u32 row = 0; row < 2 * TILES; row++) {
        float mass = reduce<Sum, 4>(masses[row]);
        Query query = query_of(job, span, index_at(row));
        if (!query.is_ours) continue;
        float factor = scale_of(job.pages.value_scale) / (mass + sink_of(job, query, peaks[row]));
        float* partial = WARPS == 1 && job.splits > 1 ? partial_of(job, blockIdx.z, index_at(row)) : nullptr;
        u16* out = (u16*)job.out.values + (u64)query.row * job.out.stride + query.column;
        if (partial && lane % 4 == 0) partial[DIM] = peaks[row], partial[DIM + 1] = mass;
#pragma unroll
        for (u32 at = 0; at < WIDTH / 4; at++) {
            u32 column = at / 2 * 8 + lane % 4 * 2 + at % 2;
            float sum = sums[row / 2][at / 2][row % 2 * 2 + at % 2];
            if (column >= DIM) continue;
            if (partial) {
                partial[column] = sum;
            } else {
                out[column] = pack_bf16(sum * factor, 0);
            }
        }
    }
}

KERNEL(attend_few, Attend, 32) { attend<1, 1>(job); }

KERNEL(attend_many, Attend, 128) { attend<4, MANY_QUERIES / 64>(job); }

#endif

KERNEL(merge_splits, Attend, 128) {
    const Query query = query_of(job, job.spans[blockIdx.x], blockIdx.z);
    if (!query.is_ours) return;
    float peak = NO_PEAK;
#pragma unroll 8
    for (u32 split = 0; split < job.splits; split++) peak = fmaxf(peak, partial_of(job, split, blockIdx.z)[DIM]);
    for (u32 at = threadIdx.x; at < DIM; at += 128) {
        float sum = 0, mass = sink_of(job, query, peak);
#pragma unroll 8
        for (u32 split = 0; split < job.splits; split++) {
            const float* partial = partial_of(job, split, blockIdx.z);
            float share = fast_exp2(partial[DIM] - peak);
            sum += share * partial[at], mass += share * partial[DIM + 1];
        }
        put(job.out, query.row, query.column + at, sum * scale_of(job.pages.value_scale) / mass);
    }
}

// For the widest heads, and to fall back on: a warp for each query, and a position at a time.
KERNEL(attend_simply, Attend, 32) {
    const Span span = job.spans[blockIdx.x];
    const Query query = query_of(job, span, blockIdx.z);
    if (!query.is_ours) return;
    constexpr u32 EACH = (DIM + 31) / 32;
    float own[EACH], sums[EACH] = {}, peak = NO_PEAK, mass = 0;
    auto column = [](u32 at) { return 32 * at + threadIdx.x; };
    auto cached = [&](const u8* row, u32 at) {
        return column(at) >= DIM ? 0 : CACHE == TYPE_FP8 ? from_fp8(row[column(at)]) : from_bf16(((const u16*)row)[column(at)]);
    };
#pragma unroll
    for (u32 at = 0; at < EACH; at++) own[at] = column(at) < DIM ? get(job.qkv, query.row, query.column + column(at)) : 0;
    for (u32 position = query.begin; position < query.end; position++) {
        const u8* key = page_of(job.pages, span.blocks[position / 32 - span.first_page], blockIdx.y) + position % 32 * ROW_BYTES;
        float product = 0;
#pragma unroll
        for (u32 at = 0; at < EACH; at++) product += own[at] * cached(key, at);
        float score = score_of(job, reduce<Sum, 32>(product), job.scale * scale_of(job.pages.key_scale)), before = peak;
        peak = fmaxf(peak, score);
        float fading = fast_exp2(before - peak), weight = fast_exp2(score - peak);
        mass = mass * fading + weight;
#pragma unroll
        for (u32 at = 0; at < EACH; at++) sums[at] = sums[at] * fading + weight * cached(key + VALUES_AT, at);
    }
    mass += sink_of(job, query, peak);
#pragma unroll
    for (u32 at = 0; at < EACH; at++) {
        if (column(at) < DIM) put(job.out, query.row, query.column + column(at), sums[at] * scale_of(job.pages.value_scale) / mass);
    }
}
