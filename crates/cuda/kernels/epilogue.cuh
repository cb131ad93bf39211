// What the GEMM kernels share: a block's tile of the output, and the fused epilogue.
//
// `n` indexes a block's weight rows. In a gated GEMM, every 16 of them are eight rows of the gate
// matrix and the same eight of the up matrix.

struct BlockTile {
    const WeightHeader* first;
    const WeightHeader* second;
    u32 part;
    u32 first_token;
    u32 tokens;
    bool is_gated;

    DEVICE u32 output(u32 n) const {
        return is_gated ? n / 16 * 8 + n % 8 : n;
    }

    DEVICE WeightRow row(u32 n) const {
        return WeightRow(n & 8 ? second : first, output(n));
    }

    DEVICE bool is_idle(u32 n) const {
        return !first || !tokens || output(n) >= first->outputs;
    }
};

// The `index`th tile of up to `max_tokens` tokens. In a grouped GEMM, the tile also selects the
// expert.
DEVICE BlockTile block_tile(const GemmParams& params, u32 part, u32 index, u32 max_tokens) {
    bool is_gated = params.epilogue.kind == EPILOGUE_GATE;
    if (params.expert_tiles) {
        ExpertTile tile = params.expert_tiles[index];
        return {params.expert_weights[2 * tile.expert],
                params.expert_weights[2 * tile.expert + is_gated],
                0,
                tile.first_slot,
                tile.rows,
                is_gated};
    }
    const WeightHeader* first = part == 0   ? params.parts[0]
                                : part == 1 ? params.parts[1]
                                            : params.parts[2];
    return {first,
            is_gated ? params.parts[1] : first,
            part,
            index * max_tokens,
            min_u32(max_tokens, params.rows - index * max_tokens),
            is_gated};
}

DEVICE float activate(const EpilogueParams& epilogue, float x) {
    const u32 activation = epilogue.activation;
    if (activation == ACTIVATION_SIGMOID) {
        return 1 / (1 + fast_exp2(-LOG2_E * x));
    }
    if (activation == ACTIVATION_SWIGLU_OAI) {
        x = x > epilogue.limit ? epilogue.limit : x;
        return x / (1 + fast_exp2(-LOG2_E * epilogue.alpha * x));
    }
    if (activation == ACTIVATION_SILU_CLAMPED) {
        x = x > epilogue.limit ? epilogue.limit : x;
        return x / (1 + fast_exp2(-LOG2_E * x));
    }
    if (activation == ACTIVATION_SWIGLU_STEP) {
        x /= 1 + fast_exp2(-LOG2_E * x);
        return x > epilogue.limit ? epilogue.limit : x;
    }
    if (activation == ACTIVATION_SILU) {
        return x / (1 + fast_exp2(-LOG2_E * x));
    }
    if (activation == ACTIVATION_GELU) {
        return 0.5f * x * (1 + erff(0.70710678f * x));
    }
    if (activation == ACTIVATION_GELU_TANH) {
        return x / (1 + fast_exp2(-LOG2_E * x * (1.5957692f + 0.071354816f * x * x)));
    }
    if (activation == ACTIVATION_RELU_SQUARED) {
        return x < 0 ? 0 : x * x;
    }
    return x < 0 ? 0 : x;
}

// The factor that the up projection contributes to a gated activation.
DEVICE float gate_operand(const EpilogueParams& epilogue, float x) {
    if (!epilogue.clamps_up) {
        return x;
    }
    x = fabsf(x) > epilogue.limit ? copysignf(epilogue.limit, x) : x;
    return epilogue.activation == ACTIVATION_SWIGLU_OAI ? x + 1 : x;
}

// Adds the bias, scales, adds the LoRA addend, applies the epilogue and stores. `up` is the second
// matrix's sum.
DEVICE void apply_epilogue(const EpilogueParams& epilogue, const BlockTile& block, u32 token,
                           u32 output, float value, float up) {
    u32 column = block.first->column + output;
    u32 addend = epilogue.addend_rows ? epilogue.addend_rows[token] : NO_ROW;
    auto projected = [&](const WeightHeader* matrix, float sum, bool is_up) {
        sum = (matrix->bias ? sum + matrix->bias[output] : sum) * matrix->multiplier;
        return addend == NO_ROW
                   ? sum
                   : sum + load_value(epilogue.addend, addend, column + is_up * epilogue.columns);
    };
    value = projected(block.first, value, epilogue.kind == EPILOGUE_MULTIPLY);
    if (epilogue.kind == EPILOGUE_ACTIVATE || epilogue.kind == EPILOGUE_SCALE || block.is_gated) {
        value = activate(epilogue, value);
    }
    if (block.is_gated) {
        value *= gate_operand(epilogue, projected(block.second, up, true));
    }
    if (epilogue.kind == EPILOGUE_ADD) {
        value += load_value(epilogue.out, token, column);
    }
    if (epilogue.kind == EPILOGUE_MULTIPLY) {
        value = gate_operand(epilogue, value);
    }
    if (epilogue.kind == EPILOGUE_MULTIPLY || epilogue.kind == EPILOGUE_SCALE) {
        value *= load_value(epilogue.out, token, column);
    }
    if (epilogue.kind == EPILOGUE_SOFT_CAP) {
        value = epilogue.limit * tanhf(value / epilogue.limit);
    }
    store_value(epilogue.out, token, column, value);
}

DEVICE u64 partial_offset(const GemmParams& params, u32 split, u32 part, u32 token, u32 output) {
    return ((u64)(split * params.part_count + part) * params.rows + token) * params.partial_stride +
           output;
}

// Stores a block's sums, which `sum(token, n)` gives, in coalesced order. With split-K they go to
// the partials.
template <u32 BLOCK_N, u32 THREADS, class GetSum>
DEVICE void store_block(const GemmParams& params, const BlockTile& block, u32 first_n, u32 split,
                        GetSum sum) {
    u32 n = threadIdx.x % BLOCK_N;
    u32 output = block.output(first_n + n);
    if (output >= block.first->outputs || (block.is_gated && n & 8)) {
        return;
    }
    float scale = WeightRow(block.first, output).channel_scale();
    float second_scale = WeightRow(block.second, output).channel_scale();
    for (u32 i = threadIdx.x / BLOCK_N; i < block.tokens; i += THREADS / BLOCK_N) {
        u32 token = block.first_token + i;
        float value = scale * sum(i, n);
        float up = block.is_gated ? second_scale * sum(i, n + 8) : 0;
        if (params.splits == 1) {
            apply_epilogue(params.epilogue, block, token, output, value, up);
            continue;
        }
        ((float*)params.partials)[partial_offset(params, split, block.part, token, output)] = value;
        if (block.is_gated) {
            ((float*)params.partials)[partial_offset(params, split, 1, token, output)] = up;
        }
    }
}
