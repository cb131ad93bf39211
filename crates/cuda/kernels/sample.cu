// Sampling and logprobs, with one block per row and no sorting.

constexpr int THREADS = SAMPLE_THREADS;

struct Logits {
    const float* values;
    u32 count;
    float max_logit;
    float scale;
    // Tokens with a lower sort key are filtered out.
    u64 min_key;

    DEVICE float weight(float logit) const {
        return fast_exp2((logit - max_logit) * scale);
    }

    DEVICE float kept_weight(u32 token) const {
        return sort_key(values[token], token) >= min_key ? weight(values[token]) : 0;
    }
};

DEVICE u64 argmax_key(const float* values, u32 count) {
    u64 best = 0;
#pragma unroll 8
    for (u32 token = threadIdx.x; token < count; token += THREADS) {
        best = Max::apply(best, sort_key(values[token], token));
    }
    return reduce<Max, THREADS>(best);
}

DEVICE Logits make_logits(const float* values, u32 count, u64 top, float temperature) {
    return {values, count, top ? values[key_index(top)] : minus_infinity(),
            fminf(LOG2_E / temperature, 1e38f), sort_key(-3.4e38f, ~0u)};
}

DEVICE float total_weight(const Logits& logits) {
    float weight_sum = 0;
#pragma unroll 8
    for (u32 token = threadIdx.x; token < logits.count; token += THREADS) {
        weight_sum += logits.kept_weight(token);
    }
    return reduce<Sum, THREADS>(weight_sum);
}

// The top-k or top-p threshold: the highest key at or above which the token count, or weight,
// reaches `target`. Each iteration bisects the key range and then shrinks it to keys that occur.
template <bool BY_WEIGHT>
DEVICE u64 find_threshold(const Logits& logits, u64 top, float target) {
    u64 low = logits.min_key;
    u64 high = top;
    while (low < high) {
        u64 middle = high - (high - low) / 2;
        u64 above = top;
        u64 below = low;
        float reached = 0;
#pragma unroll 4
        for (u32 token = threadIdx.x; token < logits.count; token += THREADS) {
            float logit = logits.values[token];
            u64 key = sort_key(logit, token);
            if (key >= middle) {
                reached += BY_WEIGHT ? logits.weight(logit) : 1;
                above = Min::apply(above, key);
            } else {
                below = Max::apply(below, key);
            }
        }
        if (reduce<Sum, THREADS>(reached) >= target) {
            low = reduce<Min, THREADS>(above);
        } else {
            high = reduce<Max, THREADS>(below);
        }
    }
    return low;
}

// Picks a thread in proportion to the weight of its tokens, splits those tokens among all threads,
// and repeats until one is left.
DEVICE u32 multinomial(const Logits& logits, double uniform) {
    __shared__ float thread_weights[THREADS];
    __shared__ u32 chosen;
    __shared__ double within;
    u64 first = 0;
    for (u64 stride = 1; first + stride < logits.count; stride *= THREADS) {
        float weight_sum = 0;
#pragma unroll 8
        for (u64 token = first + threadIdx.x * stride; token < logits.count;
             token += stride * THREADS) {
            weight_sum += logits.kept_weight(token);
        }
        thread_weights[threadIdx.x] = weight_sum;
        // Sums in fixed point, which is exact. Doubles are slow on most GPUs.
        u64 total = reduce<Sum, THREADS>((u64)(weight_sum * 0x1p38f));
        if (threadIdx.x == 0) {
            u64 remaining = (u64)(uniform * total);
            for (u32 thread = 0; thread < THREADS; thread++) {
                u64 weight = (u64)(thread_weights[thread] * 0x1p38f);
                if (weight) {
                    chosen = thread;
                }
                if (remaining < weight || thread == THREADS - 1) {
                    within = remaining < weight ? (double)remaining / weight : 1;
                    break;
                }
                remaining -= weight;
            }
        }
        __syncthreads();
        first += chosen * stride;
        uniform = within;
    }
    return first;
}

