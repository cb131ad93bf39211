// Paged FlashAttention (https://arxiv.org/abs/2205.14135), with split-KV decode.
//
// The queries of one slice that share a KV head (GQA) are listed by token and then by head. A block
// takes one tile of that list.

// A row's stride in shared memory. The padding avoids bank conflicts.
constexpr u32 PITCH = 2 * PADDED_DIM + 16;
constexpr float INITIAL_MAX = -1e30f;

struct Query {
    u32 row;
    u32 column;
    // The positions that it attends to.
    u32 begin;
    u32 end;
    bool is_valid;
};

DEVICE Query query_at(const AttentionParams& params, const QueryTile& query_tile, u32 index) {
    u32 query_index = query_tile.first_query + min_u32(index, query_tile.queries - 1);
    u32 token = query_index / params.queries_per_kv;
    u32 end = query_tile.start + token + 1;
    u32 head = (params.first_head + blockIdx.y) * params.queries_per_kv +
               query_index % params.queries_per_kv;
    bool is_valid = index < query_tile.queries && head >= params.cache.first_query &&
                    head < params.cache.end_query;
    return {query_tile.row + token, head * DIM,
            query_tile.bidirectional_len || end < params.window ? 0 : end - params.window,
            query_tile.bidirectional_len ? query_tile.bidirectional_len : end, is_valid};
}

// The keys that one query sees, numbered from 0: with sparse attention, those of the blocks that it
// has selected.
struct VisibleKeys {
    // Null if it sees every position from `begin` on.
    const float* blocks;
    u32 block_size;
    u32 begin;
    u32 count;

    DEVICE u32 position(u32 key) const {
        return blocks ? (u32)blocks[key / block_size] * block_size + key % block_size : begin + key;
    }
};

DEVICE VisibleKeys visible_keys(const AttentionParams& params, const Query& query) {
    const SelectionView& selection = params.selection;
    if (!selection.blocks || query.end <= selection.first_sparse_position) {
        return {nullptr, 1, query.begin, query.end - query.begin};
    }
    const float* blocks = selection.blocks + (u64)query.row * selection.stride +
                          query.column / DIM / selection.heads_per_group * selection.len;
    // The list ends in -1s, and its last block may be cut short by the token's own position.
    u32 last = 0;
    for (u32 end = selection.len; last + 1 < end;) {
        u32 middle = (last + end) / 2;
        last = blocks[middle] < 0 ? last : middle;
        end = blocks[middle] < 0 ? middle : end;
    }
    u32 size = selection.block_size;
    return {blocks, size, 0, last * size + min_u32(size, query.end - (u32)blocks[last] * size)};
}

DEVICE const u8* key_address(const AttentionParams& params, const QueryTile& query_tile,
                             u32 position) {
    u32 block = query_tile.block_table[position / 32 - query_tile.first_page];
    return page_address(params.cache, block, blockIdx.y) + position % 32 * ROW_BYTES;
}

// The scaled and soft-capped score, times log2(e) for use with exp2.
DEVICE float scaled_score(const AttentionParams& params, float product, float scale) {
    return params.soft_cap
               ? params.soft_cap * LOG2_E *
                     (1 - 2 / (1 + fast_exp2(product * (2 * LOG2_E * scale / params.soft_cap))))
               : product * (scale * LOG2_E);
}

// The attention sink's term in the softmax denominator.
DEVICE float sink_weight(const AttentionParams& params, const Query& query, float row_max) {
    return params.sinks ? fast_exp2(params.sinks[query.column / DIM] * LOG2_E - row_max) : 0;
}

// One query's state in one KV split: its unnormalized output, its row max and its row sum.
DEVICE float* partial_state(const AttentionParams& params, u32 split, u32 query) {
    return params.partials +
           ((u64)((blockIdx.x * gridDim.y + blockIdx.y) * params.splits + split) * 16 + query) *
               (DIM + 2);
}

#if DIM <= MAX_FLASH_HEAD_DIM

