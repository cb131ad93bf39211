// From a row of logits to a token, with a block for each row and no sorting.

constexpr int THREADS = SAMPLE_THREADS;

struct Logits {
    const float* values;
    u32 count;
    float peak, sharpness;
    // Tokens with a lower key are left out.
    u64 floor;

    DEVICE float weight(float logit) const { return fast_exp2((logit - peak) * sharpness); }

    DEVICE float kept_weight(u32 token) const { return key_of(values[token], token) >= floor ? weight(values[token]) : 0; }
};

DEVICE u64 largest_key(const float* values, u32 count) {
    u64 best = 0;
#pragma unroll 8
    for (u32 token = threadIdx.x; token < count; token += THREADS) best = Largest::of(best, key_of(values[token], token));
    return reduce<Largest, THREADS>(best);
}

DEVICE Logits logits_of(const float* values, u32 count, u64 top, float temperature) {
    return {values, count, top ? values[index_of(top)] : minus_infinity(), fminf(LOG2_E / temperature, 1e38f), key_of(-3.4e38f, ~0u)};
}

DEVICE float mass_of(const Logits& logits) {
    float mass = 0;
#pragma unroll 8
    for (u32 token = threadIdx.x; token < logits.count; token += THREADS) mass += logits.kept_weight(token);
    return reduce<Sum, THREADS>(mass);
}

// The highest floor above which the tokens' number, or their mass, reaches `wanted`. Each turn halves the keys' range,
// and then shrinks it to those that occur.
template <bool BY_MASS>
DEVICE u64 floor_for(const Logits& logits, u64 top, float wanted) {
    u64 low = logits.floor, high = top;
    while (low < high) {
        u64 middle = high - (high - low) / 2, above = top, below = low;
        float reached = 0;
#pragma unroll 4
        for (u32 token = threadIdx.x; token < logits.count; token += THREADS) {
            float logit = logits.values[token];
            u64 key = key_of(logit, token);
            if (key >= middle) {
                reached += BY_MASS ? logits.weight(logit) : 1, above = Smallest::of(above, key);
            } else {
                below = Largest::of(below, key);
            }
        }
        if (reduce<Sum, THREADS>(reached) >= wanted) {
            low = reduce<Smallest, THREADS>(above);
        } else {
            high = reduce<Largest, THREADS>(below);
        }
    }
    return low;
}

// Chooses a thread by the weight of its tokens, shares those out again, and so on until one is left.
DEVICE u32 draw(const Logits& logits, double uniform) {
    __shared__ float masses[THREADS];
    __shared__ u32 chosen;
    __shared__ double within;
    u64 first = 0;
    for (u64 stride = 1; first + stride < logits.count; stride *= THREADS) {
        float mass = 0;
#pragma unroll 8
        for (u64 token = first + threadIdx.x * stride; token < logits.count; token += stride * THREADS) {
            mass += logits.kept_weight(token);
        }
        masses[threadIdx.x] = mass;
        // Sums in double precision are slow on most GPUs, and a fixed point is exact.
        u64 total = reduce<Sum, THREADS>((u64)(mass * 0x1p38f));
        if (threadIdx.x == 0) {
            u64 left = (u64)(uniform * total);
            for (u32 thread = 0; thread < THREADS; thread++) {
                u64 own = (u64)(masses[thread] * 0x1p38f);
                if (own) chosen = thread;
                if (left < own || thread == THREADS - 1) {
                    within = left < own ? (double)left / own : 1;
                    break;
                }
                left -= own;
            }
        }
        __syncthreads();
        first += chosen * stride, uniform = within;
    }
    return first;
}

DEVICE void adjust(const Rule& rule, const float* raw, float* logits, u32 count) {
    for (u32 token = threadIdx.x; token < count; token += THREADS) {
        logits[token] = !rule.mask || rule.mask[token / 32] >> token % 32 & 1 ? raw[token] : minus_infinity();
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < rule.edit_count; at += THREADS) {
        Edit edit = rule.edits[at];
        float logit = logits[edit.token] + edit.bias;
        if (edit.is_seen && is_finite(logit)) {
            logit = fminf(fmaxf(logit > 0 ? logit / rule.repetition : logit * rule.repetition, -1e30f), 1e30f) - edit.penalty;
        }
        logits[edit.token] = logit;
    }
    __syncthreads();
}

DEVICE u32 choose(const Rule& rule, const float* values, u32 count) {
    u64 top = largest_key(values, count);
    Logits logits = logits_of(values, count, top, rule.temperature);
    if (!is_finite(logits.peak)) return NO_TOKEN;
    if (rule.temperature == 0) return index_of(top);
    // A weight below 2^-40 counts for nothing in a draw, so the searches need not look there.
    float reach = rule.min_p > 0x1p-40f ? log2f(rule.min_p) : -40;
    logits.floor = key_of(fmaxf(logits.peak + reach / logits.sharpness, -3.4e38f), ~0u);
    if (rule.top_k) logits.floor = floor_for<false>(logits, top, rule.top_k);
    if (rule.top_p < 1) logits.floor = floor_for<true>(logits, top, mass_of(logits) * rule.top_p);
    return draw(logits, rule.uniform);
}

// Returns whether the row holds numbers. The likeliest tokens follow the outcome, in no order.
DEVICE bool score(const Rule& rule, const float* values, u32 count, u32 chosen) {
    __shared__ u32 found;
    if (threadIdx.x == 0) found = 0;
    u64 top = largest_key(values, count);
    Logits logits = logits_of(values, count, top, 1);
    float mass = 0;
    u32 likelier = 0;
    for (u32 token = threadIdx.x; token < count; token += THREADS) {
        mass += logits.weight(values[token]), likelier += values[token] > values[chosen];
    }
    float log_mass = logf(reduce<Sum, THREADS>(mass));
    likelier = reduce<Sum, THREADS>(likelier);
    if (!is_finite(log_mass)) return false;
    if (rule.alternatives) {
        u64 floor = rule.alternatives == 1 ? top : floor_for<false>(logits, top, rule.alternatives);
        for (u32 token = threadIdx.x; token < count; token += THREADS) {
            if (key_of(values[token], token) < floor) continue;
            ((Alternative*)(rule.outcome + 1))[atomicAdd(&found, 1u)] = {token, values[token] - logits.peak - log_mass};
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) *rule.outcome = {chosen, values[chosen] - logits.peak - log_mass, likelier + 1, found};
    return true;
}

KERNEL(sample, Sample, THREADS) {
    const Rule rule = job.rules[blockIdx.x];
    const float* raw = (const float*)job.logits.values + (u64)blockIdx.x * job.logits.stride;
    u32 token = rule.given;
    if (token == NO_TOKEN) {
        float* copy = job.copies + (u64)blockIdx.x * job.vocabulary;
        bool is_adjusted = rule.mask || rule.edit_count;
        if (is_adjusted) adjust(rule, raw, copy, job.vocabulary);
        token = choose(rule, is_adjusted ? copy : raw, job.vocabulary);
    }
    if (token != NO_TOKEN && rule.is_scored && !score(rule, raw, job.vocabulary, token)) token = NO_TOKEN;
    if (threadIdx.x == 0) rule.outcome->token = token, job.picked[blockIdx.x] = token == NO_TOKEN ? 0 : token;
}
