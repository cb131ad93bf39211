// MoE routing, sorting and reduction, around the grouped GEMMs. An assignment is one token's choice
// of one expert, and its slot is its index once all assignments are sorted by expert.

DEVICE float router_logit(const MoeParams& params, u32 expert) {
    return load_value(params.logits, blockIdx.x, expert);
}

// One token's routing, in a warp.
struct Router {
    const MoeParams& params;
    // Of the softmax.
    float max_logit = minus_infinity();
    float denominator = 0;

    DEVICE Router(const MoeParams& params) : params(params) {
        if (params.scoring_func != SCORING_SOFTMAX) {
            return;
        }
        for (u32 expert = threadIdx.x; expert < params.num_experts; expert += 32) {
            max_logit = fmaxf(max_logit, router_logit(params, expert));
        }
        max_logit = reduce<Max, 32>(max_logit);
        for (u32 expert = threadIdx.x; expert < params.num_experts; expert += 32) {
            denominator += expf(router_logit(params, expert) - max_logit);
        }
        denominator = reduce<Sum, 32>(denominator);
    }

    DEVICE float weight(u32 expert) const {
        float logit = router_logit(params, expert);
        return params.scoring_func == SCORING_SOFTMAX   ? expf(logit - max_logit) / denominator
               : params.scoring_func == SCORING_SIGMOID ? sigmoid(logit)
                                                        : sqrtf(softplus(logit));
    }

    // What experts are chosen by. Weights that round to the same number have logits that differ.
    DEVICE float score(u32 expert) const {
        if (params.correction_bias) {
            return weight(expert) + params.correction_bias[expert];
        }
        return params.n_group > 1 ? weight(expert) : router_logit(params, expert);
    }
};

// Grouped top-k: a bit for each group that experts may be chosen from. One lane scores each group.
DEVICE u32 select_groups(const MoeParams& params, const Router& router) {
    if (params.topk_group == params.n_group) {
        return ~0u;
    }
    u32 size = params.num_experts / params.n_group;
    u32 selected = 0;
    float best = minus_infinity();
    float second = best;
    for (u32 i = 0; i < size && threadIdx.x < params.n_group; i++) {
        float score = router.score(threadIdx.x * size + i);
        second = fmaxf(second, fminf(best, score));
        best = fmaxf(best, score);
    }
    float group_score = size > 1 && params.scored_experts > 1 ? best + second : best;
    u64 key = threadIdx.x < params.n_group ? sort_key(group_score, threadIdx.x) : 0;
    for (u32 k = 0; k < params.topk_group; k++) {
        selected |= 1u << key_index(reduce<Max, 32>(selected >> threadIdx.x & 1 ? 0 : key)) % 32;
    }
    return selected;
}

KERNEL(moe_topk, MoeParams, 32) {
    const u32 first = blockIdx.x * params.top_k;
    const Router router(params);
    const u32 groups = select_groups(params, router);
    u64 last = ~0ull;
    float weight_sum = 1e-20f;
    for (u32 k = 0; k < params.top_k; k++) {
        u64 best = 0;
        for (u32 expert = threadIdx.x; expert < params.num_experts; expert += 32) {
            u64 key = sort_key(router.score(expert), expert);
            if (key < last && groups >> expert / (params.num_experts / params.n_group) & 1) {
                best = Max::apply(best, key);
            }
        }
        last = reduce<Max, 32>(best);
        // NaN logits select expert 0, with a NaN weight.
        u32 expert = last ? key_index(last) : 0;
        float weight = router.weight(expert);
        weight_sum += weight;
        if (threadIdx.x == 0) {
            params.topk_ids[first + k] = expert;
            params.topk_weights[first + k] =
                params.expert_scales ? weight * params.expert_scales[expert] : weight;
        }
    }
    for (u32 k = 0; k < params.top_k && params.renormalize && threadIdx.x == 0; k++) {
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
