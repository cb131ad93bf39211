// MoE routing, sorting and reduction, around the grouped GEMMs. An assignment is one token's choice
// of one expert, and its slot is its index once all assignments are sorted by expert.

// The sigmoid of the router logit, or the logit itself for softmax scoring.
DEVICE float expert_score(const MoeParams& params, u32 expert) {
    float logit = load_value(params.logits, blockIdx.x, expert);
    return params.correction_bias ? 1 / (1 + expf(-logit)) : logit;
}

DEVICE float biased_score(const MoeParams& params, u32 expert) {
    return expert_score(params, expert) +
           (params.correction_bias ? params.correction_bias[expert] : 0);
}

// Grouped top-k: a bit for each group that experts may be chosen from. One lane scores each group.
DEVICE u32 select_groups(const MoeParams& params) {
    if (params.topk_group == params.n_group) {
        return ~0u;
    }
    u32 size = params.num_experts / params.n_group;
    u32 selected = 0;
    float best = minus_infinity();
    float second = best;
    for (u32 i = 0; i < size && threadIdx.x < params.n_group; i++) {
        float score = biased_score(params, threadIdx.x * size + i);
        second = fmaxf(second, fminf(best, score));
        best = fmaxf(best, score);
    }
    u64 key =
        threadIdx.x < params.n_group ? sort_key(size > 1 ? best + second : best, threadIdx.x) : 0;
    for (u32 k = 0; k < params.topk_group; k++) {
        selected |= 1u << key_index(reduce<Max, 32>(selected >> threadIdx.x & 1 ? 0 : key)) % 32;
    }
    return selected;
}

KERNEL(moe_topk, MoeParams, 32) {
    const u32 first = blockIdx.x * params.top_k;
    const u32 groups = select_groups(params);
    u64 last = ~0ull;
    float max_score = 0;
    float weight_sum = 1e-20f;
    for (u32 k = 0; k < params.top_k; k++) {
        u64 best = 0;
        for (u32 expert = threadIdx.x; expert < params.num_experts; expert += 32) {
            u64 key = sort_key(biased_score(params, expert), expert);
            if (key < last && groups >> expert / (params.num_experts / params.n_group) & 1) {
                best = Max::apply(best, key);
            }
        }
        last = reduce<Max, 32>(best);
        // NaN logits select expert 0, with a NaN weight.
        u32 expert = last ? key_index(last) : 0;
        float score = expert_score(params, expert);
        if (k == 0) {
            max_score = score;
        }
        float weight = params.correction_bias ? score : expf(score - max_score);
        weight_sum += weight;
        if (threadIdx.x == 0) {
            params.topk_ids[first + k] = expert;
            params.topk_weights[first + k] =
                params.expert_scales ? weight * params.expert_scales[expert] : weight;
        }
    }
    if (!params.renormalize) {
        weight_sum = 0;
        for (u32 expert = threadIdx.x; expert < params.num_experts; expert += 32) {
            weight_sum += expf(expert_score(params, expert) - max_score);
        }
        weight_sum = params.correction_bias ? 1 : reduce<Sum, 32>(weight_sum);
    }
    for (u32 k = 0; k < params.top_k && threadIdx.x == 0; k++) {
        params.topk_weights[first + k] /= weight_sum;
    }
}

// Sorts the assignments by expert and cuts them into tiles, in one block. The order within an
// expert varies, which changes no result.
KERNEL(moe_align_block_size, MoeParams, ROW_THREADS) {
    u32* counts = (u32*)shared_memory();
    u32* next = counts + params.num_experts;
    u32 assignments = params.tokens * params.top_k;
    for (u32 expert = threadIdx.x; expert < params.num_experts; expert += ROW_THREADS) {
        counts[expert] = 0;
    }
    for (u32 i = threadIdx.x; i < params.max_tiles; i += ROW_THREADS) {
        params.tiles[i] = {0, 0, 0};
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < assignments; i += ROW_THREADS) {
        atomicAdd(&counts[params.topk_ids[i]], 1u);
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < params.num_experts; expert += ROW_THREADS) {
        u32 slot = 0;
        u32 tile = 0;
        for (u32 other = 0; other < expert; other++) {
            slot += counts[other];
            tile += ceil_div(counts[other], params.tile_rows);
        }
        next[expert] = slot;
        for (u32 done = 0; done < counts[expert]; done += params.tile_rows) {
            params.tiles[tile++] = {expert, slot + done,
                                    min_u32(params.tile_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < assignments; i += ROW_THREADS) {
        u32 slot = atomicAdd(&next[params.topk_ids[i]], 1u);
        params.slots[i] = slot;
        params.sorted_token_ids[slot] = i / params.top_k;
        params.sorted_expert_ids[slot] = params.topk_ids[i];
    }
}

KERNEL(moe_sum, MoeParams, ROW_THREADS) {
    u32 token = blockIdx.x;
    u32 column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= params.columns) {
        return;
    }
    float sum = 0;
    for (u32 i = token * params.top_k; i < (token + 1) * params.top_k; i++) {
        sum += params.topk_weights[i] * load_value(params.expert_outputs, params.slots[i], column);
    }
    store_value(params.out, token, column, sum);
}