DEVICE void apply_logit_edits(const SamplingRow& row, const float* raw, float* logits, u32 count) {
    for (u32 token = threadIdx.x; token < count; token += THREADS) {
        logits[token] =
            !row.mask || row.mask[token / 32] >> token % 32 & 1 ? raw[token] : minus_infinity();
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < row.edit_count; i += THREADS) {
        LogitEdit edit = row.edits[i];
        float logit = logits[edit.token] + edit.bias;
        if (edit.is_seen && is_finite(logit)) {
            logit = fminf(fmaxf(logit > 0 ? logit / row.repetition_penalty
                                          : logit * row.repetition_penalty,
                                -1e30f),
                          1e30f) -
                    edit.penalty;
        }
        logits[edit.token] = logit;
    }
    __syncthreads();
}

DEVICE u32 sample_token(const SamplingRow& row, const float* values, u32 count) {
    u64 top = argmax_key(values, count);
    Logits logits = make_logits(values, count, top, row.temperature);
    if (!is_finite(logits.max_logit)) {
        return NO_TOKEN;
    }
    if (row.temperature == 0) {
        return key_index(top);
    }
    // `multinomial` rounds a weight below 2^-40 to zero, so the searches can skip those tokens.
    float log2_min_p = row.min_p > 0x1p-40f ? log2f(row.min_p) : -40;
    logits.min_key = sort_key(fmaxf(logits.max_logit + log2_min_p / logits.scale, -3.4e38f), ~0u);
    if (row.top_k) {
        logits.min_key = find_threshold<false>(logits, top, row.top_k);
    }
    if (row.top_p < 1) {
        logits.min_key = find_threshold<true>(logits, top, total_weight(logits) * row.top_p);
    }
    return multinomial(logits, row.uniform);
}

// Returns false if the logits are not finite. Writes the top logprobs after the output, unsorted.
DEVICE bool compute_logprobs(const SamplingRow& row, const float* values, u32 count, u32 chosen) {
    __shared__ u32 found;
    if (threadIdx.x == 0) {
        found = 0;
    }
    u64 top = argmax_key(values, count);
    Logits logits = make_logits(values, count, top, 1);
    float weight_sum = 0;
    u32 num_greater = 0;
    for (u32 token = threadIdx.x; token < count; token += THREADS) {
        weight_sum += logits.weight(values[token]);
        num_greater += values[token] > values[chosen];
    }
    float log_sum = logf(reduce<Sum, THREADS>(weight_sum));
    num_greater = reduce<Sum, THREADS>(num_greater);
    if (!is_finite(log_sum)) {
        return false;
    }
    if (row.num_top_logprobs) {
        u64 min_key = row.num_top_logprobs == 1
                          ? top
                          : find_threshold<false>(logits, top, row.num_top_logprobs);
        for (u32 token = threadIdx.x; token < count; token += THREADS) {
            if (sort_key(values[token], token) < min_key) {
                continue;
            }
            ((TopLogprob*)(row.output + 1))[atomicAdd(&found, 1u)] = {
                token, values[token] - logits.max_logit - log_sum};
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) {
        *row.output = {chosen, values[chosen] - logits.max_logit - log_sum, num_greater + 1, found};
    }
    return true;
}

KERNEL(sample, SampleParams, THREADS) {
    const SamplingRow row = params.rows[blockIdx.x];
    const float* raw = (const float*)params.logits.values + (u64)blockIdx.x * params.logits.stride;
    u32 token = row.given_token;
    if (token == NO_TOKEN) {
        float* edited = params.edited_logits + (u64)blockIdx.x * params.vocab_size;
        bool is_adjusted = row.mask || row.edit_count;
        if (is_adjusted) {
            apply_logit_edits(row, raw, edited, params.vocab_size);
        }
        token = sample_token(row, is_adjusted ? edited : raw, params.vocab_size);
    }
    if (token != NO_TOKEN && row.wants_logprobs &&
        !compute_logprobs(row, raw, params.vocab_size, token)) {
        token = NO_TOKEN;
    }
    if (threadIdx.x == 0) {
        row.output->token = token;
        params.sampled_ids[blockIdx.x] = token == NO_TOKEN ? 0 : token;
    }
}
