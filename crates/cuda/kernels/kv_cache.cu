// The paged KV cache, for heads of size DIM and the cache type CACHE.
//
// A page is one head's 32 keys and then its 32 values, each padded to PADDED_DIM. With MLA, the
// keys also serve as the values.

constexpr u32 PADDED_DIM = (DIM + 15) / 16 * 16;
constexpr u32 ROW_BYTES = PADDED_DIM * (CACHE == TYPE_FP8 ? 1 : 2);
constexpr u32 VALUES_OFFSET = IS_MLA ? 0 : 32 * ROW_BYTES;
constexpr u32 PAGE_BYTES = VALUES_OFFSET + 32 * ROW_BYTES;

DEVICE u8* page_address(const KvCacheView& cache, u32 block, u32 head) {
    return cache.base + block * cache.block_bytes + head * PAGE_BYTES;
}

DEVICE float kv_scale(const float* scale) {
    return CACHE == TYPE_FP8 && scale ? *scale : 1;
}

// Applies the QK norms and RoPE, and writes keys and values to the cache. One warp per head and
// token: queries, then keys, then values.
KERNEL(rope_and_cache_kv, CacheKvParams, 128) {
    const KvCacheView& cache = params.cache;
    u32 row = blockIdx.x;
    u32 index = 4 * blockIdx.y + threadIdx.x / 32;
    u32 queries = cache.end_query - cache.first_query;
    if (index >= queries + params.kv_parts * cache.heads) {
        return;
    }
    bool is_query = index < queries;
    bool is_value = index >= queries + cache.heads;
    u32 head = (index - queries) % cache.heads;
    u32 pairs = is_value ? 0 : params.pairs;
    u32 slot = params.slot_mapping[row];
    u32 first = is_query ? (cache.first_query + index) * DIM
                         : (is_value ? params.value_column : params.key_column) + head * DIM;
    u32 rope_dim = IS_MLA && !is_query ? params.mla_rope_dim : 0;
    NormedRow rest = normed_row<32>(is_value   ? params.value_norm
                                    : is_query ? params.query_norm
                                               : params.key_norm,
                                    params.qkv, row, first + rope_dim, DIM - rope_dim);
    auto value_at = [&](u32 i) {
        return i < rope_dim ? load_value(params.qkv, row, first + i) : rest[i - rope_dim];
    };
    u8* cached_kv = page_address(cache, slot / 32, head) + (32 * is_value + slot % 32) * ROW_BYTES;
    float scale = kv_scale(is_value ? cache.value_scale : cache.key_scale);
    float query_scale = params.query_scales ? params.query_scales[row] : 1;
    auto store = [&](u32 i, float value) {
        if (is_query) {
            if (i < DIM) {
                store_value(params.qkv, row, first + i, value * query_scale);
            }
        } else if (CACHE == TYPE_FP8) {
            cached_kv[i] = to_fp8(value / scale);
        } else {
            ((u16*)cached_kv)[i] = pack_bf16(value, 0);
        }
    };
    for (u32 i = threadIdx.x % 32; i < PADDED_DIM; i += 32) {
        if (i < pairs) {
            float x = value_at(i);
            float y = value_at(pairs + i);
            float cos = load_value(params.cos_sin, row, i);
            float sin = load_value(params.cos_sin, row, pairs + i);
            store(i, x * cos - y * sin);
            store(pairs + i, y * cos + x * sin);
        } else if (i >= 2 * pairs) {
            store(i, i < DIM ? value_at(i) : 0);
        }
    }
}
