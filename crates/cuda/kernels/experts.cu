// What surrounds the experts' products. An assignment is one token's choice of one expert, and its slot is its place
// once all are sorted by expert.

// A sigmoid, or the logit itself.
DEVICE float strength_of(const Routing& job, u32 expert) {
    float logit = get(job.logits, blockIdx.x, expert);
    return job.biases ? 1 / (1 + expf(-logit)) : logit;
}

DEVICE float merit_of(const Routing& job, u32 expert) { return strength_of(job, expert) + (job.biases ? job.biases[expert] : 0); }

// A bit for each group that experts may be chosen from. A lane takes a group.
DEVICE u32 kept_groups(const Routing& job) {
    if (job.kept == job.groups) return ~0u;
    u32 size = job.count / job.groups, kept = 0;
    float best = minus_infinity(), second = best;
    for (u32 at = 0; at < size && threadIdx.x < job.groups; at++) {
        float merit = merit_of(job, threadIdx.x * size + at);
        second = fmaxf(second, fminf(best, merit)), best = fmaxf(best, merit);
    }
    u64 key = threadIdx.x < job.groups ? key_of(size > 1 ? best + second : best, threadIdx.x) : 0;
    for (u32 turn = 0; turn < job.kept; turn++) kept |= 1u << index_of(reduce<Largest, 32>(kept >> threadIdx.x & 1 ? 0 : key)) % 32;
    return kept;
}

KERNEL(route, Routing, 32) {
    const u32 first = blockIdx.x * job.active, groups = kept_groups(job);
    u64 last = ~0ull;
    float peak = 0, mass = 1e-20f;
    for (u32 choice = 0; choice < job.active; choice++) {
        u64 best = 0;
        for (u32 expert = threadIdx.x; expert < job.count; expert += 32) {
            u64 key = key_of(merit_of(job, expert), expert);
            if (key < last && groups >> expert / (job.count / job.groups) & 1) best = Largest::of(best, key);
        }
        last = reduce<Largest, 32>(best);
        // Logits that are not numbers choose any expert, and give it such a weight.
        u32 expert = last ? index_of(last) : 0;
        float strength = strength_of(job, expert);
        if (choice == 0) peak = strength;
        float weight = job.biases ? strength : expf(strength - peak);
        mass += weight;
        if (threadIdx.x == 0) job.chosen[first + choice] = expert, job.weights[first + choice] = job.gains ? weight * job.gains[expert] : weight;
    }
    if (!job.normalizes) {
        mass = 0;
        for (u32 expert = threadIdx.x; expert < job.count; expert += 32) mass += expf(strength_of(job, expert) - peak);
        mass = job.biases ? 1 : reduce<Sum, 32>(mass);
    }
    for (u32 choice = 0; choice < job.active && threadIdx.x == 0; choice++) job.weights[first + choice] /= mass;
}

// One block. The order within an expert varies, and changes no result.
KERNEL(sort_assignments, Routing, ROW_THREADS) {
    u32 *counts = (u32*)shared_memory(), *next = counts + job.count, assignments = job.tokens * job.active;
    for (u32 expert = threadIdx.x; expert < job.count; expert += ROW_THREADS) counts[expert] = 0;
    for (u32 at = threadIdx.x; at < job.most_runs; at += ROW_THREADS) job.runs[at] = {0, 0, 0};
    __syncthreads();
    for (u32 at = threadIdx.x; at < assignments; at += ROW_THREADS) atomicAdd(&counts[job.chosen[at]], 1u);
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < job.count; expert += ROW_THREADS) {
        u32 slot = 0, run = 0;
        for (u32 other = 0; other < expert; other++) slot += counts[other], run += divide_up(counts[other], job.run_rows);
        next[expert] = slot;
        for (u32 done = 0; done < counts[expert]; done += job.run_rows) {
            job.runs[run++] = {expert, slot + done, least(job.run_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < assignments; at += ROW_THREADS) {
        u32 slot = atomicAdd(&next[job.chosen[at]], 1u);
        job.slots[at] = slot, job.slot_tokens[slot] = at / job.active, job.slot_experts[slot] = job.chosen[at];
    }
}

KERNEL(mix_experts, Routing, ROW_THREADS) {
    u32 token = blockIdx.x, column = blockIdx.y * ROW_THREADS + threadIdx.x;
    if (column >= job.columns) return;
    float sum = 0;
    for (u32 at = token * job.active; at < (token + 1) * job.active; at++) {
        sum += job.weights[at] * get(job.results, job.slots[at], column);
    }
    put(job.out, token, column, sum);
}