// Each warp runs 16 * TILES queries over the pages with an online softmax, while the next page is
// prefetched.
//
// With IS_SPARSE, a tile's queries have one selection. Its keys are gathered into pages as they are
// copied, and their numbers take the place of positions.
template <u32 WARPS, u32 TILES, bool IS_SPARSE = false>
DEVICE void flash_attention(const AttentionParams& params) {
    constexpr u32 THREADS = 32 * WARPS;
    constexpr u32 QUERIES = 16 * TILES * WARPS;
    constexpr u32 CHUNKS = ROW_BYTES / 16;
    constexpr u32 STAGE_PITCH = CACHE == TYPE_FP8 ? ROW_BYTES : PITCH;
    const QueryTile query_tile = params.tiles[blockIdx.x];
    const u32 lane = threadIdx.x % 32;
    const u32 first_query = threadIdx.x / 32 * 16 * TILES;
    const VisibleKeys visible =
        IS_SPARSE ? visible_keys(params, query_at(params, query_tile, 0)) : VisibleKeys{};
    auto masked_query = [&](u32 index) {
        Query query = query_at(params, query_tile, index);
        return IS_SPARSE ? Query{query.row, query.column, 0, visible.count, query.is_valid} : query;
    };
    const Query first = masked_query(0);
    const Query last = masked_query(QUERIES);
    const u32 all_pages = ceil_div(last.end, 32) - first.begin / 32;
    const u32 pages_per_split = ceil_div(all_pages, params.splits);
    const u32 begin = first.begin / 32 + min_u32(pages_per_split * blockIdx.z, all_pages);
    const u32 end = first.begin / 32 + min_u32(pages_per_split * (blockIdx.z + 1), all_pages);
    u8* queries = shared_memory();
    u8* stages = queries + QUERIES * PITCH;
    u8* widened = stages + 128 * STAGE_PITCH;
    auto block_at = [&](u32 page) {
        return !IS_SPARSE && page < end ? query_tile.block_table[page - query_tile.first_page] : 0;
    };
    auto prefetch = [&](u32 page, u32 block) {
        const u8* from = page_address(params.cache, block, blockIdx.y);
        u8* to = stages + page % 2 * 64 * STAGE_PITCH;
        __shared__ const u8* gathered[32];
        if constexpr (IS_SPARSE) {
            u32 key = min_u32(32 * page + lane, visible.count - 1);
            gathered[lane] = key_address(params, query_tile, visible.position(key));
            __syncthreads();
        }
#pragma unroll 8
        for (u32 i = threadIdx.x; i < 64 * CHUNKS; i += THREADS) {
            const u8* chunk = IS_SPARSE ? gathered[i / CHUNKS % 32] +
                                              i / CHUNKS / 32 * VALUES_OFFSET + i % CHUNKS * 16
                                        : from + 16 * (IS_MLA ? i % (32 * CHUNKS) : i);
            // Slots past the end may hold NaN, which a zero probability would not cancel, so they
            // are zero-filled.
            cp_async(to + i / CHUNKS * STAGE_PITCH + i % CHUNKS * 16, chunk,
                     32 * page + i / CHUNKS % 32 < last.end);
        }
        cp_async_commit();
    };
    if (begin < end) {
        prefetch(begin, block_at(begin));
    }
    u32 next_block = block_at(begin + 1);
    for (u32 index = first_query; index < first_query + 16 * TILES; index++) {
        Query query = query_at(params, query_tile, index);
#pragma unroll
        for (u32 i = lane; i < PADDED_DIM; i += 32) {
            ((u16*)(queries + index * PITCH))[i] =
                query.is_valid && i < DIM
                    ? pack_bf16(load_value(params.qkv, query.row, query.column + i), 0)
                    : 0;
        }
    }

    // A lane holds two rows of each tile.
    float acc[TILES][PADDED_DIM / 8][4] = {};
    float running_max[2 * TILES];
    float running_sum[2 * TILES] = {};
    auto index_at = [&](u32 row) { return first_query + 8 * row + lane / 4; };
#pragma unroll
    for (u32 row = 0; row < 2 * TILES; row++) {
        running_max[row] = INITIAL_MAX;
    }
    const float scale = params.scale * kv_scale(params.cache.key_scale);
    for (u32 page = begin; page < end; page++) {
        cp_async_wait<0>();
        __syncthreads();
        if (page + 1 < end) {
            prefetch(page + 1, next_block);
        }
        next_block = block_at(page + 2);
        const u8* keys = stages + page % 2 * 64 * STAGE_PITCH;
        if (CACHE == TYPE_FP8) {
#pragma unroll 4
            for (u32 i = threadIdx.x; i < 64 * PADDED_DIM / 8; i += THREADS) {
                u64 codes = ((const u64*)keys)[i];
                Vec128 pairs = {{fp8_to_bf16(codes, 0), fp8_to_bf16(codes, 1),
                                 fp8_to_bf16(codes >> 32, 0), fp8_to_bf16(codes >> 32, 1)}};
                *(Vec128*)(widened + i / (PADDED_DIM / 8) * PITCH + i % (PADDED_DIM / 8) * 16) =
                    pairs;
            }
            __syncthreads();
            keys = widened;
        }
        if (first_query >= query_tile.queries) {
            continue;
        }

        float scores[TILES][4][4] = {};
#pragma unroll
        for (u32 step = 0; step < PADDED_DIM / 16; step++) {
            const u8* key =
                keys + (lane % 8 + lane / 16 * 8) * PITCH + 32 * step + lane / 8 % 2 * 16;
            Vec128 keys_low = ldmatrix(key);
            Vec128 keys_high = ldmatrix(key + 16 * PITCH);
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                Vec128 query = ldmatrix(queries + (first_query + 16 * tile + lane % 16) * PITCH +
                                        32 * step + lane / 16 * 16);
                mma_bf16(scores[tile][0], query, keys_low.word[0], keys_low.word[1]);
                mma_bf16(scores[tile][1], query, keys_low.word[2], keys_low.word[3]);
                mma_bf16(scores[tile][2], query, keys_high.word[0], keys_high.word[1]);
                mma_bf16(scores[tile][3], query, keys_high.word[2], keys_high.word[3]);
            }
        }

        const bool is_unmasked = 32 * page >= last.begin && 32 * page + 32 <= first.end;
        Vec128 probs[TILES][2];
#pragma unroll
        for (u32 row = 0; row < 2 * TILES; row++) {
            float row_scores[8];
            float row_max = running_max[row];
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                row_scores[i] =
                    scaled_score(params, scores[row / 2][i / 2][row % 2 * 2 + i % 2], scale);
            }
            if (!is_unmasked) {
                Query query = masked_query(index_at(row));
#pragma unroll
                for (u32 i = 0; i < 8; i++) {
                    u32 position = 32 * page + i / 2 * 8 + lane % 4 * 2 + i % 2;
                    if (position < query.begin || position >= query.end) {
                        row_scores[i] = minus_infinity();
                    }
                }
            }
#pragma unroll
            for (u32 i = 0; i < 8; i++) {
                row_max = fmaxf(row_max, row_scores[i]);
            }
            row_max = reduce<Max, 4>(row_max);
            float rescale = fast_exp2(running_max[row] - row_max);
            running_max[row] = row_max;
            running_sum[row] *= rescale;
#pragma unroll
            for (u32 i = 0; i < 4; i++) {
                float even = fast_exp2(row_scores[2 * i] - row_max);
                float odd = fast_exp2(row_scores[2 * i + 1] - row_max);
                running_sum[row] += even + odd;
                probs[row / 2][i / 2].word[i % 2 * 2 + row % 2] = pack_bf16(even, odd);
            }
#pragma unroll
            for (u32 i = 0; i < PADDED_DIM / 4; i++) {
                acc[row / 2][i / 2][row % 2 * 2 + i % 2] *= rescale;
            }
        }

