// Writes an indexer's keys to the cache: one float16 entry of DIM numbers for each run of tokens.

constexpr u32 ENTRY_DIM = (DIM + 31) / 32 * 32;

DEVICE u16 to_finite_f16(float value) {
    return to_f16(fabsf(value) > 65504 ? copysignf(65504, value) : value);
}

// An entry lies in the block of its last token.
DEVICE u8* entry_address(const EntriesView& entries, const TokenContext& token, u32 entry) {
    u32 last_position = (entry + 1) * entries.tokens_per_entry - 1;
    u32 block = token.block_table[last_position / 32 - token.first_page];
    return entries.base + block * entries.block_bytes +
           last_position % 32 / entries.tokens_per_entry * entries.entry_bytes;
}

// Keeps each token's row until its run is complete.
KERNEL(keep_in_window, CompressParams, INDEX_THREADS) {
    const TokenContext token = params.window.tokens[blockIdx.x];
    float* kept = (float*)entry_address(params.window, token, token.position);
    for (u32 i = threadIdx.x; i < params.columns; i += INDEX_THREADS) {
        kept[i] = load_value(params.x, blockIdx.x, i);
    }
}

// One column of the run that ends at this block's token: its mean, or its sum under a softmax.
DEVICE float pooled(const CompressParams& params, u32 column) {
    const TokenContext token = params.window.tokens[blockIdx.x];
    const u32 run = params.entries.tokens_per_entry;
    const u32 start = token.position + 1 - run;
    const u32 first_logit = params.columns / 2;
    float max_logit = -1e30f;
    float weight_sum = 0;
    float sum = 0;
    for (u32 position = start; position <= token.position; position++) {
        const float* row = (const float*)entry_address(params.window, token, position);
        float logit = params.position_bias ? row[first_logit + column] +
                                                 params.position_bias[position % run * DIM + column]
                                           : 0;
        float rescale = expf(max_logit - fmaxf(max_logit, logit));
        max_logit = fmaxf(max_logit, logit);
        float weight = expf(logit - max_logit);
        weight_sum = weight_sum * rescale + weight;
        sum = sum * rescale + weight * row[column];
    }
    return sum / weight_sum;
}

// The last token of a run pools it, norms it, and rotates it to the run's first position.
KERNEL(compress, CompressParams, INDEX_THREADS) {
    __shared__ float values[DIM];
    const TokenContext token = params.entries.tokens[blockIdx.x];
    if ((token.position + 1) % params.entries.tokens_per_entry) {
        return;
    }
    for (u32 i = threadIdx.x; i < DIM; i += INDEX_THREADS) {
        values[i] = params.window.base ? pooled(params, i) : load_value(params.x, blockIdx.x, i);
    }
    __syncthreads();
    const NormedRow normed = normed_row<INDEX_THREADS>(params.norm, {(u8*)values}, 0, 0, DIM);
    const u32 pairs = params.rope.pairs;
    u16* entry = (u16*)entry_address(params.entries, token,
                                     token.position / params.entries.tokens_per_entry);
    for (u32 i = threadIdx.x; i < ENTRY_DIM; i += INDEX_THREADS) {
        float value = i < DIM ? normed[i] : 0;
        if (i < 2 * pairs) {
            float angle = rope_angle(params.rope, blockIdx.x, i % pairs);
            float partner = i < pairs ? -normed[i + pairs] : normed[i - pairs];
            value = (value * cosf(angle) + partner * sinf(angle)) * params.rope.magnitude;
        }
        entry[i] = to_finite_f16(value);
    }
}
