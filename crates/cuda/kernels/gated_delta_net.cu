// Gated DeltaNet (https://arxiv.org/abs/2412.06464) and Kimi delta attention (KDA;
// https://arxiv.org/abs/2510.26692), with their causal convolution and their gated RMS norm.
//
// A block runs one head of one slice, one token at a time.

constexpr u32 KEYS = (KEY_DIM + 15) / 16 * 16;
constexpr u32 VALUES = (VALUE_DIM + 15) / 16 * 16;
constexpr u32 CHANNELS = 2 * KEYS + VALUES;
constexpr u32 DECAYS = DECAYS_BY_CHANNEL ? KEY_DIM : 1;
using State = HeadState<KEY_DIM, VALUES, CHANNELS, CONV_KERNEL_SIZE>;

DEVICE float decay_factor(const GatedDeltaNetParams& params, u32 head, float dt) {
    const float rate = params.decay_rate[head];
    return expf(params.has_lower_bound ? params.lower_bound * sigmoid(rate * dt)
                                       : -rate * softplus(dt));
}

KERNEL(gated_delta_net, GatedDeltaNetParams, State::THREADS) {
    __shared__ float conv_inputs[CONV_KERNEL_SIZE * CHANNELS];
    __shared__ float qkv[CHANNELS];
    __shared__ float decays[DECAYS_BY_CHANNEL ? KEYS : 1];
    const SliceStates states = slice_states(params.states, blockIdx.y);
    const u32 head = params.states.first_head + blockIdx.y;
    const u32 column = threadIdx.x / 4;
    const u32 lane = threadIdx.x % 4;
    const u32 keys = params.key_heads * KEY_DIM;
    const u32 values = params.value_heads * VALUE_DIM;
    const u32 gates = 2 * keys + values;
    const u32 betas = gates + values;
    State state = {conv_inputs};
    state.load(states.initial());

    for (u32 checkpoint = 0, done = 0; checkpoint < states.slice.checkpoint_count; checkpoint++) {
        for (const u32 end = states.tokens_before(checkpoint); done < end; done++) {
            const u32 row = states.slice.row + done;
            for (u32 i = threadIdx.x; i < CHANNELS; i += State::THREADS) {
                u32 part = min_u32(i / KEYS, 2);
                u32 index = i - part * KEYS;
                u32 from = part * keys +
                           (part < 2 ? head / (params.value_heads / params.key_heads) * KEY_DIM
                                     : head * VALUE_DIM) +
                           index;
                qkv[i] = index < (part < 2 ? KEY_DIM : VALUE_DIM)
                             ? silu(state.convolve(i, load_value(params.projected, row, from),
                                                   params.conv_weight + from, gates))
                             : 0;
            }
            for (u32 i = threadIdx.x; i < sizeof(decays) / sizeof(float); i += State::THREADS) {
                u32 index = head * DECAYS + min_u32(i, DECAYS - 1);
                float dt = load_value(params.projected, row, betas + params.value_heads + index);
                decays[i] = decay_factor(params, head, dt + params.dt_bias[index]);
            }
            __syncthreads();
            const float* query = qkv + lane;
            const float* key = query + KEYS;
            float query_squares = 0;
            float key_squares = 0;
            float kv_memory = 0;
            float output = 0;
#pragma unroll
            for (u32 i = 0; i < State::PER_LANE; i++) {
                query_squares += query[4 * i] * query[4 * i];
                key_squares += key[4 * i] * key[4 * i];
                state.matrix[i] *= decays[DECAYS_BY_CHANNEL ? 4 * i + lane : 0];
                kv_memory += state.matrix[i] * key[4 * i];
            }
            const float query_factor = 1 / sqrtf((reduce<Sum, 4>(query_squares) + 1e-6f) * KEY_DIM);
            const float key_factor = 1 / sqrtf(reduce<Sum, 4>(key_squares) + 1e-6f);
            const float beta =
                params.max_beta * sigmoid(load_value(params.projected, row, betas + head));
            const float delta = (qkv[2 * KEYS + column] - reduce<Sum, 4>(kv_memory) * key_factor) *
                                beta * key_factor;
#pragma unroll
            for (u32 i = 0; i < State::PER_LANE; i++) {
                state.matrix[i] += delta * key[4 * i];
                output += state.matrix[i] * query[4 * i];
            }
            output = reduce<Sum, 4>(output) * query_factor;
            // The barriers in this reduction also keep the next token from overwriting `qkv` too
            // early.
            const float squares = reduce<Sum, State::THREADS>(lane == 0 ? output * output : 0);
            if (lane == 0 && column < VALUE_DIM) {
                float gate = load_value(params.projected, row, gates + head * VALUE_DIM + column);
                float normed = output / sqrtf(squares / VALUE_DIM + params.norm.epsilon) *
                               (params.norm.weight[column] + (params.norm.kind == NORM_GEMMA_RMS));
                store_value(params.out, row, head * VALUE_DIM + column,
                            normed * (params.has_sigmoid_gate ? sigmoid(gate) : silu(gate)));
            }
        }
        state.save(states.saved(checkpoint));
    }
}