#pragma unroll
        for (u32 i = 0; i < PADDED_DIM / 8; i++) {
            u32 half = i % 2;
            u32 step = i / 2;
            Vec128 values = ldmatrix_trans(keys + (32 + 16 * half + lane % 16) * PITCH + 32 * step +
                                           lane / 16 * 16);
#pragma unroll
            for (u32 tile = 0; tile < TILES; tile++) {
                mma_bf16(acc[tile][2 * step], probs[tile][half], values.word[0], values.word[1]);
                mma_bf16(acc[tile][2 * step + 1], probs[tile][half], values.word[2],
                         values.word[3]);
            }
        }
    }

#pragma unroll
    for (u32 row = 0; row < 2 * TILES; row++) {
        float row_sum = reduce<Sum, 4>(running_sum[row]);
        Query query = query_at(params, query_tile, index_at(row));
        if (!query.is_valid) {
            continue;
        }
        float factor = kv_scale(params.cache.value_scale) /
                       (row_sum + sink_weight(params, query, running_max[row]));
        float* partial = WARPS == 1 && params.splits > 1
                             ? partial_state(params, blockIdx.z, index_at(row))
                             : nullptr;
        u16* out = (u16*)params.out.values + (u64)query.row * params.out.stride + query.column;
        if (partial && lane % 4 == 0) {
            partial[DIM] = running_max[row];
            partial[DIM + 1] = row_sum;
        }
#pragma unroll
        for (u32 i = 0; i < PADDED_DIM / 4; i++) {
            u32 column = i / 2 * 8 + lane % 4 * 2 + i % 2;
            float sum = acc[row / 2][i / 2][row % 2 * 2 + i % 2];
            if (column >= DIM) {
                continue;
            }
            if (partial) {
                partial[column] = sum;
            } else {
                out[column] = pack_bf16(sum * factor, 0);
            }
        }
    }
}

