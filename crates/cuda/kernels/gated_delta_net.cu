// Gated DeltaNet (https://arxiv.org/abs/2412.06464), with its causal convolution and its gated RMS
// norm.
//
// A block runs one head of one slice, one token at a time. Four lanes hold each column of the
// recurrent state in registers. A cache cell holds that state and then the convolution state.

constexpr u32 KEYS = (KEY_DIM + 15) / 16 * 16;
constexpr u32 VALUES = (VALUE_DIM + 15) / 16 * 16;
constexpr u32 CHANNELS = 2 * KEYS + VALUES;
constexpr u32 THREADS = 4 * VALUES;
constexpr u32 PER_LANE = KEYS / 4;

DEVICE float sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

KERNEL(gated_delta_net, GatedDeltaNetParams, THREADS) {
    // The last row of `conv_state` is the current token's.
    __shared__ float conv_state[CONV_KERNEL_SIZE * CHANNELS];
    __shared__ float qkv[CHANNELS];
    const RecurrentSlice slice = params.slices[blockIdx.x];
    const u32 head = params.first_head + blockIdx.y;
    const u32 column = threadIdx.x / 4;
    const u32 lane = threadIdx.x % 4;
    const u32 keys = params.key_heads * KEY_DIM;
    const u32 values = params.value_heads * VALUE_DIM;
    const u32 gates = 2 * keys + values;
    auto cell_address = [&](const u32* blocks) {
        u32 cell = params.first_cell + blockIdx.y;
        return (float*)(params.cache + blocks[cell / params.cells_per_block] * params.block_bytes +
                        cell % params.cells_per_block * params.cell_stride);
    };
    const float* initial_state = slice.initial_state ? cell_address(slice.initial_state) : nullptr;
    float state[PER_LANE];
#pragma unroll
    for (u32 i = 0; i < PER_LANE; i++) {
        state[i] = initial_state && 4 * i + lane < KEY_DIM
                       ? initial_state[(4 * i + lane) * VALUES + column]
                       : 0;
    }
    for (u32 i = threadIdx.x; i + CHANNELS < CONV_KERNEL_SIZE * CHANNELS; i += THREADS) {
        conv_state[CHANNELS + i] = initial_state ? initial_state[KEY_DIM * VALUES + i] : 0;
    }
    __syncthreads();

    for (u32 checkpoint_index = 0, done = 0; checkpoint_index < slice.checkpoint_count;
         checkpoint_index++) {
        const u32* checkpoint = slice.checkpoints + checkpoint_index * (1 + params.state_blocks);
        for (; done < checkpoint[0]; done++) {
            const u32 row = slice.row + done;
            for (u32 i = threadIdx.x; i < CHANNELS; i += THREADS) {
                u32 part = min_u32(i / KEYS, 2);
                u32 index = i - part * KEYS;
                u32 from = part * keys +
                           (part < 2 ? head / (params.value_heads / params.key_heads) * KEY_DIM
                                     : head * VALUE_DIM) +
                           index;
                bool in_range = index < (part < 2 ? KEY_DIM : VALUE_DIM);
                float sum = 0;
                for (u32 tap = 0; tap < CONV_KERNEL_SIZE; tap++) {
                    float value = tap + 1 < CONV_KERNEL_SIZE ? conv_state[(tap + 1) * CHANNELS + i]
                                  : in_range ? load_value(params.projected, row, from)
                                             : 0;
                    conv_state[tap * CHANNELS + i] = value;
                    sum += in_range ? value * params.conv_weight[tap * gates + from] : 0;
                }
                qkv[i] = sum * sigmoid(sum);
            }
            __syncthreads();
            const float* query = qkv + lane;
            const float* key = query + KEYS;
            float query_squares = 0;
            float key_squares = 0;
            float kv_memory = 0;
            float output = 0;
#pragma unroll
            for (u32 i = 0; i < PER_LANE; i++) {
                query_squares += query[4 * i] * query[4 * i];
                key_squares += key[4 * i] * key[4 * i];
                kv_memory += state[i] * key[4 * i];
            }
            const float query_factor = 1 / sqrtf((reduce<Sum, 4>(query_squares) + 1e-6f) * KEY_DIM);
            const float key_factor = 1 / sqrtf(reduce<Sum, 4>(key_squares) + 1e-6f);
            const float beta = sigmoid(load_value(params.projected, row, gates + values + head));
            const float dt =
                load_value(params.projected, row, gates + values + params.value_heads + head) +
                params.dt_bias[head];
            const float decay = expf(-params.decay_rate[head] * (dt > 20 ? dt : log1pf(expf(dt))));
            const float delta =
                (qkv[2 * KEYS + column] - reduce<Sum, 4>(kv_memory) * key_factor * decay) * beta *
                key_factor;
#pragma unroll
            for (u32 i = 0; i < PER_LANE; i++) {
                state[i] = state[i] * decay + delta * key[4 * i];
                output += state[i] * query[4 * i];
            }
            output = reduce<Sum, 4>(output) * query_factor;
            // The barriers in this reduction also keep the next token from overwriting `qkv` too
            // early.
            const float squares = reduce<Sum, THREADS>(lane == 0 ? output * output : 0);
            if (lane == 0 && column < VALUE_DIM) {
                float gate = load_value(params.projected, row, gates + head * VALUE_DIM + column);
                float normed = output / sqrtf(squares / VALUE_DIM + params.norm.epsilon) *
                               params.norm.weight[column];
                store_value(params.out, row, head * VALUE_DIM + column,
                            normed * gate * sigmoid(gate));
            }
        }
        float* saved_state = cell_address(checkpoint + 1);
#pragma unroll
        for (u32 i = 0; i < PER_LANE; i++) {
            if (4 * i + lane < KEY_DIM) {
                saved_state[(4 * i + lane) * VALUES + column] = state[i];
            }
        }
        for (u32 i = threadIdx.x; i + CHANNELS < CONV_KERNEL_SIZE * CHANNELS; i += THREADS) {
            saved_state[KEY_DIM * VALUES + i] = conv_state[CHANNELS + i];
        }
        __syncthreads();
    }
}