KERNEL(attention_decode, AttentionParams, 32) {
    flash_attention<1, 1>(params);
}

KERNEL(attention_sparse, AttentionParams, 32) {
    flash_attention<1, 1, true>(params);
}

KERNEL(attention_prefill, AttentionParams, 128) {
    flash_attention<4, PREFILL_QUERIES / 64>(params);
}

#endif

// Combines the KV splits of each query.
KERNEL(merge_attention_states, AttentionParams, 128) {
    const Query query = query_at(params, params.tiles[blockIdx.x], blockIdx.z);
    if (!query.is_valid) {
        return;
    }
    float row_max = INITIAL_MAX;
#pragma unroll 8
    for (u32 split = 0; split < params.splits; split++) {
        row_max = fmaxf(row_max, partial_state(params, split, blockIdx.z)[DIM]);
    }
    for (u32 i = threadIdx.x; i < DIM; i += 128) {
        float sum = 0;
        float row_sum = sink_weight(params, query, row_max);
#pragma unroll 8
        for (u32 split = 0; split < params.splits; split++) {
            const float* partial = partial_state(params, split, blockIdx.z);
            float rescale = fast_exp2(partial[DIM] - row_max);
            sum += rescale * partial[i];
            row_sum += rescale * partial[DIM + 1];
        }
        store_value(params.out, query.row, query.column + i,
                    sum * kv_scale(params.cache.value_scale) / row_sum);
    }
}

// The fallback, and the kernel for the largest heads: one warp per query, one position at a time.
KERNEL(attention_simple, AttentionParams, 32) {
    const QueryTile query_tile = params.tiles[blockIdx.x];
    const Query query = query_at(params, query_tile, blockIdx.z);
    if (!query.is_valid) {
        return;
    }
    constexpr u32 PER_LANE = (DIM + 31) / 32;
    float q[PER_LANE];
    float acc[PER_LANE] = {};
    float row_max = INITIAL_MAX;
    float row_sum = 0;
    auto column = [](u32 i) { return 32 * i + threadIdx.x; };
    auto cached_kv = [&](const u8* row, u32 i) {
        return column(i) >= DIM    ? 0
               : CACHE == TYPE_FP8 ? from_fp8(row[column(i)])
                                   : from_bf16(((const u16*)row)[column(i)]);
    };
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++) {
        q[i] = column(i) < DIM ? load_value(params.qkv, query.row, query.column + column(i)) : 0;
    }
    const VisibleKeys visible = visible_keys(params, query);
    for (u32 index = 0; index < visible.count; index++) {
        const u8* key = key_address(params, query_tile, visible.position(index));
        float product = 0;
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            product += q[i] * cached_kv(key, i);
        }
        float score = scaled_score(params, reduce<Sum, 32>(product),
                                   params.scale * kv_scale(params.cache.key_scale));
        float previous_max = row_max;
        row_max = fmaxf(row_max, score);
        float rescale = fast_exp2(previous_max - row_max);
        float weight = fast_exp2(score - row_max);
        row_sum = row_sum * rescale + weight;
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            acc[i] = acc[i] * rescale + weight * cached_kv(key + VALUES_OFFSET, i);
        }
    }
    row_sum += sink_weight(params, query, row_max);
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++) {
        if (column(i) < DIM) {
            store_value(params.out, query.row, query.column + column(i),
                        acc[i] * kv_scale(params.cache.value_scale) / row_sum);
        }
    }
}
